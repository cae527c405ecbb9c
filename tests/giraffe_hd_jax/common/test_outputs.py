import pickle

import jax
import numpy as np
import pytest

from gan_core import media
from giraffe_hd_jax.visualization import batched_rendering
from tests.support.tiny import TINY, TINY_GIRAFFE, create_random_model
from tests.support.transfers import measure_transfers, record_compilations

SCENE_COUNT = 5  # not a multiple of the chunk size
PIXEL_COUNT = SCENE_COUNT * 32 * 32


@pytest.fixture(scope="module", params=[TINY, TINY_GIRAFFE], ids=["giraffe_hd", "giraffe"])
def model(request):
    return create_random_model(request.param)


@pytest.fixture(scope="module")
def scene(model):
    return model.sample(seed=0, count=SCENE_COUNT)


@pytest.fixture(scope="module")
def default_outputs(model, scene):
    rendering = model.render(scene)
    names = [*model.layers, "alpha"] if model.has_object_axis else model.layers
    return {name: getattr(rendering, name) for name in names}


def test_render_compiles_no_generator_for_other_keywords(model, scene, default_outputs, caplog):
    with measure_transfers(separate_memory=False), record_compilations(caplog) as messages:
        for name in [*default_outputs, "cutout", "on_white"]:
            model.render(scene, outputs=[name], dtype=np.uint8)
    assert not messages
    with measure_transfers(), record_compilations(caplog) as messages:
        model.render(scene, outputs=["image", "mask", "background"], dtype=np.uint8)
    assert all("_quantize_arrays" in line or "_split_examples" in line for line in messages)


def test_render_returns_the_same_bits_for_any_outputs(model, scene, default_outputs):
    for name, expected in default_outputs.items():
        assert expected.dtype == np.float32
        actual = vars(model.render(scene, outputs=name))
        assert list(actual) == [name]
        np.testing.assert_array_equal(actual[name], expected, strict=True)


@pytest.mark.parametrize("separate_memory", [False, True])
def test_render_derives_outputs_and_rounds_them_as_the_host_does(
    model, scene, default_outputs, separate_memory
):
    names = [*default_outputs, "cutout", "on_white"]
    with measure_transfers(separate_memory=separate_memory):
        floats, pixels = (
            model.render(scene, outputs=names, dtype=dtype) for dtype in ("float32", "uint8")
        )
    foreground, mask = default_outputs["foreground"], default_outputs["mask"]
    np.testing.assert_array_equal(floats.cutout, np.concatenate([foreground, mask], axis=-1))
    np.testing.assert_allclose(floats.on_white, 1 - mask * (1 - foreground), atol=1e-6)
    for name in names:
        values = getattr(floats, name)
        expected = media.to_uint8(values)[..., : values.shape[-1]]
        np.testing.assert_array_equal(getattr(pixels, name), expected, strict=True)


@pytest.mark.parametrize(
    ("outputs", "dtype", "bytes_per_pixel"),
    [(["image"], np.float32, 12), (["image"], np.uint8, 3), (["mask"], np.uint8, 1)],
)
def test_render_fetches_only_the_requested_bytes(model, scene, outputs, dtype, bytes_per_pixel):
    with measure_transfers() as transfers:
        model.render(scene, outputs=outputs, dtype=dtype)
    assert transfers.fetched == PIXEL_COUNT * bytes_per_pixel


def test_iter_rendered_images_fetches_one_byte_per_channel(model, scene):
    with measure_transfers() as transfers:
        cutouts = list(batched_rendering.iter_rendered_images(model, [scene], ["cutout"]))
    assert transfers.fetched == np.size(cutouts) == PIXEL_COUNT * 4


def test_render_by_default_fetches_each_output_once(model, scene, default_outputs):
    with measure_transfers() as transfers:
        rendering = model.render(scene)
        for name in [*default_outputs] * 2:
            np.testing.assert_array_equal(getattr(rendering, name), default_outputs[name])
    assert transfers.fetched == sum(array.nbytes for array in default_outputs.values())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"outputs": ["imgae"]}, "outputs='imgae' is not known. Did you mean image"),
        ({"outputs": []}, "outputs is empty"),
        ({"outputs": 3}, "outputs='3' is not known"),
        ({"dtype": np.float16}, "float16.* is not supported"),
        ({"dtype": "bytes8"}, "dtype='bytes8' is not supported"),
    ],
)
def test_render_rejects_invalid_keywords(model, scene, keywords, message):
    with pytest.raises(ValueError, match=message):
        model.render(scene, **keywords)


def test_rendering_is_an_immutable_pytree_of_the_requested_outputs(model, scene):
    rendering = model.render(scene, outputs=["mask", "image"])
    first = pickle.loads(pickle.dumps(jax.tree.map(lambda array: array[0], rendering)))
    np.testing.assert_array_equal(first.mask, rendering.mask[0])
    with pytest.raises(AttributeError, match=r"outputs=\['background'\]"):
        _ = first.background
    with pytest.raises(AttributeError, match="cannot assign"):
        rendering.image = None

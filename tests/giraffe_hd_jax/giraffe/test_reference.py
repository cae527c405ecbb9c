"""Comparisons of GIRAFFE with the upstream code, at the tolerance of each reference case."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from benchmarks.ours.scenes import scene_from_arrays
from gan_core.config.schema import override_config
from giraffe_hd_jax import GiraffeModel
from giraffe_hd_jax.common import pytorch_names
from giraffe_hd_jax.giraffe import presets, pytorch_import
from giraffe_hd_jax.giraffe.config import GiraffeConfig
from giraffe_hd_jax.giraffe.generator import Generator
from giraffe_hd_jax.giraffe.networks import Discriminator
from giraffe_hd_jax.giraffe.trainer import Trainer
from giraffe_hd_jax.rendering import volume
from tests.giraffe_hd_jax.cases import SCENE_ARRAYS, assert_close
from tests.support.reference import create_state_dict, read_case

pytestmark = [pytest.mark.usefixtures("full_precision", "reference_platform")]
CASES = [("giraffe_cars_64", "cars"), ("giraffe_clevr_2obj_64", "clevr2")]


@pytest.mark.parametrize(("name", "preset"), CASES)
def test_render_images_and_alphas_match_upstream(name, preset):
    metadata, case = read_case(name)
    state_dict = create_state_dict(name)
    config = override_config(GiraffeConfig(), presets.preset(preset).to_dict())
    config = override_config(config, pytorch_import.infer_config_from_shapes(state_dict, None))
    variables = pytorch_names.convert_state_dict(state_dict, pytorch_import.map_generator_key)
    scene = scene_from_arrays([case[key] for key in SCENE_ARRAYS], object_axis=True)
    scene = scene.replace(background_rotation=360 * case["bg_rotation"])
    output = GiraffeModel(config, variables).render(scene)
    assert_close(output.image, case["image"], 2e-3)
    assert_close(output.foreground, case["image_objects_only"], 2e-3)
    assert_close(output.background, case["image_background_only"], 2e-3)
    assert_close(np.moveaxis(output.alpha, 1, -1), case["alpha"], 2e-3)

    window = volume.compute_window_length(config.generator.object_field, scene.scale)
    features = jax.jit(
        lambda: Generator(config).bind(variables).render_features(scene, window=window)
    )()
    assert_close(features[..., :: metadata["feature_channel_stride"]], case["features"], 1e-2)


@pytest.mark.parametrize(("name", "preset"), CASES)
def test_preset_matches_upstream_config(name, preset):
    metadata, _ = read_case(name)
    expected = metadata["config"]["model"]
    actual = presets.preset(preset)
    camera, boxes = expected["generator_kwargs"], expected["bounding_box_generator_kwargs"]
    assert (actual.generator.field_of_view, actual.objects.count) == (
        camera["fov"],
        boxes.get("n_boxes", 1),
    )
    assert_close(
        (1 - np.sin(np.radians(actual.prior.elevation[::-1]))) / 2, camera["range_v"], 1e-4
    )
    assert_close(
        np.divide(actual.prior.rotation, 360) + 0.5, boxes.get("rotation_range", [0, 1]), 1e-9
    )
    for end in ("min", "max"):
        plane = [0, 0, boxes.get("z_level_plane", 0)]
        assert_close(actual.prior[f"scale_{end}"], boxes[f"scale_range_{end}"], 0)
        assert_close(
            actual.prior[f"translation_{end}"], np.add(boxes[f"translation_range_{end}"], plane), 0
        )


def test_discriminator_logits_losses_and_gradients_match_upstream():
    metadata, case = read_case("giraffe_discriminator_64")
    map_key = pytorch_import.map_discriminator_key
    variables = pytorch_names.convert_state_dict(
        create_state_dict("giraffe_discriminator_64"), map_key
    )
    for kind in ("real", "fake"):
        logits = jax.jit(Discriminator(GiraffeConfig()).apply)(variables, case[kind])
        assert_close(logits, case[f"logits_{kind}"][:, 0], 1e-4)

    def compute_grads(r1_weight):
        trainer = Trainer(override_config(GiraffeConfig(), {"loss": {"r1": r1_weight}}))
        objective = trainer.compute_discriminator_objective
        inputs = variables["params"], case["real"], case["fake"]
        grads, terms = jax.jit(jax.grad(objective, has_aux=True))(*inputs)
        flat = flatten_dict({"params": grads}, sep="/")
        return [flat[map_key(key)] for key in metadata["grad_keys"]], terms

    logistic_grads, terms = compute_grads(0)
    total_grads, _ = compute_grads(10)
    r1_grads = [
        (total - logistic) / 10 for logistic, total in zip(logistic_grads, total_grads, strict=True)
    ]
    actual = [terms["discriminator"], terms["r1"], *map(np.linalg.norm, logistic_grads + r1_grads)]
    expected = [
        case[key] for key in ("loss_logistic", "r1", "grad_norms_logistic", "grad_norms_r1")
    ]
    np.testing.assert_allclose(actual, np.hstack(expected), rtol=1e-3)

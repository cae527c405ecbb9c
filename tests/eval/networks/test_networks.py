"""The optimized layers against plain implementations, and the validation of weights and images."""

import hashlib
import itertools

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import linen as nn
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from eval import load_lpips, ms_ssim, preprocessing
from eval.networks import drn, layers, lpips, upernet
from eval.networks.download import WeightSource
from eval.networks.pretrained import PretrainedNetwork, apply_module, read_weights
from eval.networks.vgg_loss import load_perceptual_network
from gan_core.checkpoint.pytorch_writer import TensorView
from tests.support.images import FIXTURES, create_noise_images, read_clean_image
from tests.support.plain_ops import DIMENSION_NUMBERS, sample_normal
from tests.support.pretrained import load_pretrained_or_skip
from tests.support.torch_writer import save_as_float32


@pytest.mark.parametrize(
    ("sides", "dilation", "valid"),
    [
        ((17, 19), 1, False),
        ((17, 19), 1, True),
        ((33, 31), 2, False),
        ((33, 31), 4, False),
        ((24, 32), 2, False),
        ((9, 30), 4, False),
        ((9, 30), 12, False),
        ((9, 30), 36, False),
    ],
)
def test_convolve_matches_xla_convolution(sides, dilation, valid):
    x, kernel = sample_normal(2, *sides, 16), sample_normal(3, 3, 16, 16) / 12
    padding = [(0 if valid else dilation,) * 2] * 2
    expected = jax.lax.conv_general_dilated(
        x, kernel, (1, 1), padding, None, (dilation,) * 2, DIMENSION_NUMBERS
    )
    np.testing.assert_allclose(layers.convolve(x, kernel, 1, dilation, valid), expected, atol=1e-4)


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([None, 0.5, 0.75]))
def test_resize_bilinear_matches_linear_interpolation(input_size, output_size, scale):
    values = sample_normal(1, input_size, 1, 1)
    output_size = int(scale * input_size) or 1 if scale else output_size
    positions = (np.arange(output_size) + 0.5) / (scale or output_size / input_size) - 0.5
    expected = np.interp(positions, np.arange(input_size), values.ravel())
    np.testing.assert_allclose(
        preprocessing.resize_bilinear(values, (output_size, 1), scale=scale).ravel(),
        expected,
        atol=1e-5,
    )


def test_segment_averages_upernet_probabilities_over_five_sizes():
    assert upernet.get_multiscale_sizes(256, 256) == [(x, x) for x in (320, 384, 480, 544, 608)]
    assert upernet.get_multiscale_sizes(100, 250) == [(320, 768), (384, 960), *[(416, 1024)] * 3]
    calls = []

    class RecordingSegmenter(upernet.AdeSegmenter):
        def __init__(self):
            pass

        def _run(self, function, image, size, *, to_host):
            assert not to_host
            calls.append((image.size, size))
            # One confident prediction outweighs four uncertain ones.
            return np.tile([0, 1.0] if len(calls) == 3 else [0.55, 0.45], (1, *size, 1))

    assert RecordingSegmenter().segment(create_noise_images(1), (2, 3)).tolist() == [
        [[1, 1, 1]] * 2
    ]
    assert calls == [((x, x), (2, 3)) for x in (320, 384, 480, 544, 608)]


def test_transposed_conv_upsampler_adds_one_kernel_per_input_pixel():
    x, weight = sample_normal(2, 3, 4, 5), sample_normal(5, 1, 16, 16)
    expected = np.zeros((2, 32, 40, 5), np.float32)
    for row, column in np.ndindex(3, 4):
        window = expected[:, 8 * row : 8 * row + 16, 8 * column : 8 * column + 16]
        window += np.einsum("bc,cij->bijc", x[:, row, column], weight[:, 0])
    actual = jax.jit(drn.TransposedConvUpsampler().apply)({"params": {"weight": weight}}, x)
    np.testing.assert_allclose(actual, expected[:, 4:-4, 4:-4], atol=1e-5)


def test_load_perceptual_network_reads_torchvision_vgg19_keys(tmp_path):
    # The convolutions of torchvision.models.vgg19().features. Each tensor is filled with its index.
    indices = (0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34)
    widths = (3, 64, 64, 128, 128, *[256] * 4, *[512] * 8)
    state = {"classifier.0.bias": np.zeros(4096)}
    for index, (input_width, width) in zip(indices, itertools.pairwise(widths), strict=True):
        for name, shape in (("weight", (width, input_width, 3, 3)), ("bias", (width,))):
            view = TensorView(np.float32([index]), 0, shape, (0,) * len(shape))
            state[f"features.{index}.{name}"] = view
    network = load_perceptual_network("vgg19", save_as_float32(state, tmp_path / "vgg19.pth"))
    params = network.variables["params"]["features"]
    actual = {name: np.asarray(layer["kernel"]).max() for name, layer in params.items()}
    assert actual == {str(index): index for index in indices[:13]}  # Up to relu5_1.


class SingleConv(nn.Module):
    @nn.compact
    def __call__(self, x):
        return layers.Conv(2, name="a.conv1")(x)


STATE = {"a.conv1.weight": sample_normal(2, 3, 1, 1), "a.bn1.running_var": np.float32([0.5, 2])}
STATE |= {
    f"a.bn1.{x}": sample_normal(3, 2)[i] for i, x in enumerate(("weight", "bias", "running_mean"))
}


def load_small_network(path):
    return PretrainedNetwork(
        "Small", SingleConv(), read_weights([WeightSource("", "", "abc")], path)
    )


def test_pretrained_network_folds_batch_norm_and_records_hash_for_both_formats(tmp_path):
    safetensors.numpy.save_file(STATE, tmp_path / "a.safetensors")
    save_as_float32(
        {f"module.{key}": x for key, x in STATE.items()} | {"other": np.ones(2)}, tmp_path / "a.pth"
    )
    x, (kernel, variance, weight, bias, mean) = sample_normal(3, 4, 4, 3), STATE.values()
    expected = ((x @ kernel[..., 0, 0].T - mean) / np.sqrt(variance + 1e-5) * weight + bias).clip(0)
    for path in tmp_path.iterdir():
        network = load_small_network(path)
        np.testing.assert_allclose(network.apply_in_chunks(apply_module, x, 1), expected, atol=1e-6)
        assert network.protocol["weights_sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
        assert network.protocol["weights_are_published"] is False


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a.conv1.weight": None}, "lacks a.conv1.weight"),
        ({"a.bn1.bias": None}, "lacks a.bn1.bias"),
        (
            {"a.conv1.weight": sample_normal(2, 4, 1, 1)},
            r"is \[2, 4, 1, 1\], but should be \[2, 3, 1, 1\]",
        ),
        ({"a.bn1.weight": np.float32([1, np.nan])}, "not finite"),
    ],
)
def test_pretrained_network_rejects_wrong_keys_shapes_and_values(tmp_path, change, message):
    with pytest.raises(
        ValueError, match=rf"a\.pth does not contain the weights of Small: .*{message}"
    ):
        load_small_network(save_as_float32(STATE | change, tmp_path / "a.pth"))


@pytest.mark.parametrize("name", ["lpips", "ms_ssim"])
def test_pair_metrics_agree_for_files_uint8_and_floats(name):
    metric_fn = load_pretrained_or_skip(load_lpips) if name == "lpips" else ms_ssim
    a, b = read_clean_image("colour"), read_clean_image("grey")
    expected = metric_fn(a[None], b[None])
    assert 0.01 < expected[0] < 0.999
    files = [FIXTURES / "clean" / "colour.png", str(FIXTURES / "photos" / "grey_16bit.png")]
    for pair in [
        files,
        (a / 255, np.float32(b / 255)),
        (Image.fromarray(a), b[..., 0]),
        ([a], b[None, ..., :1]),
    ]:
        np.testing.assert_allclose(metric_fn(*pair), expected, rtol=1e-6)
    batch_values = metric_fn([b, a, a], [a, a, b])
    np.testing.assert_array_equal(batch_values[1:], metric_fn([a, a], [a, b]))
    np.testing.assert_allclose(
        batch_values[2:], expected, rtol=1e-6
    )  # A single pair compiles separately.


@pytest.mark.parametrize(
    ("a", "mask", "message"),
    [
        (create_noise_images(1) / 127.5 - 1, None, r"must lie in \[0, 1\], but these span -1 to 1"),
        (create_noise_images(1) * 1.0, None, "span 0 to 255"),
        (create_noise_images(1) * np.nan, None, "span nan"),
        (create_noise_images(1).astype(int), None, "uint8 or floats, not int64"),
        (create_noise_images(1).transpose(0, 3, 1, 2), None, r"\[count, height, width, 3\]"),
        (create_noise_images(1)[:0], None, "no images"),
        (create_noise_images(2), None, "one shape"),
        (create_noise_images(1), np.ones((8, 8)), "mask has shape"),
        (create_noise_images(1), np.full((32, 32), 255), "not 0 to 255"),
    ],
)
def test_ms_ssim_rejects_invalid_images_and_masks(a, mask, message):
    with pytest.raises(ValueError, match=message):
        ms_ssim(a, create_noise_images(1), mask)


def test_all_pairs_matches_pairwise_means_for_nearly_equal_images():
    network, mask = load_pretrained_or_skip(load_lpips), np.tri(64)
    grid = (read_clean_image() / 255 + 0.002 * sample_normal(2, 3, 64, 64, 3)).clip(0, 1)
    actual = network.all_pairs(grid, mask)
    for mean, lines in zip(actual, (grid, grid.swapaxes(0, 1)), strict=True):
        pairs = [pair for line in lines for pair in itertools.combinations(line, 2)]
        np.testing.assert_allclose(mean, network(*zip(*pairs, strict=True), mask).mean(), rtol=1e-3)
    assert np.isnan(network.all_pairs(grid[:1], mask).within_columns).all()


def test_compute_distances_gradient_matches_finite_differences():
    network = load_pretrained_or_skip(load_lpips)
    a, b = create_noise_images(2, 16, 16)[:, None] / np.float32(255)
    loss = jax.jit(
        jax.value_and_grad(
            lambda x, variables: lpips.compute_distances(
                network.module, variables, (x, b, np.ones((1, 16, 16)))
            )[0]
        )
    )
    _, gradient = loss(a, network.variables)
    step = 3e-3 * gradient / np.linalg.norm(gradient)
    finite_difference = loss(a + step, network.variables)[0] - loss(a - step, network.variables)[0]
    np.testing.assert_allclose(finite_difference, 2 * (gradient * step).sum(), rtol=0.05)

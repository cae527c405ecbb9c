"""The networks and distances against upstream outputs, at each reference case's tolerances."""

import functools

import jax
import numpy as np
import pytest

import eval as metrics
from eval import preprocessing
from eval.metrics import distances, mbs, miou
from eval.networks.dinov2 import VisionTransformer
from eval.networks.pretrained import apply_module
from tests.support.pretrained import load_pretrained_or_skip, load_seeded
from tests.support.reference import read_arrays

pytestmark = [pytest.mark.usefixtures("full_precision", "reference_platform")]
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=3e-4)


def assert_same_classes(actual, case, prefix=""):
    is_unambiguous = case[f"{prefix}margin"] > 0.002
    assert is_unambiguous.mean() > 0.9
    np.testing.assert_array_equal(actual[is_unambiguous], case[f"{prefix}argmax"][is_unambiguous])


@pytest.mark.parametrize("prefix", ["", "pretrained_"], ids=["seeded", "real"])
def test_lpips_matches_upstream_plain_masked_stretched_and_over_grid(prefix):
    lpips = (
        load_pretrained_or_skip(metrics.load_lpips)
        if prefix
        else load_seeded(metrics.load_lpips, "lpips_vgg")
    )
    case, assert_matches = (
        read_arrays("lpips_vgg"),
        functools.partial(assert_close, rtol=1e-4, atol=1e-6),
    )
    for shape in ("square", "wide"):
        a, b, mask = (case[f"{shape}_{x}"] for x in ("a", "b", "mask"))
        assert_matches(lpips(a, b), case[f"{prefix}{shape}_distance"])
        assert_matches(lpips(a, b, mask), case[f"{prefix}{shape}_inside"])
        assert_matches(lpips(a, b, 1 - mask), case[f"{prefix}{shape}_outside"])
        assert_matches(lpips(a, b, mask, stretch=True), case[f"{prefix}{shape}_inside_stretched"])
    mask = case["grid_mask"]
    over_k, over_z = lpips.all_pairs(case["grid"], [mask, 1 - mask, np.ones_like(mask)])
    assert_matches(
        [over_k[0], over_k[1], over_z[0], over_k[2], over_z[2]], case[f"{prefix}grid_scores"]
    )


def test_ms_ssim_matches_upstream_plain_masked_stretched_and_on_small_images():
    case, assert_matches = (
        read_arrays("ms_ssim"),
        functools.partial(assert_close, rtol=1e-4, atol=2e-5),
    )
    for shape in ("even", "odd"):
        a, b, mask = (case[f"{shape}_{x}"] for x in ("a", "b", "mask"))
        assert_matches(metrics.ms_ssim(a, b), case[f"{shape}_ms_ssim"])
        assert_matches(metrics.ms_ssim(a, b, mask), case[f"{shape}_inside"])
        assert_matches(metrics.ms_ssim(a, b, 1 - mask), case[f"{shape}_outside"])
        assert_matches(metrics.ms_ssim(a, b, mask, stretch=True), case[f"{shape}_inside_stretched"])
    for side, expected in [(128, 0.83728), (64, 0.83841)]:
        assert_matches(
            metrics.ms_ssim(*(case[f"even_{x}"][:, :side, :side] for x in "ab")), expected
        )


def test_load_inception_matches_upstream_features():
    case = read_arrays("fid_inception")
    inception = load_seeded(metrics.load_inception, "fid_inception")
    actual = inception([case["small_image"], case["large_image"]])
    assert_close(actual, np.concatenate([case["small_pool3"], case["large_pool3"]]))


def test_frechet_and_kernel_distances_match_upstream():
    case, assert_matches = (
        read_arrays("fid_inception"),
        functools.partial(assert_close, rtol=1e-6, atol=0),
    )
    for kind in ("full", "deficient"):
        x, y = case[f"{kind}_x"], case[f"{kind}_y"]
        rows = min(len(x), len(y))
        assert_matches(metrics.frechet_distance(x, y), case[f"{kind}_frechet"])
        assert_matches(metrics.kernel_distance(x[:rows], y[:rows]), case[f"{kind}_kid"])
    subsets = (case[f"full_{x}"][case[f"kid_rows_{x}"]].astype(float) for x in "xy")
    assert_matches([*map(distances.compute_squared_mmd, *subsets)], case["kid_per_subset"])


@pytest.mark.parametrize("prefix", ["", "pretrained_"], ids=["seeded", "real"])
def test_load_dinov2_matches_upstream_with_both_position_offsets(prefix):
    dinov2 = (
        load_pretrained_or_skip(metrics.load_dinov2)
        if prefix
        else load_seeded(metrics.load_dinov2, "dinov2_small")
    )
    case = read_arrays("dinov2_small")
    assert_close(
        dinov2([case["small_image"], case["large_image"]]), case[f"{prefix}features_offset"]
    )
    without_offset = jax.jit(VisionTransformer(384, 12, offset=0.0).apply)
    assert_close(without_offset(dinov2.variables, case["resized"]), case[f"{prefix}features"])


def test_load_deeplabv3_matches_upstream_logits():
    case = read_arrays("deeplabv3_resnet101")
    network = load_seeded(metrics.load_deeplabv3, "deeplabv3_resnet101")
    for shape in ("wide", "tall"):
        logits = network(case[f"{shape}_image"])
        assert_close(logits[:, ::5, ::5], case[f"{shape}_logits_strided"])
        assert_same_classes(logits.argmax(axis=-1), case, f"{shape}_")


def test_compare_backgrounds_matches_upstream_mbs():
    case = read_arrays("deeplabv3_resnet101")
    images = np.stack([case["mbs_a"], case["mbs_b"]], axis=1).clip(-1, 1) / 2 + 0.5
    object_masks = np.stack([case["mbs_classes_a"], case["mbs_classes_b"]], axis=1) == 7
    assert_close(mbs.compare_backgrounds(images, object_masks).scores, case["mbs_per_pair"])


@pytest.mark.long
def test_load_upernet_matches_upstream_logits():
    case = read_arrays("upernet101")
    network = load_seeded(metrics.load_upernet, "upernet101", five_sizes=False)
    coarse = network(case["image"], (40, 56))
    logits = preprocessing.resize_bilinear(coarse, (160, 224))
    assert_close(coarse[:, ::3, ::3], case["logits_coarse_strided"])
    assert_close(jax.nn.softmax(logits[:, ::17, ::17]), case["probabilities_strided"])
    assert_same_classes(logits.argmax(axis=-1), case)


@pytest.mark.long
def test_load_drn_matches_upstream_logits_and_iou():
    case, network = read_arrays("drn_d_105"), load_seeded(metrics.load_drn, "drn_d_105")
    logits = network(case["image"])
    assert_close(logits[:, ::3, ::3], case["logits_strided"])
    assert_same_classes(logits.argmax(axis=-1), case)
    pairs = zip(case["image"], case["label_ids"], strict=True)
    score = miou.compute_miou(network.segment, pairs, miou.ClassMapping.from_segmenter(network))
    assert_close(list(score.protocol["iou"].values()), case["iou"])
    assert_close(score.value, case["iou"].mean())
    assert network.segment(case["image"], (138, 198)).shape == case["argmax"].shape


def test_load_deeplabv2_matches_upstream_logits():
    case = read_arrays("deeplabv2_resnet101")
    network = load_seeded(metrics.load_deeplabv2, "deeplabv2_resnet101")
    coarse = network.apply_in_chunks(apply_module, preprocessing.as_images(case["image"]), 2**30)
    assert_close(coarse, case["logits_coarse"])
    assert_same_classes(preprocessing.resize_bilinear(coarse, (72, 212)).argmax(axis=-1), case)

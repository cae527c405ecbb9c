import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from gan_core.training.health_checks import HealthMonitor, compute_diversity_ratio
from giraffe_hd_jax.common import losses
from giraffe_hd_jax.hd import augmentation
from giraffe_hd_jax.hd.augmentation import AugmentationParams
from giraffe_hd_jax.hd.trainer import Trainer
from giraffe_hd_jax.scene.config import AugmentationConfig
from tests.support.images import create_noise_images
from tests.support.tiny import TINY

IMAGE = np.float32(create_noise_images(1)[0] / 127.5 - 1)
GRAY = IMAGE.mean(axis=-1, keepdims=True)
assert_allclose = functools.partial(np.testing.assert_allclose, atol=2e-5)


def augment_image(**overrides):
    """Augment `IMAGE` with identity parameters, except for `overrides`."""
    values = dict.fromkeys(AugmentationParams._fields, 0.0) | {"shift": (0.0, 0.0)} | overrides
    params = AugmentationParams(**{name: jnp.float32([value]) for name, value in values.items()})
    return np.asarray(augmentation.apply_augmentation(IMAGE[None], params)[0])


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"mirror": 1}, IMAGE[:, ::-1]),
        (
            {"shift": (3 / 32, -2 / 32)},
            np.pad(IMAGE, ((3, 0), (0, 2), (0, 0)), "symmetric")[:32, 2:],
        ),
        ({"brightness": 0.5, "contrast": 1}, 2 * (IMAGE + 0.5)),
        ({"negative": 1}, IMAGE - 2 * GRAY),
        ({"saturation": -1}, (IMAGE + GRAY) / 2),
        ({"hue": 2 * np.pi / 3}, np.roll(IMAGE, 1, axis=-1)),
    ],
)
def test_apply_augmentation_matches_numpy_for_each_transform(params, expected):
    assert_allclose(augment_image(**params), expected)


def test_apply_augmentation_zoom_and_stretch_match_pillow():
    def resize_image(size):
        return np.asarray(Image.fromarray(IMAGE[..., 0]).resize(size, Image.Resampling.BILINEAR))

    assert_allclose(augment_image(zoom=1)[..., 0], resize_image((64, 64))[16:48, 16:48])
    assert_allclose(augment_image(stretch=1)[9:23, :, 0], resize_image((64, 16))[1:15, 16:48])


def test_sample_augmentation_params_uses_strength_as_probability():
    assert_allclose(augmentation.augment_images(IMAGE[None], jax.random.key(0), 0.0)[0], IMAGE)
    params = augmentation.sample_augmentation_params(jax.random.key(0), 20_000, 256, 0.3)
    actual = {name: np.mean(value != 0) for name, value in params._asdict().items()}
    expected = dict.fromkeys(actual, 0.3) | {"mirror": 0.15, "negative": 0.15, "shift": 0.51}
    assert actual == pytest.approx(expected, abs=0.015)


def test_update_strength_follows_real_sign_within_limits():
    config = AugmentationConfig(images=800)
    cases = [(0.5, 1), (0.5, 0.6), (0.5, 0.2), (0, -1), (0.8, 1)]
    actual = [augmentation.update_strength(config, *case, 8) for case in cases]
    assert_allclose(actual, [0.51, 0.5, 0.49, 0, 0.8])


DISK_MASK = np.float32(np.hypot(*np.ogrid[-1:1:32j, -1:1:32j]) < 0.7)


@pytest.mark.parametrize(
    ("mask", "is_collapsed", "discriminator_loss", "expected"),
    [
        (DISK_MASK, False, 1.0, []),
        (0 * DISK_MASK, False, 1.0, ["The mask is empty"]),
        (0 * DISK_MASK + 1, False, 1.0, ["The mask is full"]),
        (np.float32(IMAGE[..., 0] > 0), False, 1.0, ["The mask is speckled"]),
        (DISK_MASK, True, 0.01, ["The discriminator always wins", "lost their diversity"]),
    ],
)
def test_metric_checks_name_each_failure_mode(mask, is_collapsed, discriminator_loss, expected):
    real, fake = np.float32(create_noise_images(8)).reshape(2, 4, 32, 32, 3)
    values = {
        "mask_mean": mask.mean(),
        "mask_crossings": losses.count_mask_crossings(mask[None, ..., None]),
        "variety": compute_diversity_ratio(fake[:1] + fake / 20 if is_collapsed else fake, real),
        "discriminator": discriminator_loss,
    }
    monitor = HealthMonitor(Trainer(TINY).metric_checks)
    actual = monitor.collect_warnings(0, values) + monitor.collect_warnings(1000, values)
    assert len(actual) == len(expected)
    assert all(phrase in warning for warning, phrase in zip(actual, expected, strict=True))

"""What the metrics upload and fetch on an accelerator, against their results on the host."""

import jax
import numpy as np
import pytest
from flax import linen as nn

from eval import ms_ssim, preprocessing
from eval.networks import inception, upernet
from eval.networks.pretrained import WeightFiles
from tests.support.images import create_noise_images
from tests.support.transfers import measure_transfers, record_compilations


class ChannelLogits(nn.Module):
    """A segmenter whose logits are the three color channels."""

    @nn.compact
    def __call__(self, images):
        return images * self.param("gain", nn.initializers.ones, ())


class PixelFeatures(ChannelLogits):
    """A feature extractor that returns a grid of its input's pixels."""

    def __call__(self, images):
        return super().__call__(images)[:, ::23, ::23].reshape(len(images), -1)


def create_network(network_type, module):
    return network_type("test", module, WeightFiles({"gain": np.float32(8).reshape(())}, {}, None))


@pytest.fixture(scope="module")
def images():
    """One full chunk on each device, for any chunk size."""
    return create_noise_images(16 * jax.local_device_count())


def test_segment_uploads_uint8_and_fetches_one_byte_per_pixel(images, caplog):
    segmenter = create_network(upernet.AdeSegmenter, ChannelLogits())
    segmenter.five_sizes = False
    with measure_transfers() as transfers:
        labels = segmenter.segment(images)
    np.testing.assert_array_equal(labels, images.argmax(axis=-1).astype(np.int32), strict=True)
    assert (transfers.uploaded, transfers.fetched) == (images.nbytes, labels.size)
    with measure_transfers(), record_compilations(caplog) as messages:
        np.testing.assert_array_equal(segmenter.segment(images / 255), labels)
    assert not messages


def test_segment_at_five_sizes_fetches_labels_and_no_probabilities(monkeypatch):
    monkeypatch.setattr(upernet, "SHORTER_SIDES", (32, 32))  # Nothing is resized.
    segmenter = create_network(upernet.AdeSegmenter, ChannelLogits())
    images = create_noise_images(2)
    with measure_transfers() as transfers:
        labels = segmenter.segment(images)
    np.testing.assert_array_equal(labels, images.argmax(axis=-1))
    assert transfers.fetched == labels.size


def test_inception_uploads_uint8_and_resizes_it_on_the_device(images):
    network = create_network(inception.Inception, PixelFeatures())
    mixed_sizes = [images[0], create_noise_images(1, 64, 64)[0], create_noise_images(1, 20, 27)[0]]
    with measure_transfers(separate_memory=False):
        expected, expected_mixed = network(images), network(mixed_sizes)
    with measure_transfers() as transfers:
        actual = network(images)
    assert transfers.uploaded == images.nbytes
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    with measure_transfers():
        np.testing.assert_array_equal(network(mixed_sizes), expected_mixed)


def test_ms_ssim_uploads_uint8(images):
    with measure_transfers() as transfers:
        actual = ms_ssim(images, images // 2)
    mask_bytes = 4 * images[..., 0].size
    assert transfers.uploaded == 2 * images.nbytes + mask_bytes
    np.testing.assert_allclose(actual, ms_ssim(images / 255, images // 2 / 255), atol=1e-5)


def test_as_rgb_converts_uint8_only_to_join_it_with_floats():
    first, second = create_noise_images(2)
    assert preprocessing.as_rgb([first, second]).dtype == np.uint8
    expected = np.stack([first, second]) / 255
    np.testing.assert_allclose(preprocessing.as_rgb([first, second / 255]), expected, atol=1e-7)

import imageio.v2 as imageio
import numpy as np
import pytest

from gan_core import media
from tests.support.images import create_noise_images


def test_grid_fills_rows_first_and_pads_with_white():
    a, b, c = images = create_noise_images(3, 4, 6)
    expected = np.vstack([np.hstack([a, b]), np.hstack([c, np.full_like(c, 255)])])
    np.testing.assert_array_equal(media.grid(images, 2), expected)


@pytest.mark.parametrize("name", ["a.gif", "-b c.MP4"])
def test_write_video_preserves_frames_and_size(tmp_path, name):
    frames = np.stack([np.full((18, 22, 3), value, np.uint8) for value in (20, 120, 220)])
    media.write_video(tmp_path / name, frames)
    with imageio.get_reader(tmp_path / name) as reader:
        actual = np.stack([frame[..., :3] for frame in reader])
    np.testing.assert_allclose(actual, frames, atol=3)


def test_write_video_pads_odd_frames_without_rescaling(tmp_path):
    frame = np.zeros((17, 21, 3), np.uint8)
    frame[::2, ::2] = 255  # Any resampling would blur this pattern to gray.
    media.write_video(tmp_path / "a.mp4", [frame] * 2)
    with imageio.get_reader(tmp_path / "a.mp4") as reader:
        actual = reader.get_data(0)
    assert actual.shape == (18, 22, 3)
    np.testing.assert_allclose(actual[:17, :21], frame, atol=20)


def test_write_video_rejects_frames_of_different_sizes(tmp_path):
    with pytest.raises(ValueError, match="must have one shape"):
        media.write_video(
            tmp_path / "a.mp4", [create_noise_images(1, 8, 8)[0], create_noise_images(1, 4, 16)[0]]
        )
    assert not list(tmp_path.iterdir())


def test_write_video_preserves_existing_file_on_failure(tmp_path):
    def generate_frames():
        yield create_noise_images(1)[0]
        raise OSError("No space left on device")

    (tmp_path / "a.gif").write_bytes(b"old")
    with pytest.raises(OSError, match="No space"):
        media.write_video(tmp_path / "a.gif", generate_frames())
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a.gif", b"old")]

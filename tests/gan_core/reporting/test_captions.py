import numpy as np
import pytest

from gan_core.reporting import captions

GRID = np.full((32, 128, 3), 255, np.uint8)


@pytest.mark.parametrize("add_captions", [captions.add_column_captions, captions.add_row_captions])
@pytest.mark.parametrize(
    "letters", ["éèłğ", "δόλΩ", "дїжЯ", "道路天空", "そらガス", "하늘도로", "طبשล"]
)
def test_add_captions_renders_distinct_glyphs_for_non_ascii_letters(add_captions, letters):
    # A font renders every character that it lacks as the same box.
    images = [add_captions(GRID, [letter], 14) for letter in letters]
    assert len({image.tobytes() for image in images}) == len(letters)


def test_add_row_captions_renders_decomposed_accent_as_composed():
    np.testing.assert_array_equal(
        captions.add_row_captions(GRID, ["cafe\u0301"], 14),
        captions.add_row_captions(GRID, ["café"], 14),
    )


def test_add_column_captions_shrinks_wide_characters_to_fit():
    strip = captions.add_column_captions(GRID, ["道" * 12], 14)[: -len(GRID)]
    assert (strip[:, [0, -1]] == 255).all() and strip.min() < 200

import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gan_core import read_label_map
from gan_core.data.labels.label_reader import resize_label_map
from launch import data as data_command
from tests.support.images import FIXTURES

LABELS = FIXTURES / "labels"
EXPORTS, CLASS_LISTS = FIXTURES / "annotation_exports", FIXTURES / "class_lists"
PALETTE = LABELS / "palette.txt"
EXPECTED_IDS = np.asarray(Image.open(LABELS / "grey8.png"))
COLORS = np.loadtxt(PALETTE, np.uint8, usecols=(0, 1, 2))


def save_image(tmp_path, image, name="map.png", **options):
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image)
    image.save(tmp_path / name, **options)
    return tmp_path / name


def create_indexed_image(indices, colors):
    image = Image.fromarray(np.uint8(indices), "P")
    image.putpalette(np.uint8(colors).ravel().tolist())
    return image


@pytest.mark.parametrize("name", ["grey8", "palette", "rgb_equal_channels", "grey16"])
@pytest.mark.parametrize("palette", [None, PALETTE])
def test_read_label_map_reads_ids_from_every_lossless_mode(name, palette):
    ids = read_label_map(LABELS / f"{name}.png", num_classes=6, palette=palette)
    assert np.bincount(ids.ravel()).tolist() == [2814, 1440, 2371, 903, 627, 37]
    np.testing.assert_array_equal(ids, EXPECTED_IDS)


@pytest.mark.parametrize("palette", [PALETTE, str(PALETTE), COLORS, COLORS.tolist()])
def test_read_label_map_maps_colors_with_palette(palette):
    np.testing.assert_array_equal(
        read_label_map(LABELS / "rgb_colour_coded.png", 6, palette), EXPECTED_IDS
    )


@pytest.mark.parametrize(
    ("name", "palette", "message"),
    [
        ("rgb_colour_coded.png", None, "6 colors found.*palette is needed"),
        ("rgb_soft_edges.png", PALETTE, "957 pixels match no class color"),
        ("void_255.png", None, r"value 255 \(512 pixels\).*give 255 as the void"),
        ("value_past_class_count.png", None, r"value 9 \(12 pixels\) is outside 0 to 5"),
        ("binary_0_255.png", None, "value 255"),
        ("saved_as_jpeg.jpg", None, "JPEG changes ids.*PNG"),
        ("absent.png", None, "no such file"),
    ],
)
def test_read_label_map_names_invalid_file_and_cause(name, palette, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_label_map(LABELS / name, 6, palette)


def test_read_label_map_snaps_blended_edges_to_nearest_color():
    pixels = np.asarray(Image.open(LABELS / "rgb_soft_edges.png"), float)
    expected = np.linalg.norm(pixels[:, :, None] - COLORS, axis=-1).argmin(axis=-1)
    actual = read_label_map(LABELS / "rgb_soft_edges.png", 6, PALETTE, snap_colours=True)
    np.testing.assert_array_equal(actual, expected)


def test_read_label_map_keeps_void_value():
    actual = read_label_map(LABELS / "void_255.png", 6, void=255)
    np.testing.assert_array_equal(actual[:-4], EXPECTED_IDS[:-4])
    assert (actual[-4:] == 255).all()


def test_read_label_map_reads_black_and_white_as_two_classes():
    np.testing.assert_array_equal(read_label_map(LABELS / "binary_0_255.png", 2), EXPECTED_IDS == 4)


def test_read_label_map_reads_same_ids_from_other_lossless_formats(tmp_path):
    np.save(tmp_path / "map.npy", EXPECTED_IDS.astype(np.int64))
    opaque = np.dstack([EXPECTED_IDS, np.full_like(EXPECTED_IDS, 255)])
    paths = [
        tmp_path / "map.npy",
        save_image(tmp_path, opaque, "alpha.png"),
        save_image(tmp_path, EXPECTED_IDS, "map.webp", lossless=True),
        save_image(tmp_path, EXPECTED_IDS, "map.bmp"),
        save_image(tmp_path, EXPECTED_IDS.astype(np.int32), "map.tif"),
        save_image(tmp_path, EXPECTED_IDS.astype(np.float32), "float.tif"),
        save_image(
            tmp_path, create_indexed_image(EXPECTED_IDS, COLORS), "clear_index.png", transparency=0
        ),
    ]
    for path in paths:
        np.testing.assert_array_equal(read_label_map(path, 6), EXPECTED_IDS, path.name)


def test_read_label_map_reads_reordered_palette_by_color(tmp_path):
    path = save_image(tmp_path, create_indexed_image(5 - EXPECTED_IDS, COLORS[::-1]))
    np.testing.assert_array_equal(read_label_map(path, 6, PALETTE), EXPECTED_IDS)
    optimized_path = save_image(
        tmp_path, create_indexed_image(5 - EXPECTED_IDS, np.arange(6)[::-1].repeat(3))
    )
    np.testing.assert_array_equal(read_label_map(optimized_path, 6), EXPECTED_IDS)


def test_read_label_map_reads_gray_class_colors_as_colors(tmp_path):
    assert (
        read_label_map(save_image(tmp_path, np.full((4, 4, 3), 70, "u1")), 6, PALETTE) == 1
    ).all()
    grays = [(level, level, level) for level in (0, 50, 100, 150, 200, 250)]
    np.testing.assert_array_equal(
        read_label_map(save_image(tmp_path, 50 * EXPECTED_IDS), 6, grays), EXPECTED_IDS
    )
    with pytest.raises(ValueError, match="could be ids or class colors"):
        read_label_map(save_image(tmp_path, np.zeros((4, 4, 3), "u1")), 2, [(9, 0, 0), (0, 0, 0)])


def test_read_label_map_reads_transparent_pixels_as_void_or_raises(tmp_path):
    path = save_image(
        tmp_path, np.dstack([COLORS[EXPECTED_IDS], np.uint8(255 * (EXPECTED_IDS != 4))])
    )
    with pytest.raises(ValueError, match="627 pixels are transparent"):
        read_label_map(path, 6, PALETTE)
    np.testing.assert_array_equal(
        read_label_map(path, 6, PALETTE, 255), np.where(EXPECTED_IDS == 4, 255, EXPECTED_IDS)
    )


def test_read_label_map_refuses_formats_that_lose_ids(tmp_path):
    jpeg = io.BytesIO()
    Image.fromarray(EXPECTED_IDS).save(jpeg, "JPEG")
    (tmp_path / "renamed.png").write_bytes(jpeg.getvalue())
    cases = {
        tmp_path / "renamed.png": "JPEG changes ids",
        save_image(tmp_path, EXPECTED_IDS, "lossy.webp"): "lossy WEBP",
        save_image(tmp_path, EXPECTED_IDS, "jpeg.tif", compression="jpeg"): "JPEG changes ids",
        FIXTURES / "photos" / "rgb_16bit.png": "16 bits",
        save_image(tmp_path, EXPECTED_IDS / np.float32(5), "shares.tif"): "other than integers",
    }
    for path, message in cases.items():
        with pytest.raises(ValueError, match=message):
            read_label_map(path, 6)


@given(st.integers(1, 40), st.integers(1, 40))
def test_resize_label_map_samples_pixel_centers(input_width, output_width):
    actual = resize_label_map(70_000 + np.arange(input_width)[None], (1, output_width))[0] - 70_000
    centers = (np.arange(output_width) + 0.5) * input_width / output_width
    assert (np.abs(actual + 0.5 - centers) <= 0.5 + 1e-9).all()


def run_data_command(capsys, case, *flags):
    """Return the report of `launch.data`, and its percentage of each class."""
    data_command.main([str(EXPORTS / case), "--size=16", "--out=preview.png", *flags])
    report = capsys.readouterr().out
    rows = re.findall(r"([\d.]+)%  #\w{6}  (.*)", report)
    return report, {name: float(percentage) for percentage, name in rows}


@pytest.mark.parametrize(
    ("case", "flags", "encoding", "expected"),
    [
        (
            "shared_colours",
            [f"--classes={EXPORTS}/shared_colours/config.json"],
            "indices",
            {"sky": 25, "road": 25, "dashed line": 25, "stop line": 25},
        ),
        ("stray_colour", ["--snap_colours"], "colors", {"sky": 26.56, "tree": 48.44, "soil": 25}),
        ("one_bit", [], "colors", {"track": 25, "field": 75}),
        ("blank_map/rgb", [], "colors", {"Fox": 12.5, "background": 75, "heron": 12.5}),
        ("blank_map/packed", [], "colors", {"background": 100}),
        ("blank_map/packed", ["--label_encoding=indices"], "indices", {"Fox": 100}),
        (
            "palettes_differ",
            ["--label_encoding=indices"],
            "indices",
            {"sea": 37.5, "sand": 37.5, "grass": 25},
        ),
        (
            "minus_one",
            ["--classes=3", "--void=255"],
            "indices",
            {"0": 25, "1": 25, "2": 25, "unlabelled": 25},
        ),
    ],
)
def test_data_main_reports_encoding_and_fractions_of_exports(
    case, flags, encoding, expected, capsys
):
    report, actual = run_data_command(capsys, case, *flags)
    assert actual == expected
    assert f"Label encoding: {encoding}" in report


WRONG_COLORS = "palette does not fit: it lacks #8c28f0.*#64c8e6.*#fadc3c"


@pytest.mark.parametrize(
    ("case", "flags", "message"),
    [
        ("stray_colour", [], "a.png: 6 pixels match no class color"),
        (
            "palettes_differ",
            [],
            "#28963c has index 2 in .*a.png, but index 0.*palette file is needed",
        ),
        ("minus_one", ["--classes=3"], "96 pixels have the value -1.*void value such as 255"),
        ("wrong_colours", [], WRONG_COLORS),
        ("wrong_colours", ["--snap_colours"], WRONG_COLORS),
        ("turned_photo", ["--classes=2"], "24x16, and .*a.jpg is 16x24 after rotation by its EXIF"),
    ],
)
def test_data_main_names_cause_of_refused_exports(case, flags, message, capsys):
    with pytest.raises(ValueError, match=message):
        run_data_command(capsys, case, *flags)


def read_class_list_fixture(name, **options):
    return read_label_map(CLASS_LISTS / name, palette=CLASS_LISTS / "palette.txt", **options)


def get_clean_fixture_ids():
    """The editor's palette is sky, road, car, which are ids 0, 3 and 4 of palette.txt."""
    return np.array([0, 3, 4])[np.asarray(Image.open(CLASS_LISTS / "indexed_clean.png"))]


@pytest.mark.parametrize("name", ["indexed_one_stray.png", "rgb_one_stray.png"])
def test_read_label_map_refuses_or_snaps_one_stray_pixel(name):
    with pytest.raises(ValueError, match="1 pixels match no class color: #c80a0a"):
        read_class_list_fixture(name)
    actual = read_class_list_fixture(name, snap_colours=True)
    assert np.count_nonzero(actual != get_clean_fixture_ids()) == 1


@pytest.mark.parametrize("name", ["indexed_transparent.png", "rgba.png"])
def test_read_label_map_reads_transparent_strip_as_void(name):
    is_transparent = np.asarray(Image.open(CLASS_LISTS / "rgba.png"))[..., 3] == 0
    expected = np.where(is_transparent, 5, get_clean_fixture_ids())
    np.testing.assert_array_equal(read_class_list_fixture(name), expected)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "LA"])
@pytest.mark.parametrize(
    ("class_count", "palette", "black_value", "white_value"),
    [(None, None, 0, 255), (2, None, 0, 1), (2, [(255, 255, 255), (0, 0, 0)], 1, 0)],
)
def test_read_label_map_gives_same_classes_in_every_mode(
    mode, class_count, palette, black_value, white_value, tmp_path
):
    path = save_image(tmp_path, Image.fromarray(EXPECTED_IDS == 4).convert(mode))
    expected = np.where(EXPECTED_IDS == 4, white_value, black_value)
    np.testing.assert_array_equal(read_label_map(path, class_count, palette), expected)


@pytest.mark.parametrize(("encoding", "expected"), [("indices", 0), ("colors", 1)])
def test_read_label_map_follows_label_encoding_for_ambiguous_map(encoding, expected, tmp_path):
    path, palette = save_image(tmp_path, np.zeros((4, 4), "u1")), [(9, 0, 0), (0, 0, 0)]
    with pytest.raises(ValueError, match=r"could be ids or class colors.*--label_encoding"):
        read_label_map(path, 2, palette)
    assert (read_label_map(path, 2, palette, label_encoding=encoding) == expected).all()


def test_read_label_map_refuses_white_that_could_be_class_or_void(tmp_path):
    path = save_image(tmp_path, EXPECTED_IDS == 4)
    with pytest.raises(ValueError, match="white could be class 1 or the value 255"):
        read_label_map(path, 2, void=255)
    actual = read_label_map(path, 2, void=255, label_encoding="indices")
    np.testing.assert_array_equal(actual, 255 * (EXPECTED_IDS == 4))


def test_read_label_map_refuses_transparent_class_index_if_void_exists(tmp_path):
    path = save_image(tmp_path, create_indexed_image(EXPECTED_IDS, COLORS), transparency=0)
    with pytest.raises(ValueError, match="could be ids or class colors"):
        read_label_map(path, 6, PALETTE, 255)
    actual = read_label_map(path, 6, PALETTE, 255, label_encoding="colors")
    np.testing.assert_array_equal(actual, np.where(EXPECTED_IDS == 0, 255, EXPECTED_IDS))


def test_read_label_map_reads_display_palettes_by_index(tmp_path):
    unrelated = np.arange(24).reshape(8, 3) * 9  # A tool's fixed palette, with unused colors.
    ramp = (np.arange(6) * 51).repeat(3)
    for display_colors, palette in ((unrelated, PALETTE), (ramp, None), (0 * ramp, PALETTE)):
        path = save_image(tmp_path, create_indexed_image(EXPECTED_IDS, display_colors))
        np.testing.assert_array_equal(read_label_map(path, 6, palette), EXPECTED_IDS)


def test_read_label_map_refuses_wrong_colors_in_editor_palette(tmp_path):
    image = Image.open(EXPORTS / "wrong_colours/labels/a.png").quantize(3)
    with pytest.raises(ValueError, match=f"{WRONG_COLORS}.*label_encoding=indices"):
        read_label_map(save_image(tmp_path, image), palette=EXPORTS / "wrong_colours/classes.txt")


def test_read_label_map_snaps_flat_colors_that_drifted_slightly(tmp_path):
    path = save_image(tmp_path, COLORS[EXPECTED_IDS] + np.uint8(3))
    np.testing.assert_array_equal(read_label_map(path, 6, PALETTE, snap_colours=True), EXPECTED_IDS)


@pytest.mark.parametrize(
    ("encoding", "palette", "message"),
    [
        ("rgb", PALETTE, "label_encoding='rgb' is not known"),
        ("colors", PALETTE, "stores integers and no colors"),
        ("colors", None, "needs a palette"),
    ],
)
def test_read_label_map_refuses_impossible_label_encoding(encoding, palette, message):
    with pytest.raises(ValueError, match=message):
        read_label_map(LABELS / "grey16.png", palette=palette, label_encoding=encoding)

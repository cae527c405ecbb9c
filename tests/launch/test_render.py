"""Tests that launch.render's files match what the Python API renders."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import giraffe_hd_jax
from gan_core import media
from giraffe_hd_jax.editing import controls, factors
from launch import render
from launch.cli import command
from tests.support.tiny import TINY_GIRAFFE, create_random_model

DEMO = giraffe_hd_jax.DEMO
PLAIN_FLAGS = ["--zoom=1", "--no_captions"]


@pytest.fixture(scope="module")
def model():
    return giraffe_hd_jax.load(DEMO)


def run_render(*flags, source=DEMO):
    render.main([f"--model={source}", *flags])


def read_image(name):
    return np.asarray(Image.open(name))


def to_pixel_values(layer):
    return np.rint(layer * 255) * np.ones(max(layer.shape[-1], 3))[None, None, None]


def measure_peak_bytes(count):
    tracemalloc.start()
    try:
        run_render(f"--count={count}", "--overwrite", "--out=many")
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_main_has_flag_for_every_factor_and_help_for_every_control():
    assert set(render.LATENT_FLAGS) == set(factors.LATENT_FACTORS) and set(
        render.SCALAR_FLAGS
    ) == set(factors.FACTORS)
    assert set(controls.CONTROLS) <= set(re.findall(r"\w+", render.__doc__))


def test_main_grid_has_one_scene_per_row_and_captions_in_margins(model, capsys):
    scenes, flags = model.sample(seed=3, count=2), ["--seed=3", "--count=2"]
    run_render(*flags, *PLAIN_FLAGS, "--out=new/a.png")
    np.testing.assert_array_equal(
        read_image("new/a.png"), np.hstack(to_pixel_values(model.render(scenes).image))
    )

    flags += ["--control=Elevation", "--steps=3"]
    run_render(*flags, *PLAIN_FLAGS, "--out=b.png")
    views = [model.render(scenes.replace(elevation=angle)).image for angle in (20, 25, 30)]
    np.testing.assert_array_equal(
        read_image("b.png"), np.hstack([np.vstack(to_pixel_values(view)) for view in views])
    )
    run_render(*flags, "--out=c.png")
    grid = read_image("c.png")
    np.testing.assert_array_equal(grid[-256::4, -384::4], read_image("b.png"))
    for margin in (grid[:-256], grid[-256:, :-384]):
        assert margin.min() < 60 and np.median(margin) == 255
    assert "Note" not in capsys.readouterr().out


def test_main_video_loops_or_reverses_and_reports_untrained_range(capsys):
    run_render("--control=rotation", "--steps=5", "--count=1", "--out=a.gif")
    run_render("--control=elevation", "--steps=5", "--count=1", "--range=0,40°", "--out=b.gif")
    assert [Image.open(name).n_frames for name in ("a.gif", "b.gif")] == [5, 8]
    assert capsys.readouterr().out.count("Note: elevation was trained on 20° to 30° only.") == 1
    run_render("--control=shape", "--steps=6", "--count=3", "--layer=cutout", "--out=c.mp4")
    assert b"ftyp" in Path("c.mp4").read_bytes()[:12]


def test_main_parts_control_shows_all_six_outputs(model):
    run_render("--control=parts", "--count=2", *PLAIN_FLAGS, "--out=a.png")
    rendering = model.render(model.sample(count=2))
    assert sorted(model.layers) == sorted(vars(rendering))
    expected = np.hstack(
        [np.vstack(to_pixel_values(getattr(rendering, name))) for name in model.layers]
    )
    np.testing.assert_array_equal(read_image("a.png"), expected)


def test_main_saves_and_reloads_factor_flags(model):
    factor_flags = ["--shape=1", "--appearance=2:5", "--rotation=30", "--truncation=0.8"]
    run_render(
        *factor_flags, "--first=4", "--count=2", "--save_scene=s.json", *PLAIN_FLAGS, "--out=a.png"
    )
    scene = model.sample(count=6)[4:].replace(
        shape=model.sample(1).shape,
        appearance=model.sample(2, 6).appearance[5],
        rotation=30,
        truncation=0.8,
    )
    np.testing.assert_array_equal(
        read_image("a.png"), np.hstack(to_pixel_values(model.render(scene).image))
    )
    run_render("--scene=s.json", *PLAIN_FLAGS, "--out=b.png")
    np.testing.assert_array_equal(read_image("b.png"), read_image("a.png"))
    run_render("--scene=s.json", "--first=1", "--background=s.json:0", *PLAIN_FLAGS, "--out=c.png")
    mixed = scene[1].replace(
        **{name: getattr(scene[0], name) for name in ("background_shape", "background_appearance")}
    )
    np.testing.assert_array_equal(
        read_image("c.png"), to_pixel_values(model.render(mixed).image)[0]
    )


@pytest.mark.parametrize("control", ["elevation", "shape"])
def test_main_saves_scene_of_every_swept_image(control):
    flags = ["--count=2", "--steps=3", "--truncation=0.8", "--save_scene=s.json"]
    run_render(f"--control={control}", *flags, "--out=sweep")
    run_render("--scene=s.json", "--out=again")
    actual, expected = (
        [read_image(path) for path in sorted(Path(name).glob("*.png"))]
        for name in ("again", "sweep")
    )
    assert len(np.unique(expected, axis=0)) == 6
    np.testing.assert_array_equal(actual, expected)


def test_main_cutout_composited_over_background_equals_image(model):
    run_render("--layer=cutout", "--count=3", "--out=objects")
    run_render("--layer=cutout", "--count=1", "--out=grid.png")
    rendering = model.render(model.sample(count=3))
    rgba = np.stack([read_image(f"objects/00000{i}.png") for i in range(3)]) / 255
    color, alpha = rgba[..., :3], rgba[..., 3:]
    np.testing.assert_allclose(
        alpha * color + (1 - alpha) * rendering.background, rendering.image, atol=1.01 / 255
    )
    assert (alpha.min(), alpha.max()) == (0, 1)
    np.testing.assert_array_equal(
        read_image("grid.png")[-128::4, ::4], read_image("objects/000000.png")
    )


@pytest.mark.long
def test_main_writes_large_directory_in_constant_memory(monkeypatch):
    """Python's free lists and JAX's caches fill by up to 0.5 MB, so this needs many images."""
    # pathlib interns each name. An occasional resize of that table would count as megabytes.
    monkeypatch.setattr("sys.intern", str)
    measure_peak_bytes(1)
    baseline_bytes = measure_peak_bytes(600)
    assert measure_peak_bytes(20_600) - baseline_bytes < 20_000 * 100


@pytest.mark.long
def test_main_directory_output_retains_no_arrays_and_no_stale_images(model, monkeypatch):
    byte_counts, write = [], media.write_images

    def record_array_bytes(images):
        for index, image in enumerate(images):
            if index % 64 == 0:
                traces = tracemalloc.take_snapshot().traces
                byte_counts.append(
                    sum(trace.size for trace in traces if trace.domain == np.lib.tracemalloc_domain)
                )
            yield image

    def measure_array_bytes(count):
        byte_counts.clear()
        measure_peak_bytes(count)
        return max(byte_counts)

    run_render("--count=1", "--out=many")
    Path("many/notes.png").write_text("mine")
    monkeypatch.setattr(media, "write_images", lambda images: write(record_array_bytes(images)))
    assert (
        measure_array_bytes(1200) - measure_array_bytes(600) < 600 * 100
    )  # One image has 3,072 bytes.
    assert len(list(Path("many").glob("*.png"))) == 601 and Path("many/notes.png").exists()
    np.testing.assert_array_equal(
        read_image("many/000599.png"),
        to_pixel_values(model.render(model.sample(count=600)[-1]).image)[0],
    )
    with pytest.raises(ValueError, match="Add --overwrite"):
        run_render("--count=2", "--out=many")
    with pytest.raises(ValueError, match="inject_index"):
        run_render("--count=2", "--overwrite", "--inject_index=99", "--out=many")
    assert len(list(Path("many").glob("*.png"))) == 601


def test_main_names_sweep_files_by_row_and_step(model):
    run_render("--control=elevation", "--steps=2", "--first=255", "--count=258", "--out=views")
    for row, step, angle in [(255, 1, 30), (512, 0, 20)]:
        expected = model.render(model.sample(first=row).replace(elevation=angle)).image
        np.testing.assert_array_equal(
            read_image(f"views/{row:06d}_{step:04d}.png"), to_pixel_values(expected)[0]
        )


def test_main_all_writes_grid_for_every_available_control():
    source = create_random_model(TINY_GIRAFFE).export("giraffe.safetensors")
    run_render("--control=all", "--count=2", "--steps=2", *PLAIN_FLAGS, "--out=hd")
    run_render(
        "--control=all",
        "--count=2",
        "--steps=2",
        *PLAIN_FLAGS,
        "--objects=4",
        "--out=g",
        source=source,
    )
    grid_sizes = [
        {path.stem: Image.open(path).size for path in Path(name).glob("*.png")}
        for name in ("hd", "g")
    ]
    common_sizes = dict.fromkeys(set(controls.CONTROLS) - {"add"}, (64, 64)) | {"samples": (64, 32)}
    assert grid_sizes == [
        common_sizes | {"parts": (6 * 32, 64)},
        common_sizes | {"parts": (8 * 32, 64), "add": (128, 64)},
    ]
    with pytest.raises(ValueError, match=r"s\.json is incompatible with this model: GIRAFFE needs"):
        run_render("--count=1", "--save_scene=s.json", "--out=a.png")
        run_render("--scene=s.json", "--out=a.png", source=source)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--control=rotaton"], "Did you mean rotation"),
        (["--out=a.jpg"], r"must end in \.png or \.gif or \.mp4"),
        (["--control=all"], "writes a directory"),
        (["--control=shape", "--range=0,1"], "shape takes no range"),
        (["--steps=3"], "samples takes no steps"),
        (["--control=add"], "GIRAFFE HD draws one object"),
        (["--objects=2"], "GIRAFFE HD draws one object"),
        (["--control=scale", "--range=-1,1"], "scale must be above 0"),
        (["--layer=cut"], "Choose from: .*cutout"),
        (["--count=100000"], "over the limit .* Write to a directory"),
        (["--count=20000", "--save_scene=s.json"], "at most 10,000"),
        (["--control=rotation", "--count=2000", "--save_scene=s.json"], "renders 16,000"),
        (["--save_scene=s.txt"], r"must end in \.json"),
        (["--scene=none.json"], "none.json is not a file"),
        (["--first=-1"], "first=-1"),
    ],
)
def test_main_rejects_invalid_flags_without_writing(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        command.run(lambda: run_render("--out=a.png", *flags))
    assert not list(tmp_path.iterdir())

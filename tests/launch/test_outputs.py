"""Every command against a user's files, a run's files, its inputs, a rerun and a full disk."""

import contextlib
import importlib
import resource
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import ctrl_sis_jax
import giraffe_hd_jax
from eval.metrics.report import MetricResult
from giraffe_hd_jax.editing.inversion import Inversion
from launch.cli import command
from tests.support.images import FIXTURES, create_noise_images, write_image_directory

STORED_RUN = FIXTURES / "formats/1/run"
INVERT = "invert --model=demo --image=photo.png --pixels_only"
EDIT = "edit --labels=map.png"


class Case(NamedTuple):
    line: str  # The output's path is appended to it.
    output: str
    # The files that it writes. A directory's, with `output` ending in "/", are relative to that.
    names: tuple[str, ...] = ()
    needs_overwrite_to_rerun: bool = False

    @property
    def is_directory(self):
        return self.output.endswith("/")

    @property
    def paths(self):
        if self.is_directory:
            return [Path(self.output, name) for name in self.names]
        return [Path(name) for name in (self.output, *self.names)]


CASES = {
    "render_png": Case("render --count=2 --out=", "a.png"),
    "render_gif": Case("render --count=2 --out=", "a.gif"),
    "render_mp4": Case("render --count=2 --out=", "a.mp4"),
    "render_directory": Case("render --count=2 --out=", "out/", ("000000.png", "000001.png")),
    "render_all": Case("render --control=all --count=1 --steps=2 --out=", "out/", ("shape.png",)),
    "render_scene": Case("render --count=1 --out=grid.png --save_scene=", "a.json"),
    "edit_png": Case(f"{EDIT} --count=2 --out=", "a.png"),
    "edit_directory": Case(f"{EDIT} --count=2 --out=", "out/", ("map_0.png", "map_1.png")),
    "evaluate": Case("evaluate --model=demo --metrics=mbs --out=", "a.json", ("a_mbs.png",)),
    "export": Case("export --model=demo --out=", "a.safetensors", needs_overwrite_to_rerun=True),
    "invert": Case(f"{INVERT} --out=", "out/", ("scene.json", "photo.png", "error.json")),
    "mesh": Case("mesh --out=", "a.glb", ("a_camera.json", "a_picture.png", "a_depth.npy")),
    "data": Case("data photos --size=8 --out=", "a.png"),
    "tables": Case("tables --generator=demo_sis --out=", "out/", ("tables.md", "table_a.csv")),
    "check": Case("check --out=", "a.json"),
}


@pytest.fixture(scope="module")
def demo_models():
    return giraffe_hd_jax.load(giraffe_hd_jax.DEMO), ctrl_sis_jax.load(ctrl_sis_jax.DEMO)


@pytest.fixture(autouse=True)
def computation(demo_models, monkeypatch):
    """Replace each command's computation with a stub. The returned mock records the calls."""
    scene_model, label_model = demo_models
    calls, image = mock.Mock(), create_noise_images(1, 32, 32)[0]
    scene = scene_model.sample()

    def patch_with_stub(target, function):
        def record_call(*arguments, **keywords):
            calls(target)
            return function(*arguments, **keywords)

        monkeypatch.setattr(target, record_call)

    def render(model, scene, *, outputs, **_):
        images = image + np.uint8(scene.rotation % 256).reshape(-1, 1, 1, 1)
        return giraffe_hd_jax.Rendering(**dict.fromkeys(outputs, images))

    def create_mesh(model, scene):
        camera = giraffe_hd_jax.Camera(np.ones(3), np.eye(3), field_of_view=10, size=32)
        vertices = np.eye(3) + scene.translation
        return giraffe_hd_jax.geometry.meshes.Mesh(
            vertices, np.array([[0, 1, 2]]), image[0, :3], camera
        )

    fit = Inversion(scene, scene_model, image / 255, image / 510, {"mse": 0.1})
    patch_with_stub("giraffe_hd_jax.Model.render", render)
    patch_with_stub("giraffe_hd_jax.geometry.meshes.mesh_of", create_mesh)
    patch_with_stub("giraffe_hd_jax.depth_maps", lambda *_: np.ones((1, 32, 32, 1), np.float32))
    patch_with_stub("giraffe_hd_jax.editing.inversion.invert", lambda *_, **__: fit)
    patch_with_stub(
        "ctrl_sis_jax.Model.generate",
        lambda model, labels, z, **_: create_noise_images(len(z), 64, 64),
    )
    patch_with_stub(
        "launch.evaluate._score_model", lambda *_: ({"mbs": MetricResult(0.5, {}, image)}, {})
    )
    patch_with_stub("launch.self_check.runner.run_checks", lambda *_: None)
    patch_with_stub("launch.main.main", lambda _: None)
    for target, result in {
        "giraffe_hd_jax.load": scene_model,
        "ctrl_sis_jax.load": label_model,
        "giraffe_hd_jax.editing.controls.list_available_controls": ["samples", "shape"],
        "eval.metrics.summary.format_summary": "",
        "eval.metrics.report.NetworkLoader.from_flags": mock.Mock(),
        "ctrl_sis_jax.evaluation.image_metrics.Evaluation": None,
        "ctrl_sis_jax.evaluation.paper_tables.evaluate_generator": ("OASIS", mock.MagicMock(), []),
        "ctrl_sis_jax.evaluation.paper_tables.collect_protocols": {},
        "launch.self_check.environment.enable_cpu_backend": None,
    }.items():
        monkeypatch.setattr(target, mock.Mock(return_value=result))
    monkeypatch.setattr(
        "ctrl_sis_jax.evaluation.paper_tables._get_metric_values", lambda _, names: [1] * len(names)
    )
    Image.fromarray(image).save("photo.png")
    Image.new("L", (64, 64)).save("map.png")
    write_image_directory(Path("photos"), create_noise_images(2))
    return calls


def run_command(line, *flags):
    name, *arguments = line.split()
    command.run(lambda: importlib.import_module(f"launch.{name}").main([*arguments, *flags]))


def run_case(case, *flags):
    run_command(case.line + case.output, *flags)


def create_snapshot():
    """Return every file's inode and content, so that even an identical replacement shows."""
    paths = (path for path in Path().rglob("*") if path.is_file())
    return {path: (path.stat().st_ino, path.read_bytes()) for path in paths}


@contextlib.contextmanager
def expect_error_without_changes(message):
    before = create_snapshot()
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        yield
    assert create_snapshot() == before
    assert not list(Path().rglob(".gan-controls-partial-*"))


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Make writes fail as on a full disk, also in subprocesses such as ffmpeg."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_main_loses_nothing(case, computation, capsys):
    """`capsys` keeps printed text in memory, out of the file size limit's reach."""
    # A user's file has an output's name.
    for path in case.paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("the user's")
        for flags in ([], ["--overwrite"]) if case.is_directory else ([],):
            with expect_error_without_changes(f"{path.name} exists"):
                run_case(case, *flags)
        path.unlink()

    # The output is among a run's files.
    shutil.copytree(STORED_RUN, "run")
    with expect_error_without_changes("belongs to the training run in .*run"):
        run_command(f"{case.line}run/checkpoints/{case.output}", "--overwrite")
    computation.assert_not_called()

    # The user's other files share the directory, and the command runs several times.
    user_paths = [
        case.paths[0].with_name(name) for name in ("20231224_christmas.png", "000007.png")
    ]
    for path in user_paths:
        shutil.copy("photo.png", path)
    user_files = create_snapshot()
    run_case(case)
    run_case(case, *(["--overwrite"] if case.needs_overwrite_to_rerun else []))
    run_case(case, "--overwrite")
    assert all(path.is_file() for path in case.paths)
    assert create_snapshot().items() >= user_files.items()

    # The disk fills up while the largest file is written.
    largest_size = max(path.stat().st_size for path in case.paths)
    capsys.readouterr()
    with expect_error_without_changes("(too large|ffmpeg)"), limit_file_size(largest_size // 2):
        run_case(case, "--overwrite")
    assert "Wrote" not in capsys.readouterr().out

    # The user edits an output, with a program that keeps its metadata.
    edited_path = case.paths[-1]
    content = edited_path.read_bytes()
    edited_path.write_bytes(content[:1] + b" " + content[1:])
    with expect_error_without_changes(f"{edited_path.name} exists"):
        run_case(case)
    if not case.is_directory:
        run_case(case, "--overwrite")
        assert not edited_path.read_bytes().startswith(content[:1] + b" " + content[1:8])


@pytest.mark.parametrize(
    "line",
    [
        "evaluate --model=run --metrics=mbs --out=run/config.json",
        "check --out=run/Config.JSON",
        "check --out=link/config.json",
        "render --out=run/turntable.gif",
        "render --out=run/samples",
        "render --out=a.png --save_scene=run/best/score.json",
    ],
)
def test_main_refuses_run_files_even_with_overwrite(line):
    shutil.copytree(STORED_RUN, "run")
    Path("link").symlink_to("run")
    with expect_error_without_changes("belongs to the training run"):
        run_command(line, "--overwrite")


def test_main_mistakes_no_directory_for_run_or_input():
    Path("config.json").write_text('{"name": "another project"}')
    Path("checkpoints").mkdir()
    for _ in range(2):
        run_command("render --count=1 --out=samples")
        run_command("render --count=1 --shape=1 --out=1")
    assert Path("samples/000000.png").is_file() and Path("1/000000.png").is_file()


def test_main_writes_other_names_in_run_directory():
    shutil.copytree(STORED_RUN, "run")
    for _ in range(2):
        run_command("evaluate --model=run --metrics=mbs --out=run/scores.json")
    assert Path("run/scores_mbs.png").is_file()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("render --scene=fit/scene.json --out=a.png --save_scene=fit/scene.json", "is an input"),
        ("render --shape=fit/scene.json:0 --out=a.png --save_scene=fit/scene.json", "is an input"),
        (f"{INVERT} --image=fit/photo.png --out=fit", "is an input"),
        (f"{EDIT} --out=photos/../map.png", "is an input"),
        ("edit --labels=photos --out=photos/a.png", "inside the input directory"),
        ("evaluate --model=demo --classes=fit/error.json --out=fit/error.json", "is an input"),
        ("evaluate --model=demo --real=photos --metrics=mbs --out=photos/a.json", "inside the"),
        ("data photos --classes=fit/error.png --out=fit/error.png", "is an input"),
    ],
)
def test_main_refuses_inputs_even_with_overwrite(line, message):
    run_command(f"{INVERT} --out=fit")
    with expect_error_without_changes(message):
        run_command(line, "--overwrite")


@pytest.mark.parametrize(
    ("line", "expected"), [("render", "000000.png"), (EDIT, "map.png")], ids=["render", "edit"]
)
def test_main_never_mixes_two_sets_of_images(line, expected):
    run_command(line, "--count=3", "--out=out")
    with expect_error_without_changes("Add --overwrite"):
        run_command(line, "--count=1", "--out=out")
    run_command(line, "--count=1", "--out=out", "--overwrite")
    assert [path.name for path in Path("out").glob("*.png")] == [expected]


@pytest.mark.parametrize("name", ["render_scene", "render_directory", "invert", "mesh"])
def test_main_needs_overwrite_for_different_result(name):
    run_case(CASES[name])
    with expect_error_without_changes("Add --overwrite"):
        run_case(CASES[name], "--seed=1")


def test_main_needs_overwrite_to_invert_changed_image():
    run_case(CASES["invert"])
    shutil.copy("map.png", "photo.png")
    with expect_error_without_changes("Add --overwrite"):
        run_case(CASES["invert"])


def test_main_keeps_another_commands_files_in_directory():
    run_command(f"{INVERT} --out=fit")
    fit_files = create_snapshot()
    run_command("render --scene=fit/scene.json --out=fit --overwrite")
    assert create_snapshot().items() > fit_files.items()

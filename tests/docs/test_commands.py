"""Run the documented commands at a tiny size, in the order of each page."""

import contextlib
import importlib
import shutil
from pathlib import Path

import pytest

from eval import load_dinov2, load_lpips
from gan_core.config.schema import flatten_config
from launch.cli import command, model_flags
from launch.cli.config_flags import read_config
from tests.ctrl_sis_jax.tiny import create_tiny_config
from tests.docs import stand_ins
from tests.docs.pages import PAGES, extract_commands
from tests.support.pretrained import load_pretrained_or_skip, write_seeded_weights
from tests.support.processes import ROOT
from tests.support.tiny import TINY, TINY_GIRAFFE

INPUT_FLAGS = (
    *("--model", "--generator", "--real", "--fake", "--labels", "--image", "--classes"),
    *("--train_photos", "--train_labels", "--config.start_from", "--config.generator"),
    *("--config.data.path", "--config.data.labels", "--config.data.classes"),
)
SEEDED_CASES = {
    "inception": "fid_inception",
    "deeplabv3": "deeplabv3_resnet101",
    "upernet": "upernet101",
}
_METRIC_FLAGS = ["--codes=2", "--maps_per_class=1", "--global_maps=1"]
# These are appended, because the last occurrence of a flag takes precedence.
TINY_FLAGS = {
    "render": ["--count=1"],
    "edit": ["--count=2"],
    "invert": ["--steps=2", "--starts=1"],
    "mesh": ["--resolution=16"],
    "evaluate": [*_METRIC_FLAGS, "--pairs=2"],
    "tables": [*_METRIC_FLAGS, "--count=2"],
    "data": ["--size=32"],
}
TINY_CONFIGS = {"giraffe_hd": TINY, "giraffe": TINY_GIRAFFE}
TINY_CONFIGS |= {name: create_tiny_config(name) for name in ("oasis", "spade", "scgan")}
SIZE_KEY_SUFFIXES = (
    "width",
    "channels",
    "multiples",
    "blocks",
    "skips",
    "_layers",
    "_size",
    "hidden",
    "z_dim",
)


def create_tiny_overrides(values):
    """Return the overrides for one tiny step. Only a full-size preset's networks are narrowed."""
    overrides = {"batch_size": 4, "total_images": 4, "scores.count": 2}
    if values["drawn_photos"]:
        overrides["drawn_photos"] = 8
    if values["model"] == "ctrl_sis":
        direction_overrides = {"count": 2, "layers": (0,), "ganspace_maps": 4}
        overrides |= {f"directions.{name}": value for name, value in direction_overrides.items()}
        return overrides | {"image_size": 32, "image_width": 32}
    if "classes" in values:
        overrides |= {
            "training.refresh_batches": 1,
            "loss.vgg_network": "vgg16",
            "loss.vgg_layers": 1,
        }
    if values["image_size"] < 256:
        return overrides
    prefixes = ("discriminator.",) if values["start_from"] else ("discriminator.", "generator.")
    tiny_values = flatten_config(TINY_CONFIGS[values["model"]])
    overrides |= {
        name: value
        for name, value in tiny_values.items()
        if name.startswith(prefixes) and name.endswith(SIZE_KEY_SUFFIXES)
    }
    return overrides | {"image_size": 32}


def run_command(name, flags):
    importlib.import_module(f"launch.{name}").main(flags)


def run_tiny_command(name, flags, weights=()):
    flag_values = dict(flag.partition("=")[::2] for flag in flags)
    extra_flags = list(TINY_FLAGS.get(name, []))
    if name in ("main", "tables"):
        overrides = [flag for flag in flags if flag.startswith("--config.")]
        values = read_config(flag_values.get("--config", "configs/ctrl_sis.py"), overrides)[1]
        extra_flags += [
            f"--config.{key}={value}" for key, value in create_tiny_overrides(values).items()
        ]
    if name in ("evaluate", "tables"):
        extra_flags += weights
        if "--model" in flag_values:
            extra_flags.append("--count=2")
    run_command(name, ["--print", *flags] if name in ("tpu", "slurm") else flags + extra_flags)
    assert Path(flag_values.get("--out", ".")).exists()


def get_input_paths(name, flags):
    pairs = [flag.partition("=")[::2] for flag in flags if name not in ("tpu", "slurm")]
    input_paths = [value for flag, value in pairs if flag in INPUT_FLAGS]
    if name == "data":
        input_paths += flags[:1]
    return [path for path in input_paths if path not in model_flags.DEMOS]


@contextlib.contextmanager
def stub_missing_inputs(names):
    """Write stubs for the missing paths among `names`.

    Model stubs are deleted on exit, because a later command may write to the same path.
    """
    missing = [name for name in names if not Path(name).exists()]
    for name in missing:
        stand_ins.write_stub(name)
    yield
    for name in missing:
        if name.startswith("runs/"):
            Path(name).unlink()
        elif name == "photos":  # A later command expects it to have splits.
            shutil.rmtree(name)


class FlagsParsed(Exception):
    """Stops a command after it has parsed its flags, and carries the result."""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_main_parses_documented_flags_presets_and_config_keys(page, monkeypatch):
    def parse(parser, *arguments):
        raise FlagsParsed(*super(command.Parser, parser).parse_known_args(*arguments))

    monkeypatch.setattr(command.Parser, "parse_known_args", parse)
    for name, flags in extract_commands(page):
        with pytest.raises(FlagsParsed) as exception_info:
            run_command(name, flags)
        parsed_flags, unknown_flags = exception_info.value.args
        if name in ("main", "tables"):
            read_config(parsed_flags.config, unknown_flags)
        else:
            assert not unknown_flags, flags


def test_main_runs_readme_commands_on_bundled_demos():
    demo_commands = [
        (name, flags)
        for name, flags in extract_commands(PAGES[0])
        if not get_input_paths(name, flags)
    ]
    assert len(demo_commands) == 3
    for name, flags in demo_commands:
        run_tiny_command(name, flags)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    load_pretrained_or_skip(load_lpips)
    load_pretrained_or_skip(load_dinov2)
    directory = tmp_path_factory.mktemp("weights")
    return [
        f"--weights={name}={write_seeded_weights(case, directory)}"
        for name, case in SEEDED_CASES.items()
    ]


@pytest.mark.long
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_main_runs_every_documented_command(page, weights, monkeypatch):
    """`launch.app` is skipped, because test_studio_browser.py covers it."""
    monkeypatch.setattr("ctrl_sis_jax.evaluation.image_metrics.PROBE_PAIR_COUNT", 4)
    monkeypatch.setattr("eval.networks.upernet.SHORTER_SIDES", (32,))
    shutil.copytree(ROOT / "models", "models")
    for name, flags in extract_commands(page):
        if name != "app":
            with stub_missing_inputs(get_input_paths(name, flags)):
                run_tiny_command(name, flags, weights)

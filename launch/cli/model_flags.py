"""The --model flag and its options, the bundled demos, and dispatch to a model's package."""

import argparse
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launch.cli import command

if TYPE_CHECKING:
    from ctrl_sis_jax.model import Model
    from giraffe_hd_jax.common.base_model import BaseModel

# By model name: the subpackage whose module `job` trains it.
PACKAGES = {
    **dict.fromkeys(("giraffe_hd", "giraffe"), "giraffe_hd_jax.training"),
    **dict.fromkeys(("oasis", "spade", "scgan"), "ctrl_sis_jax.training"),
    "ctrl_sis": "ctrl_sis_jax.directions",
}
# By top-level package: the module that computes its models' metrics.
METRIC_MODULES = {
    "giraffe_hd_jax": "giraffe_hd_jax.evaluation",
    "ctrl_sis_jax": "ctrl_sis_jax.evaluation.image_metrics",
}
DEMOS = {"demo": "giraffe_hd_jax", "demo_sis": "ctrl_sis_jax"}


def resolve_model_path(model: str) -> str:
    """Resolve a demo's name to the bundled model, unless a local run or file has that name."""
    path = Path(model)
    if model not in DEMOS or path.is_file() or (path / "config.json").exists():
        return model
    return str(importlib.import_module(DEMOS[model]).DEMO)


def add_flags(parser: command.Parser, *, package: str | None = None, **options: Any) -> None:
    """Add --model, and the flags for values that upstream checkpoints do not store.

    Args:
        parser: The command's parser.
        package: "giraffe_hd_jax" or "ctrl_sis_jax" to add only that package's flags, or None.
        **options: Arguments of `add_argument` for --model. Without a default, it is required.
    """
    default_help = f" (default: {options['default']})" if "default" in options else ""
    options.setdefault("required", not default_help)
    parser.add_argument(
        "--model",
        type=resolve_model_path,
        help=f"a run directory, an export, an upstream checkpoint, demo or demo_sis{default_help}",
        **options,
    )
    add_flag = parser.add_argument_group(
        "values that upstream checkpoints do not store"
    ).add_argument
    if package != "ctrl_sis_jax":
        add_flag("--preset", help="GIRAFFE: a dataset name, or a config file")
    if package != "giraffe_hd_jax":
        add_flag("--generator", help="Ctrl-SIS: a MODEL, instead of the copy in its file")
        add_flag(
            "--classes",
            help="a class list, a count, or ade20k, coco or cityscapes. For a run or an export: "
            "the label maps' classes, which are matched to the model's by name",
        )
        add_flag("--z_dim", type=int, help="OASIS: the latent size")
        add_flag(
            "--instance_edges",
            type=command.parse_bool,
            nargs="?",
            const=True,
            help="SPADE: true or false",
        )
        add_flag("--upsampling", type=command.normalize_name, help="SPADE: normal or more")
        add_flag(
            "--temperature", type=command.parse_finite_float, help="SC-GAN: the routing temperature"
        )
        add_flag(
            "--trained_size",
            type=command.parse_size,
            metavar="WIDTHxHEIGHT",
            help="default: 256x256",
        )


def add_encoding_flag(add_argument: Callable[..., object]) -> None:
    """Add --label_encoding with a parser's or a group's `add_argument`."""
    add_argument(
        "--label_encoding",
        type=command.normalize_name,
        choices=("auto", "indices", "colors"),
        help="how the label maps store classes (default: auto, inferred from all of them)",
    )


def detect_package(model: str) -> str:
    """Return the package that loads the MODEL `model`: "giraffe_hd_jax" or "ctrl_sis_jax"."""
    from gan_core.checkpoint import model_io, pytorch_reader
    from gan_core.storage import paths

    path = paths.fetch_to_local(model)
    if pytorch_reader.is_torch_file(path):
        takes_labels = any(
            key.endswith("fc.weight") for key in pytorch_reader.read_state_dict(path)
        )
        return "ctrl_sis_jax" if takes_labels else "giraffe_hd_jax"
    return PACKAGES.get(model_io.open_model(path).kind, "giraffe_hd_jax").partition(".")[0]


def load_scene_model(flags: argparse.Namespace) -> "BaseModel":
    """Load --model as a GIRAFFE HD or GIRAFFE model, with --preset if it is set."""
    from giraffe_hd_jax import load
    from launch.cli.config_flags import read_config

    is_file = ".py" in (flags.preset or "")
    preset = read_config(flags.preset, [])[1] if is_file else flags.preset
    return load(flags.model, preset=preset)


def load_label_model(flags: argparse.Namespace) -> "Model":
    """Load --model as an OASIS, SPADE or SC-GAN model, with the overrides of `add_flags`."""
    from ctrl_sis_jax import load

    names = ("generator", "classes", "z_dim", "instance_edges", "upsampling", "temperature")
    overrides = {name: getattr(flags, name) for name in names}
    return load(flags.model, size=flags.trained_size, **overrides)


def load(flags: argparse.Namespace) -> Any:
    """Load --model with the package that `detect_package` selects."""
    takes_labels = detect_package(flags.model) == "ctrl_sis_jax"
    return (load_label_model if takes_labels else load_scene_model)(flags)

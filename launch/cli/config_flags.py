"""Load a preset file and its variant, and apply --config.NAME=VALUE overrides."""

import ast
import functools
import inspect
import operator
import runpy
import traceback
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

import configs
from gan_core.errors import InputError, format_suggestion, require
from launch.cli.command import BOOLEAN_VALUES

PREFIX = "--config."


def read_config(
    argument: str, overrides: list[str], inherited: dict[str, Any] | None = None
) -> tuple[str, dict[str, Any]]:
    """Load a preset, then apply `inherited`, then apply `overrides`.

    Args:
        argument: The value of --config, which is FILE.py or FILE.py:VARIANT.
        overrides: Command-line arguments of the form --config.NAME=VALUE or --config.NAME VALUE.
        inherited: Nested config values that replace the preset's.

    Returns:
        The preset's name, with _VARIANT appended if it has one, and the config as a nested dict.

    Raises:
        InputError: If the file is missing or fails to run, or an override is invalid.
    """
    stem, colon, variant = argument.rpartition(".py:")
    path = _find_config_file(Path(f"{stem}.py" if colon else argument).expanduser())
    variant = variant if colon else ""
    config = _run_config_file(path, variant)
    with config.ignore_type():
        config.update(inherited or {})
    for name, text in _parse_overrides(overrides):
        _apply_override(config, name, text)
    preset_name = f"{path.stem}_{variant}" if variant else path.stem
    return preset_name, config.to_dict()


def _find_config_file(path: Path) -> Path:
    """Return the config file. Outside a checkout, configs/NAME.py is the installed preset."""
    preset_paths = sorted(Path(configs.__file__).parent.glob("[!_]*.py"))
    presets = {f"configs/{preset_path.name}": preset_path for preset_path in preset_paths}
    config_path = path if path.is_file() else presets.get(path.as_posix())
    if config_path is None:
        raise InputError(f"There is no config file {path}. {format_suggestion(str(path), presets)}")
    return config_path


def _run_config_file(path: Path, variant: str) -> ConfigDict:
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if not callable(get_config):
            raise InputError(f"{path} must define get_config().")
        takes_variant = bool(inspect.signature(get_config).parameters)
        require(takes_variant or not variant, f"{path} has no variants. Omit :{variant}.")
        config = get_config(variant) if variant else get_config()
    except InputError:
        raise
    except Exception as error:  # The file is user code, and can raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        location = f"{path}, line {line_numbers[-1]}" if line_numbers else str(path)
        raise InputError(f"{location}: {type(error).__name__}: {error}") from None
    require(isinstance(config, ConfigDict), f"get_config() in {path} must return a ConfigDict.")
    return config


def _parse_overrides(flags: list[str]) -> list[tuple[str, str]]:
    """Parse NAME=VALUE or NAME VALUE into (name, text) pairs. A bare NAME means True."""
    pairs, remaining = [], list(flags)
    while remaining:
        flag = remaining.pop(0)
        require(
            flag.startswith(PREFIX),
            f"{flag} is not a flag. Set a config key with {PREFIX}NAME=VALUE.",
        )
        name, equals, text = flag.removeprefix(PREFIX).partition("=")
        if not equals:
            text = remaining.pop(0) if remaining and not remaining[0].startswith("--") else "True"
        pairs.append((name, text))
    return pairs


def _apply_override(config: ConfigDict, name: str, text: str) -> None:
    """Set the dotted key `name`, parsing `text` according to the type of its current value."""
    flat_config = flatten_dict(config.to_dict(), sep=".")
    if name not in flat_config:
        related_keys = [
            key for key in flat_config if key.endswith(f".{name}") or key.startswith(f"{name}.")
        ]
        hint = (
            f"Did you mean {' or '.join(related_keys)}?"
            if related_keys
            else format_suggestion(name, flat_config)
        )
        hint = hint if hint.startswith("Did") else "docs/settings.md lists them."
        raise InputError(f"There is no setting {name}. {hint}")
    value: Any = text
    if isinstance(flat_config[name], bool):
        value = BOOLEAN_VALUES.get(text.lower(), text)
    elif not isinstance(flat_config[name], str):
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            raise InputError(f"{name}={text} must be a value like {flat_config[name]}.") from None
    *groups, leaf = name.split(".")
    group = functools.reduce(operator.getitem, groups, config)
    with group.ignore_type():  # The config schema validates types along with ranges.
        group[leaf] = value

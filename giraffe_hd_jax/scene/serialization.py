"""Saving and loading scenes as human-editable JSON files."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from gan_core.checkpoint.formats import check_version
from gan_core.errors import InputError, format_suggestion, require
from gan_core.storage.paths import PathLike, fetch_to_local, prepare_output_path, write_text
from giraffe_hd_jax.scene.scene import LATENT_FIELDS, Scene

FORMAT, FORMAT_VERSION = "gan-controls scenes", 1
SUFFIXES = (".json",)
MAX_SCENES = 10_000
MAX_BYTES = 2**28
_IS_OPTIONAL_BY_FIELD = {field.name: field.default is None for field in dataclasses.fields(Scene)}


def save_scene(scene: Scene, path: PathLike) -> Path:
    """Write a batch of scenes as JSON, from which `load_scene` restores it bit for bit.

    Each field is on a separate line, with the latents last.

    Args:
        scene: At most `MAX_SCENES` scenes.
        path: A .json file, which is replaced atomically.

    Returns:
        The path of the file.

    Raises:
        InputError: `path` has another suffix, or `MAX_SCENES` or `MAX_BYTES` is exceeded.
    """
    path, arrays = prepare_output_path(path, SUFFIXES), scene.arrays()
    require(
        len(scene) <= MAX_SCENES,
        f"A scene file can contain at most {MAX_SCENES:,} scenes, but got {len(scene):,}.",
    )

    def format_example(index: int) -> str:
        names = sorted(arrays, key=lambda name: name in LATENT_FIELDS)
        lines = (
            f'    "{name}": {json.dumps(_to_json_value(arrays[name][index]))}' for name in names
        )
        return "  {\n" + ",\n".join(lines) + "\n  }"

    body = ",\n".join(map(format_example, range(len(scene))))
    text = f'{{"format": "{FORMAT}", "format_version": {FORMAT_VERSION}, "scenes": [\n{body}\n]}}\n'
    require(
        len(text) <= MAX_BYTES,
        f"The scene file would exceed the limit of {MAX_BYTES >> 20} MiB. Save fewer scenes.",
    )
    write_text(path, text)
    return path


def _to_json_value(values: Any) -> Any:
    """Convert an array to Python values, with the fewest digits that round-trip each float32."""
    values = np.asarray(values)
    if values.dtype == bool:
        return values.tolist()
    return np.float32(values).astype(str).astype(float).tolist()


def load_scene(path: PathLike) -> Scene:
    """Read a batch of scenes that `save_scene` wrote. Keys are case-insensitive.

    Returns:
        A `Scene` of NumPy arrays. Its shapes are not checked against any model.

    Raises:
        InputError: `path` is missing, exceeds `MAX_BYTES`, or is not a valid scene file.
    """
    path = fetch_to_local(path)
    require(path.is_file(), f"{path} is not a file. Pass the path of a saved scene.")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of {MAX_BYTES >> 20} MiB.")
    try:
        return _parse_scene(json.loads(path.read_bytes(), object_pairs_hook=_to_lowercase_dict))
    except InputError as error:
        raise InputError(f"{path} cannot be used: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}).") from None


def _to_lowercase_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object with lowercase keys, and reject duplicate keys."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        require(name.lower() not in values, f"{name} is a duplicate key.")
        values[name.lower()] = value
    return values


def _parse_scene(document: Any) -> Scene:
    has_format = isinstance(document, dict) and document.get("format") == FORMAT
    require(has_format, f'it does not contain "format": "{FORMAT}".')
    check_version("it", document.get("format_version"), FORMAT_VERSION)
    examples = document.get("scenes")
    is_dict_list = isinstance(examples, list) and all(isinstance(item, dict) for item in examples)
    require(
        is_dict_list and 1 <= len(examples) <= MAX_SCENES,
        f'"scenes" must list 1 to {MAX_SCENES:,} JSON objects.',
    )
    stored_names = {name for example in examples for name in example}
    if unknown_names := stored_names - set(_IS_OPTIONAL_BY_FIELD):
        name = min(unknown_names)
        raise InputError(f"a scene has no {name}. {format_suggestion(name, _IS_OPTIONAL_BY_FIELD)}")
    field_names = [
        name
        for name, is_optional in _IS_OPTIONAL_BY_FIELD.items()
        if name in stored_names or not is_optional
    ]
    return Scene(**{name: _stack_field(examples, name) for name in field_names})


def _stack_field(examples: list[dict[str, Any]], name: str) -> Any:
    """Stack the field `name` of all `examples` into one array."""
    for index, example in enumerate(examples):
        require(name in example, f"scene {index} lacks {name}.")
    message = f"{name} must be finite numbers, with the same shape in every scene."
    try:
        with np.errstate(over="ignore"):
            values = np.array([example[name] for example in examples], np.float32)
    except (TypeError, ValueError, OverflowError):
        raise InputError(message) from None
    require(bool(np.isfinite(values).all()), message)
    return values.astype(bool) if name == "present" else values

"""The header that run directories and exported files share: a format version and the config."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gan_core.errors import InputError, add_error_context, require

FORMAT = "gan-controls"
FORMAT_VERSION = 1

Header = dict[str, Any]


def create_header(config: Any, **metadata: object) -> Header:
    """Return the header for the dataclass `config`, with `metadata` as further keys."""
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, **metadata}
    return header | {"settings": dataclasses.asdict(config)}


def serialize_header(header: Header) -> str:
    """Return `header` as indented JSON with a trailing newline."""
    return json.dumps(header, indent=2) + "\n"


def format_header(config: Any, **metadata: object) -> str:
    """Return the JSON text of `create_header(config, **metadata)`."""
    return serialize_header(create_header(config, **metadata))


def parse_header(text: str | bytes, path: Path) -> Header:
    """Parse and validate a header. Migrations from older format versions belong here.

    Args:
        text: The JSON text of the header.
        path: The file that contains `text`, for error messages.

    Raises:
        InputError: If `text` is not JSON, is not a gan-controls header, or has another version.
    """
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt: its header is not JSON ({error}).") from None
    has_format_tag = isinstance(header, dict) and header.get("format") == FORMAT
    is_valid = has_format_tag and isinstance(header.get("settings"), dict)
    require(is_valid, f"{path} is not from {FORMAT}.")
    check_version(str(path), header.get("format_version"), FORMAT_VERSION)
    return header


def check_version(source_name: str, version: object, supported_version: int) -> None:
    """Raise `InputError` unless `version` is `supported_version` or its string."""
    require(
        version in (supported_version, str(supported_version)),
        f"{source_name} has format version {version!r}, and this release reads version "
        f"{supported_version}. Upgrade {FORMAT}.",
    )


def parse_header_config[T](
    parse: Callable[[Mapping[str, Any]], T], header: Header, path: Path
) -> T:
    """Return the config that `parse` builds from `header`. Its errors name the file `path`."""
    with add_error_context(f"{path} has a config that cannot be used:"):
        return parse(header["settings"])

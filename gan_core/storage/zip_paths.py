"""Paths that continue inside a zip file, such as data.zip/afhq/train/cat."""

from pathlib import Path


def split_zip_path(path: Path) -> tuple[Path, str] | None:
    """Return (data.zip, "a/b") for data.zip/a/b, (data.zip, "") for data.zip, and else None."""
    for candidate in (path, *path.parents):
        if candidate.suffix.lower() == ".zip" and candidate.is_file():
            return candidate, str(path).removeprefix(str(candidate)).strip("/")
    return None

"""Finds the class list and the palette that are stored with a dataset."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from gan_core.config.classes import Classes, normalize_class_name
from gan_core.config.schema import SegmentationDataConfig
from gan_core.data.images import file_sources, image_reader
from gan_core.data.labels.class_formats.files import MACHINE_COLORS_FILE_NAME, has_class_list
from gan_core.data.labels.class_list import read_classes
from gan_core.errors import require

_SUFFIXES = ("txt", "csv", "tsv", "json", "yaml", "yml")
_SUFFIX = rf"\.({'|'.join(_SUFFIXES)})"
_LIST_FILE = re.compile(
    rf"(_?classes|labels|label_?(map|names)|class_?(names|list|dict)|id2label|objectinfo150){_SUFFIX}"
    rf"|{re.escape(MACHINE_COLORS_FILE_NAME)}",
    re.IGNORECASE,
)
# These count only if they have a key for classes, and there is no `_LIST_FILE`.
_METADATA_FILE = re.compile(
    r"(data(set)?|(dataset_)?meta|config(_v[\d.]+)?)\.(json|ya?ml)", re.IGNORECASE
)
_PALETTE_FILE = re.compile(rf"(palette|(label_|class_)?colou?rs){_SUFFIX}", re.IGNORECASE)

_Levels = list[list[file_sources.Entry]]  # a directory's files, then those of its subdirectories


def find_classes(data: SegmentationDataConfig, benchmark: str) -> Classes | None:
    """Return the classes that `data` names, or else the benchmark's, or else the dataset's own.

    Args:
        data: The dataset's paths, and any class list, palette and void value.
        benchmark: The name of the benchmark that the dataset is, or "".

    Returns:
        The classes, or None if nothing lists them.

    Raises:
        InputError: A list is invalid, or the dataset has several that differ.
    """
    if listed := data.classes or benchmark:
        return read_classes(listed, data.palette or None, data.void)
    scopes = _list_scopes(data)
    class_list = _find_entry(scopes, _is_list_file, "classes") or _find_entry(
        scopes, _is_metadata_file, "classes"
    )
    palette = data.palette or _find_entry(scopes, _is_palette_file, "palette")
    return read_classes(class_list, palette, data.void) if class_list or palette else None


def _is_candidate_name(file_name: str) -> bool:
    """Return whether `find_classes` would consider a file of this name."""
    return any(
        pattern.fullmatch(file_name) for pattern in (_LIST_FILE, _METADATA_FILE, _PALETTE_FILE)
    )


def _get_file_name(entry: file_sources.Entry) -> str:
    return entry[0].rpartition("/")[2]


def _is_list_file(entry: file_sources.Entry) -> bool:
    return _LIST_FILE.fullmatch(_get_file_name(entry)) is not None


def _is_metadata_file(entry: file_sources.Entry) -> bool:
    return bool(_METADATA_FILE.fullmatch(_get_file_name(entry))) and has_class_list(
        entry[0], entry[1]()
    )


def _is_palette_file(entry: file_sources.Entry) -> bool:
    return _PALETTE_FILE.fullmatch(_get_file_name(entry)) is not None


def _list_scopes(data: SegmentationDataConfig) -> list[list[_Levels]]:
    """Return the candidate files of the dataset's paths, then those of their common parent."""
    paths = [image_reader.resolve_dataset_path(path) for path in (data.path, data.labels) if path]
    scopes = [[_list_levels(path) for path in paths]]
    if data.labels and paths[0].parent == paths[1].parent and not paths[0].is_file():
        # Its other subdirectories can be other datasets.
        scopes.append([_list_levels(paths[0].parent, level_count=1)])
    return scopes


def _list_levels(path: Path, level_count: int = 2) -> _Levels:
    if path.is_dir():  # Listing its whole tree would take long.
        patterns = [["*"], [f"*/*.{suffix}" for suffix in _SUFFIXES]][:level_count]
        return [_find_candidates(path, level_patterns) for level_patterns in patterns]
    tree = file_sources.open_tree(path)
    if tree.kind != "zip":
        return []
    top_names = {name.partition("/")[0] for name in tree.readers}
    if len(top_names) == 1:  # A zipped directory adds a level.
        level_count += 1
    levels: _Levels = [[] for _ in range(level_count)]
    for name, read in tree.readers.items():
        if name.count("/") < len(levels) and _is_candidate_name(name.rpartition("/")[2]):
            levels[name.count("/")].append((f"{tree.directory}/{name}", read))
    return levels


def _find_candidates(directory: Path, patterns: Sequence[str]) -> list[file_sources.Entry]:
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return [
        (str(path), read)
        for path in sorted(paths, key=str)
        if _is_candidate_name(path.name)
        and not path.relative_to(directory).as_posix().startswith(".")
        for _, read in file_sources.open_file_source(path).entries()
    ]


def _find_entry(
    scopes: Sequence[Sequence[_Levels]], is_match: Callable[[file_sources.Entry], bool], option: str
) -> file_sources.Entry | None:
    """Return a match from the first scope that has any, and from each path's highest level."""
    for scope in scopes:
        entries = []
        for levels in scope:
            matches = (list(filter(is_match, level)) for level in levels)
            entries += next(filter(None, matches), [])
        if entries:
            return _select_entry(entries, option) if entries[1:] else entries[0]
    return None


def _select_entry(entries: Sequence[file_sources.Entry], option: str) -> file_sources.Entry:
    """Return the most complete of several copies of one list, or refuse them if they differ."""
    lists = [(entry, read_classes(entry)) for entry in entries]
    best_entry, best = max(lists, key=lambda pair: (bool(pair[1].colours), pair[1].void >= 0))
    for entry, classes in lists:
        count = len(classes.names)
        require(
            list(map(normalize_class_name, classes.names))
            == list(map(normalize_class_name, best.names))
            and (not classes.colours or classes.colours[:count] == best.colours[:count]),
            f"{best_entry[0]} and {entry[0]} list different classes or colors. Make them equal, "
            f"or choose one with --{option} or data.{option}.",
        )
    return best_entry

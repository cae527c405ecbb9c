"""One-to-one matching of files from several groups by name."""

import posixpath
from collections.abc import Container, Iterable, Mapping, Sequence

from gan_core.data.images import layouts
from gan_core.data.images.layouts import DatasetFile
from gan_core.errors import InputError, require

FilesByKey = dict[str, DatasetFile]


def index_files(keyed_files: Iterable[tuple[str, DatasetFile]]) -> FilesByKey:
    """Return the files by their keys, without the directories that all keys share.

    Raises:
        InputError: Two files have the same key.
    """
    files: FilesByKey = {}
    for key, file in keyed_files:
        if key in files:
            raise InputError(f"{files[key].entry[0]} and {file.entry[0]} have the same name.")
        files[key] = file
    directories = {key.rpartition("/")[0] for key in files}
    prefix_length = len(posixpath.commonpath(list(directories) or [""]))
    return {key[prefix_length:].lstrip("/"): file for key, file in files.items()}


def remove_role_suffixes(files: FilesByKey, partner_keys: Container[str] = ()) -> FilesByKey:
    """Remove suffixes such as _mask from the keys, except from those among `partner_keys`."""
    return index_files(
        (key if key in partner_keys else layouts.split_role_suffix(key)[0], file)
        for key, file in files.items()
    )


def match_files(
    groups: Sequence[Mapping[str, DatasetFile]], *, match_single_files: bool = False
) -> tuple[list[tuple[DatasetFile, ...]], list[DatasetFile]]:
    """Return a tuple for each key that all `groups` have, and the remaining files.

    With `match_single_files`, groups of one file each match whatever their keys.
    """
    if match_single_files and all(len(files) == 1 for files in groups):
        return [tuple(file for files in groups for file in files.values())], []
    shared_keys = set(groups[0]).intersection(*groups)
    matches = [tuple(files[key] for files in groups) for key in groups[0] if key in shared_keys]
    return matches, [files[key] for files in groups for key in files if key not in shared_keys]


def check_all_matched(unmatched_files: Sequence[DatasetFile]) -> None:
    """Raise an `InputError` that lists `unmatched_files`, if there are any."""
    heading = f"{len(unmatched_files):,} files have no partner of the same name:"
    locations = [file.entry[0] for file in unmatched_files]
    require(not unmatched_files, "\n  ".join([heading, *locations]))

"""The role and the split of each file in a dataset, inferred from directory and file names."""

import collections
import functools
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gan_core.data.images.file_sources import Entry, FileTree

TRAIN, VALIDATION, TEST = "train", "validation", "test"
IMAGE, LABELS, INSTANCES = "image", "labels", "instances"
AUXILIARY = "auxiliary"  # annotations and visualizations that are never read

_SPLITS = {TRAIN: "train(?:ing)?", VALIDATION: "val(?:id(?:ation)?)?", TEST: "test(?:ing)?"}
_DIRECTORY_ROLES = {
    IMAGE: "images?|imgs?|photos?|pictures?|jpegimages|leftimg8bit|celeba hq img",
    LABELS: "labels?|label ?maps?|anns?|annot(?:ation)?s?|masks?|maps?|gt|gtfine"
    "|segmentation(?:s|class)?|stuffthingmaps(?: trainval2017)?|celebamask ?hq mask",
    INSTANCES: "inst|instances?|segmentationobject",
}
_AUXILIARY_DIRECTORIES = (
    r"gtcoarse|annotations instance|panoptic (?:train|val)\d{4}|stuff \w+ pixelmaps"
    r"|segmentation(?:class|object).+|celebamask ?hq mask anno"
)
_SUFFIX_ROLES = {
    AUXILIARY: r"gtfine_(?:color|instancetrainids|panoptic)|gtcoarse_[a-z]+",
    INSTANCES: "gtfine_instanceids",
    LABELS: "gtfine_label(?:train)?ids|labels?|mask|gt|seg|l",
    IMAGE: "leftimg8bit|image|img|photo",
}
_ANY_SPLIT, _ANY_ROLE = "|".join(_SPLITS.values()), "|".join(_DIRECTORY_ROLES.values())
_DIRECTORY_PATTERN = re.compile(
    rf"(?:({_ANY_ROLE}) ?)?(?:({_ANY_SPLIT})(?: ?(\d+))?)?(?: ?(?:set|data|dataset|split))?"
    rf" ?({_ANY_ROLE})?(?: ?dir)?"
)
_SUFFIX_PATTERN = re.compile(
    "(?<=[^/])[_.-](?:{})$".format(
        "|".join(f"(?P<{role}>{pattern})" for role, pattern in _SUFFIX_ROLES.items())
    )
)
_MAX_LISTED_DIRECTORIES = 4


class DatasetFile(NamedTuple):
    """A file of a `FileTree`, or a label map that is rasterized from one."""

    tree: FileTree
    name: str  # relative to `tree`
    entry: Entry
    role: str | None  # until `infer_roles`, only what its directories state
    split: str | None
    key: str  # normalized `name` without the extension and the role and split directories

    @property
    def path(self) -> str:
        """The absolute path, whose directories may lie above `tree`."""
        return f"{self.tree.directory}/{self.name}"


def normalize_name(name: str) -> str:
    """Return `name` in a form that is independent of letter case and Unicode composition."""
    return unicodedata.normalize("NFC", name).casefold()


def get_stem(name: str) -> str:
    """Return the normalized `name` without its extension. Directories are kept."""
    return posixpath.splitext(normalize_name(name))[0]


def find_matching_key(patterns: Mapping[str, str], text: str) -> str | None:
    """Return the key of the first pattern that matches all of `text`."""
    return next((key for key, pattern in patterns.items() if re.fullmatch(pattern, text)), None)


def find_split_word(name: str) -> str | None:
    """Return the split that a word of `name` states, as in instances_val2017.json."""
    word = re.search(rf"(?<![a-z])(?:{_ANY_SPLIT})(?![a-z])", normalize_name(name))
    return find_matching_key(_SPLITS, word[0]) if word else None


def split_role_suffix(key: str) -> tuple[str, str | None]:
    """Return ("street", LABELS) for "street_mask", and (key, None) without such a suffix."""
    suffix = _SUFFIX_PATTERN.search(key)
    return (key[: suffix.start()], suffix.lastgroup) if suffix else (key, None)


@functools.lru_cache(4096)
def _parse_directories(path: str) -> tuple[str | None, str | None, str]:
    """Return the innermost role and split in `path`, and its other directories as a prefix."""
    role, split, prefix = None, None, ""
    for directory in filter(None, path.split("/")):
        words = re.sub(r"[\s_-]+", " ", directory)
        match = _DIRECTORY_PATTERN.fullmatch(words)
        if re.fullmatch(_AUXILIARY_DIRECTORIES, words):
            role = AUXILIARY
        elif match and any(match.groups()):
            role = find_matching_key(_DIRECTORY_ROLES, match[1] or match[4] or "") or role
            split = find_matching_key(_SPLITS, match[2] or "") or split
            if match[3]:  # train1 and train2 can hold the same names.
                prefix += f"{match[3]}/"
        else:
            prefix += f"{directory}/"
    return role, split, prefix


def parse_names(tree: FileTree, names: Iterable[str], display_path: str) -> list[DatasetFile]:
    """Return the files `names` of `tree`. Messages locate them under `display_path`."""
    files = []
    for name in names:
        directory, _, stem = get_stem(name).rpartition("/")
        role, split, prefix = _parse_directories(directory)
        location = display_path if tree.kind == "file" else f"{display_path}/{name}"
        entry = (location, tree.readers[name])
        files.append(DatasetFile(tree, name, entry, role, split, prefix + stem))
    return files


def infer_sibling_splits(files: Sequence[DatasetFile]) -> list[DatasetFile]:
    """Assign the split of a directory such as cars_test, if cars_train exists as well."""
    splits_by_template = collections.defaultdict[str, dict[str, str | None]](dict)
    directories = {file.key.rpartition("/")[0] for file in files if file.split is None}
    for directory in sorted(directories):
        for word in re.finditer(_ANY_SPLIT, directory):
            template = f"{directory[: word.start()]}*{directory[word.end() :].partition('/')[0]}"
            splits_by_template[template][directory] = find_matching_key(_SPLITS, word[0])
    splits = {
        directory: split
        for siblings in splits_by_template.values()
        if TRAIN in siblings.values() and len(set(siblings.values())) > 1
        for directory, split in siblings.items()
    }
    if not splits:
        return list(files)
    return [
        file._replace(split=file.split or splits.get(file.key.rpartition("/")[0])) for file in files
    ]


def _is_jpeg(file: DatasetFile) -> bool:
    return file.name.lower().endswith((".jpg", ".jpeg"))


def infer_roles(files: Sequence[DatasetFile], role: str | None = None) -> list[DatasetFile]:
    """Return `files`, which include label maps, with their final roles.

    Args:
        files: From `parse_names`.
        role: The role that the user gave to all of `files`, if any.
    """
    suffix_roles = [split_role_suffix(file.key)[1] for file in files]
    directory_roles = {file.role for file in files} - {None}
    has_split_directories = any(file.split and not file.role for file in files)
    has_named_labels = bool(directory_roles) or LABELS in suffix_roles

    def get_role(file: DatasetFile, suffix_role: str | None) -> str:
        if suffix_role in (AUXILIARY, INSTANCES):
            return suffix_role
        if stated_role := role or file.role or suffix_role:
            return stated_role
        if not has_named_labels:  # COCO-Stuff keeps both in train2017.
            return IMAGE if _is_jpeg(file) else LABELS
        # CamVid keeps its images in train, beside trainannot.
        has_image_directories = IMAGE in directory_roles or has_split_directories
        return (
            IMAGE if file.split or not directory_roles or not has_image_directories else AUXILIARY
        )

    return [
        file._replace(role=get_role(file, suffix_role))
        for file, suffix_role in zip(files, suffix_roles, strict=True)
    ]


def remove_annotations(files: Sequence[DatasetFile]) -> list[DatasetFile]:
    """Return `files` without label maps, instance maps and their visualizations.

    A name such as masks/ or car_L.jpg is not sufficient, since those can be ordinary images: there
    must also be an image directory, or an image of the same name.
    """
    suffixes = [split_role_suffix(file.key) for file in files]
    stems = [key.rpartition("/")[2] for key, _ in suffixes]
    image_stems = {
        stem
        for file, stem, (_, suffix_role) in zip(files, stems, suffixes, strict=True)
        if file.role == IMAGE or (file.role is None and suffix_role in (None, IMAGE))
    }
    has_image_directory = any(file.role == IMAGE for file in files)
    has_annotation_directory = any(
        file.role not in (None, IMAGE) and (has_image_directory or stem in image_stems)
        for file, stem in zip(files, stems, strict=True)
    )
    images = [
        file
        for file, stem, (_, suffix_role) in zip(files, stems, suffixes, strict=True)
        if not (has_annotation_directory and file.role not in (None, IMAGE))
        and not (suffix_role not in (None, IMAGE) and stem in image_stems)
    ]
    if has_annotation_directory and has_image_directory:
        return [file for file in images if file.role == IMAGE or file.split]
    return _remove_jpeg_partners(images)


def _remove_jpeg_partners(files: Sequence[DatasetFile]) -> list[DatasetFile]:
    """Remove a.png beside a.jpg, if most files in other formats are such partners of a JPEG."""
    jpeg_keys = {(file.split, file.key) for file in files if _is_jpeg(file)}
    other_files = [file for file in files if not _is_jpeg(file)]
    partner_names = {file.name for file in other_files if (file.split, file.key) in jpeg_keys}
    if 2 * len(partner_names) <= len(other_files):
        return list(files)
    return [file for file in files if file.name not in partner_names]


def describe_exclusion(
    files: Sequence[DatasetFile], remaining_files: Sequence[DatasetFile], reason: str
) -> list[str]:
    """Return a line about those of `files` that are not in `remaining_files`, if there are any."""
    remaining_locations = {file.entry[0] for file in remaining_files}
    names = [file.name for file in files if file.entry[0] not in remaining_locations]
    if not names:
        return []
    directories = sorted({f"{posixpath.dirname(name) or '.'}/" for name in names})
    listing = ", ".join(directories[:_MAX_LISTED_DIRECTORIES])
    if len(directories) > _MAX_LISTED_DIRECTORIES:
        listing += f" and {len(directories) - _MAX_LISTED_DIRECTORIES:,} more directories"
    noun = "file" if len(names) == 1 else "files"
    return [f"Left out {len(names):,} {noun} in {listing}: {reason}."]

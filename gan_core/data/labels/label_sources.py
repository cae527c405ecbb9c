"""Creates the reader for a dataset or a directory of label maps, from its own class list."""

import dataclasses
import itertools
import re
from collections.abc import Iterator

from gan_core.config.classes import Classes
from gan_core.config.schema import SegmentationDataConfig, override_config
from gan_core.data.labels.class_discovery import find_classes
from gan_core.data.labels.class_list import read_classes
from gan_core.data.labels.class_matching import apply_defaults, match_classes
from gan_core.data.labels.label_reader import LabelReader
from gan_core.errors import require
from gan_core.storage.paths import as_path, to_absolute_path

# The name of a directory inside a dataset, such as labels, val2017 or train_masks.
_SUBDIRECTORY_NAME = re.compile(
    r"((labels?|ann(ot(ations?)?)?|dir|masks?|maps?|segmentation(class)?|gt"
    r"|train(ing)?|val(id(ation)?)?|test(ing)?)\d*[ _-]?)+",
    re.I,
)


@dataclasses.dataclass(frozen=True)
class LabelOptions:
    """The user's options for label maps that are given to a model. None means unset.

    The fields are the flags and `data` config keys of the same names.
    """

    classes: str | None = None
    palette: str | None = None
    void: int | None = None
    snap_colours: bool | None = None
    label_encoding: str | None = None

    @classmethod
    def from_attributes(cls, source: object) -> "LabelOptions":
        """Copy the options from a command's flags, or another object with these attributes."""
        return cls(**{field.name: getattr(source, field.name) for field in dataclasses.fields(cls)})

    def apply(self, data: SegmentationDataConfig) -> SegmentationDataConfig:
        """Return `data` with the options that were given."""
        options = dataclasses.asdict(self).items()
        if self.classes is not None:
            data = dataclasses.replace(data, renumber=True)
        return override_config(data, {name: value for name, value in options if value is not None})


def with_other_files(
    data: SegmentationDataConfig, path: str, labels: str
) -> SegmentationDataConfig:
    """Return `data` for another dataset, without the fields that describe the previous one."""
    defaults = {"classes": "", "palette": "", "void": -1, "label_encoding": "auto"}
    return override_config(data, defaults | {"path": path, "labels": labels, "renumber": True})


def with_absolute_lists(data: SegmentationDataConfig) -> SegmentationDataConfig:
    """Return `data` with absolute paths for its class list and palette, if those are files.

    A run stores these, because scoring it later reads its label maps with the same list.
    """
    paths = {"classes": as_path(data.classes), "palette": as_path(data.palette)}
    files = {name: str(to_absolute_path(path)) for name, path in paths.items() if path.is_file()}
    return override_config(data, files)


def find_file_classes(
    data: SegmentationDataConfig, benchmark: str, model_classes: Classes | None
) -> Classes | None:
    """Return the classes as the dataset's files number them, or None if nothing lists them."""
    if model_classes is None:
        return find_classes(data, benchmark)
    # A palette alone colors the model's classes by name. Its order does not renumber them.
    listed = find_classes(dataclasses.replace(data, palette=""), benchmark)
    if listed and data.palette:
        return read_classes(listed, data.palette, listed.void)
    return listed or _apply_overrides(model_classes, data)


def _apply_overrides(classes: Classes, data: SegmentationDataConfig) -> Classes:
    if not data.palette and data.void < 0:
        return classes
    return read_classes(
        classes, data.palette or None, data.void if data.void >= 0 else classes.void
    )


def create_reader(
    data: SegmentationDataConfig, file_classes: Classes | None, target: Classes | None
) -> LabelReader:
    """Return a reader that converts the values of `file_classes` to those of `target`, if any.

    Raises:
        InputError: The two lists have no class in common.
    """
    if file_classes is None or target is None or file_classes == target:
        return LabelReader(file_classes or target, data.snap_colours, data.label_encoding)
    require(
        bool(match_classes(file_classes, target).keys() - {file_classes.void}),
        f"The class list of {data.path} ({_list_names(file_classes)}) has none of the model's "
        f"classes ({_list_names(target)}). Rename its classes, or, if the label maps have the "
        f"model's ids, give classes={len(target.names)}.",
    )
    source = apply_defaults(file_classes, target)
    return LabelReader(source, data.snap_colours, data.label_encoding, target)


def _list_names(classes: Classes) -> str:
    names = [name for name in classes.names if name]
    return ", ".join(names if len(names) <= 5 else [*names[:5], "…"])


def create_model_reader(
    path: str, options: LabelOptions, model_classes: Classes, file_classes: Classes | None = None
) -> LabelReader:
    """Return a reader for label maps without images, which gives the model's class values.

    Args:
        path: A label map, or a directory or zip of them. Unless `options.classes` is given, the
            class list is searched there and in the dataset that contains it.
        options: The user's options for the label maps.
        model_classes: The classes of the result, and of the maps if they have no list.
        file_classes: The maps' class list, if it has already been read.
    """
    data = options.apply(SegmentationDataConfig(path))
    if file_classes is None:
        candidates = _list_search_configs(data)
        listing = next((candidate for candidate in candidates if _has_class_list(candidate)), data)
        file_classes = find_file_classes(listing, "", model_classes)
    return create_reader(data, file_classes, model_classes)


def _list_search_configs(data: SegmentationDataConfig) -> Iterator[SegmentationDataConfig]:
    """Yield `data` for its own path, then for each enclosing subdirectory of its dataset."""
    path = to_absolute_path(as_path(data.path))
    parents = itertools.takewhile(
        lambda parent: _SUBDIRECTORY_NAME.fullmatch(parent.name), path.parents
    )
    for candidate in (path, *parents):
        # With `labels` set, `find_classes` also searches the directory that contains the path.
        yield dataclasses.replace(data, path=str(candidate), labels=str(candidate))


def _has_class_list(data: SegmentationDataConfig) -> bool:
    return find_classes(dataclasses.replace(data, palette=""), "") is not None

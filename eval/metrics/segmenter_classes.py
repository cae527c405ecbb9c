"""The classes of the pretrained segmenters, and a model's class values converted to theirs."""

import numpy as np
from jaxtyping import Int

from eval.networks.deeplab import VOC_CLASSES
from eval.networks.segmenter import Segmenter
from gan_core.config.classes import Classes
from gan_core.data.labels.class_list import read_classes
from gan_core.data.labels.class_matching import describe_renumbering, match_classes
from gan_core.errors import require

_BENCHMARK_BY_CLASS_COUNT = {150: "ade20k", 182: "coco", 19: "cityscapes"}


def get_classes(segmenter: Segmenter) -> Classes:
    """Return the classes of `segmenter`, numbered as in its benchmark's label maps."""
    if segmenter.classes in _BENCHMARK_BY_CLASS_COUNT:
        return read_classes(_BENCHMARK_BY_CLASS_COUNT[segmenter.classes])
    return Classes(tuple(VOC_CLASSES), (), segmenter.void)


def create_lookup_table(classes: Classes, segmenter: Segmenter) -> Int[np.ndarray, " values"]:
    """Return the value that `segmenter` has for each value of a model's `classes`.

    Classes match by name. If those that match all keep their ids, the others keep theirs too,
    because copies of a benchmark's list spell some names differently.

    Raises:
        InputError: A class of the model has no counterpart.
    """
    target = get_classes(segmenter)
    mapping = match_classes(classes, target)
    if mapping.keys() - {classes.void} and not describe_renumbering(classes, target):
        mapping = {
            value: value
            for value in classes.indices_by_value.keys() & target.indices_by_value.keys()
        } | mapping
    unmatched = [
        classes.get_name(index)
        for value, index in classes.indices_by_value.items()
        if value not in mapping
    ]
    require(
        not unmatched,
        f"The segmenter has no class for {len(unmatched):,} of the model's, such as "
        f"{', '.join(unmatched[:5])}. Use miou_probe.",
    )
    table = np.zeros(max(mapping) + 1, np.int32)
    table[list(mapping)] = list(mapping.values())
    return table

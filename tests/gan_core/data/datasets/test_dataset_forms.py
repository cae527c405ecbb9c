import itertools
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings

from gan_core.config.schema import SegmentationDataConfig
from gan_core.data.datasets.segmentation_dataset import SegmentationFiles
from tests.support.dataset_writers import (
    BLACK,
    CLASS_LIST_WRITERS,
    LAYOUTS,
    MAP_WRITERS,
    WHITE,
    generate_datasets,
    write_dataset,
)


def list_formats(dataset):
    """Return the combinations of writers that store `dataset` without loss."""
    for map_format, list_format, layout in itertools.product(
        MAP_WRITERS, CLASS_LIST_WRITERS, LAYOUTS
    ):
        writer = MAP_WRITERS[map_format]
        # Without a color list, a palette of grays is a grayscale image, not a display of indices.
        is_gray_palette = map_format == "indexed_class_order" and set(dataset.colors) == {
            BLACK,
            WHITE,
        }
        needs_colors = writer.needs_colors or is_gray_palette
        if writer.supports(dataset) and (
            CLASS_LIST_WRITERS[list_format].has_colors or not needs_colors
        ):
            yield map_format, list_format, layout


@settings(max_examples=12)
@given(generate_datasets())
def test_segmentation_files_reads_same_classes_from_every_format(dataset):
    for formats in list_formats(dataset):
        with tempfile.TemporaryDirectory() as directory:
            options = write_dataset(dataset, Path(directory), *formats)
            files = SegmentationFiles(SegmentationDataConfig(**options))
            pairs = files.pairs.splits["train"]
            reader = files.resolve_reader(pairs)
            actual = [reader(read()) for _, (_, read) in pairs]
        assert files.classes.names == dataset.names, formats
        np.testing.assert_array_equal(actual, dataset.label_maps, err_msg=str(formats))

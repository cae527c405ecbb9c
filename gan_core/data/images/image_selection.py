"""Selection of the training images in a directory or zip, for models that use no label maps."""

from gan_core.config.schema import DataConfig
from gan_core.data.images import benchmark_layouts, file_sources, layouts
from gan_core.data.images.layouts import TEST, VALIDATION
from gan_core.errors import require


def select_images(tree: file_sources.FileTree, data: DataConfig) -> tuple[list[str], list[str]]:
    """Return the names of the images that `data.subset` and `data.split` select in `tree`.

    Returns:
        The names in the order of `tree`, and lines that describe the excluded files.

    Raises:
        InputError: `tree` has a validation and a test split, but no training images.
    """
    files = layouts.parse_names(tree, tree.get_image_names(), tree.directory)
    images = layouts.remove_annotations(benchmark_layouts.select_benchmark_files(files))
    exclusions = layouts.describe_exclusion(files, images, "label maps or auxiliary data")

    subset_directory = f"/{layouts.normalize_name(data.subset)}/"
    subset = [
        image for image in images if subset_directory in f"/{layouts.normalize_name(image.name)}"
    ] or images
    exclusions += layouts.describe_exclusion(images, subset, f"not in data.subset={data.subset}")

    listed_splits = benchmark_layouts.read_voc_splits(subset).splits
    splits = [
        listed_splits.get(image.path) or image.split
        for image in layouts.infer_sibling_splits(subset)
    ]
    # An archive of a single split, such as val.zip, names that split explicitly.
    if data.split == "all" or len(set(splits)) <= 1:
        return [image.name for image in subset], exclusions
    training_images = [
        image
        for image, split in zip(subset, splits, strict=True)
        if split not in (VALIDATION, TEST)
    ]
    require(
        bool(training_images),
        f"{tree.directory} has only validation and test images. Give the directory of one split.",
    )
    reason = "validation or test split, which data.split=all includes"
    exclusions += layouts.describe_exclusion(subset, training_images, reason)
    return [image.name for image in training_images], exclusions

"""Validate a dataset, report its statistics, and preview it as training will load it.

examples:
  python -m launch.data my_photos
  python -m launch.data cats.zip --size=64 --out=cats.png
  python -m launch.data tfds:celeb_a_hq/256
  python -m launch.data my_photos --labels=my_maps --classes=classes.txt --void=255
  python -m launch.data cityscapes --size=512x256

PATH is a directory, a zip, an LMDB, or a prepared TFDS dataset (its directory, or tfds:NAME).
Label maps inside it are detected by their directory name, such as labels or annotations.
"""

from launch.cli import command, model_flags


def _create_parser() -> command.Parser:
    parser = command.Parser("data", __doc__)
    add_flag = parser.add_argument
    add_flag("path", metavar="PATH")
    add_flag(
        "--size", type=command.parse_size, default="256", help="or WIDTHxHEIGHT (default: 256)"
    )
    add_flag("--encoding", choices=("jpeg", "png"), default="jpeg", help="as data.encoding")
    add_flag("--skip_broken", action="store_true", help="skip corrupt files")
    add_flag("--out", default="runs/data_preview.png", help="default: %(default)s")
    command.add_overwrite_flag(parser)
    add_flag = parser.add_argument_group("label maps").add_argument
    add_flag("--labels", help="their directory or zip, if they are not in PATH")
    add_flag("--classes", help="a class list, a count, or ade20k, coco or cityscapes")
    add_flag("--palette", help="the class colors, for color-coded label maps")
    add_flag("--void", type=int, help="the value of unlabeled pixels")
    add_flag(
        "--snap_colours", action="store_true", default=None, help="use the nearest class color"
    )
    model_flags.add_encoding_flag(add_flag)
    return parser


def main(argv: list[str] | None = None) -> None:
    flags = _create_parser().parse_args(argv)

    from gan_core import media
    from gan_core.config.schema import DataConfig, SegmentationDataConfig, override_config
    from gan_core.data.datasets import image_dataset, report, segmentation_dataset
    from gan_core.data.images import image_reader
    from gan_core.data.labels import pairing
    from gan_core.errors import require
    from gan_core.outputs.output_files import check_output_file

    for path in filter(None, (flags.path, flags.labels)):
        image_reader.check_outside_dataset(
            flags.out, image_reader.resolve_dataset_path(path), "--out"
        )
    inputs = command.get_input_files(flags, "classes", "palette")
    output_path = check_output_file(
        flags.out, media.STILL_SUFFIXES, overwrite=flags.overwrite, inputs=inputs
    )
    common_options = command.get_explicit_flags(flags, "path", "skip_broken", "encoding")
    label_flags = ("labels", "classes", "palette", "void", "snap_colours", "label_encoding")
    label_options = command.get_explicit_flags(flags, *label_flags)
    dataset: image_dataset.Dataset
    if label_options or pairing.has_label_maps(flags.path):
        files = segmentation_dataset.SegmentationFiles(
            override_config(SegmentationDataConfig(), common_options | label_options)
        )
        dataset = files.prepare(flags.size, "--skip_broken")
        item_noun = "pairs"
        report_lines, preview = report.create_segmentation_report(dataset)
    else:
        require(
            len(set(flags.size)) == 1,
            "Images without label maps must be square. Pass one number as --size.",
        )
        dataset = image_dataset.prepare_dataset(
            DataConfig(**common_options), flags.size[0], "--skip_broken"
        )
        item_noun = "images"
        report_lines, preview = report.create_image_report(dataset, flags.size[0])
    print(*report_lines, f"Prepared as a TFDS dataset in {dataset.directory}", sep="\n")
    if dataset.corrupt_files:
        print(
            "Left out:",
            image_reader.describe_corrupt_files(
                flags.path, dataset.corrupt_files, item_noun, limit=None
            ),
        )
    media.write_image(output_path, preview)
    print(f"Wrote a preview to {output_path}")


if __name__ == "__main__":
    command.run(main)

"""Compute a model's metrics, or compare two image sets.

examples:
  python -m launch.evaluate --model=runs/demo --metrics=fd_dinov2,mbs_own_mask --out=scores.json
  python -m launch.evaluate --model=ffhq_256.pt --real=ffhq.zip --metrics=fid,kid,mbs
  python -m launch.evaluate --model=runs/oasis_small --metrics=miou_probe,fd_dinov2
  python -m launch.evaluate --real=photos --fake=generated --metrics=fid
  python -m launch.evaluate --fake=generated --labels=maps --metrics=miou --segmenter=upernet

metrics:
  fid, kid, fd_dinov2   of a model or of --fake, against --real
  mbs, mbs_own_mask     of GIRAFFE HD or GIRAFFE
  lpips, ms_ssim        of --real and --fake, paired by name
  miou, miou_probe      of a label-map model, or of --fake against --labels, paired by name
  mcd, mcc, mod, mcd_local, mcc_local   of a model's directions
  mcsd, mocd            of a label-map model, when one class's latent is resampled
"""

import argparse
import dataclasses
import importlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launch.cli import command, model_flags

if TYPE_CHECKING:
    from eval.metrics.report import MetricResults, NetworkLoader

_IMAGE_SET_FLAGS = ("real", "fake")
# The flags that each metric requires when --model is not set.
REQUIRED_FLAGS = {
    **dict.fromkeys(("fid", "kid", "fd_dinov2", "lpips", "ms_ssim"), _IMAGE_SET_FLAGS),
    **dict.fromkeys(("mbs", "mbs_own_mask"), ("model",)),
    **dict.fromkeys(("mcd", "mcc", "mod", "mcd_local", "mcc_local", "mcsd", "mocd"), ("model",)),
    "miou": ("fake", "labels", "segmenter"),
    "miou_probe": (*_IMAGE_SET_FLAGS, "labels", "train_photos", "train_labels", "classes"),
}
_METRICS_WITH_GRID = {"mbs", "mbs_own_mask"}
_DATASET_FLAGS = ("real", "fake", "labels", "train_photos", "train_labels")


def add_scoring_flags(parser: command.Parser) -> None:
    """Add the metric flags that launch.evaluate and launch.tables share."""
    add_flag = parser.add_argument
    positive_int = command.parse_positive_int
    add_flag(
        "--count",
        type=positive_int,
        help="images per set (default: all; at most 10,000 for a model)",
    )
    add_flag("--size", type=positive_int, help="resize and crop both sets to this first")
    add_flag("--seed", type=int, default=0)
    add_flag("--skip_broken", action="store_true", help="skip corrupt images")
    add_flag(
        "--weights",
        action="append",
        default=[],
        metavar="NETWORK=FILE",
        help="a local weights file",
    )
    add_flag("--dinov2", type=command.normalize_name, default="small", help="or base, or large")
    add_flag = parser.add_argument_group("class edits").add_argument
    add_flag(
        "--codes", type=positive_int, default=5, help="latents per label map (default: %(default)s)"
    )
    add_flag(
        "--strength",
        type=command.parse_finite_float,
        default=1.0,
        help="in units of a latent's expected norm",
    )
    add_flag("--maps_per_class", type=positive_int, help="for the local metrics (default: all)")
    add_flag("--global_maps", type=positive_int, help="for mcd and mcc (default: all)")
    add_flag("--stretch", action="store_true", help="rescale each image to the full range first")


def create_request(flags: argparse.Namespace, request_class: Any, metrics: list[str]) -> Any:
    """Create the dataclass `request_class` from `metrics` and the flags named like its fields."""
    field_names = {field.name for field in dataclasses.fields(request_class)} & vars(flags).keys()
    return request_class(
        tuple(metrics), **{name: getattr(flags, name) for name in field_names - {"metrics"}}
    )


def _create_parser() -> command.Parser:
    parser = command.Parser("evaluate", __doc__)
    model_flags.add_flags(parser, required=False)
    add_flag = parser.add_argument
    add_flag(
        "--real", help="real images, or .npz or .pkl statistics (default: the model's dataset)"
    )
    add_flag("--fake", help="generated images, instead of a model")
    add_flag("--metrics", default="fd_dinov2", help="comma-separated (default: %(default)s)")
    add_flag("--out", help="a .json for the scores and their protocol. Image grids go beside it")
    command.add_overwrite_flag(parser)
    add_scoring_flags(parser)

    add_flag = parser.add_argument_group("models").add_argument
    add_flag(
        "--pairs", type=command.parse_positive_int, help="image pairs for MBS (default: 1,000)"
    )
    add_flag("--object_class", help="for mbs: car, cat, person or another Pascal VOC class")
    add_flag("--truncation", type=command.parse_finite_float, default=1.0)
    add_flag("--training_noise", action="store_true", help="as in GIRAFFE's published FID")

    add_flag = parser.add_argument_group("label maps").add_argument
    add_flag("--labels", help="the label maps of --fake, or with --model, of --real")
    add_flag(
        "--segmenter",
        choices=("upernet", "deeplabv2", "drn", "deeplabv3"),
        help="ADE20K, COCO-Stuff, Cityscapes, VOC",
    )
    add_flag("--one_size", action="store_true", help="run upernet at one scale instead of five")
    add_flag("--void", type=int, help="the value of unlabeled pixels (default: the segmenter's)")
    add_flag("--palette", help="the class colors, for color-coded label maps")
    add_flag(
        "--snap_colours", action="store_true", default=None, help="use the nearest class color"
    )
    model_flags.add_encoding_flag(add_flag)
    add_flag(
        "--distance", type=command.normalize_name, choices=("lpips", "ms_ssim"), default="lpips"
    )
    add_flag(
        "--edits",
        choices=("local", "global"),
        help="apply one edit to each image, for metrics such as FID and mIoU",
    )
    add_flag("--train_photos", help="real images to train the probe on")
    add_flag("--train_labels", help="their label maps")
    command.add_host_flags(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _create_parser()
    flags = parser.parse_args(argv)
    if bool(flags.model) == bool(flags.fake):
        parser.error("give either --model or --fake")

    from importlib import metadata

    import jax

    from eval.metrics.report import NetworkLoader, parse_metric_names
    from eval.metrics.summary import format_summary
    from gan_core.config.schema import check_seed
    from gan_core.runtime import distributed

    metrics = parse_metric_names(flags.metrics, tuple(REQUIRED_FLAGS))
    check_seed(flags.seed)
    command.start_runtime(parser, flags)
    # Only the primary process writes, so only it gets a path.
    report_path = (
        distributed.run_on_primary(lambda: _check_outputs(flags, metrics)) if flags.out else None
    )
    networks = NetworkLoader.from_flags(flags.weights, flags.dinov2, five_sizes=not flags.one_size)
    score_fn = _score_model if flags.model else _score_image_sets
    scores, protocol = score_fn(flags, metrics, networks)
    print(format_summary(scores))
    if report_path:
        protocol |= {
            "seed": flags.seed,
            "jax": metadata.version("jax"),
            "device": jax.devices()[0].device_kind,
        }
        document = {
            "scores": {name: score.value for name, score in scores.items()},
            "protocol": protocol | {name: score.protocol for name, score in scores.items()},
        }
        _write_outputs(report_path, document, scores, overwrite=flags.overwrite)


def _get_grid_path(report_path: Path, metric: str) -> Path:
    return report_path.with_name(f"{report_path.stem}_{metric}.png")


def _check_outputs(flags: argparse.Namespace, metrics: list[str]) -> Path:
    """Check the report of --out and the image grids beside it, and return the report's path."""
    from gan_core.outputs.output_files import check_output_file

    inputs = command.get_input_files(flags, "classes", "palette")
    inputs += filter(None, command.get_explicit_flags(flags, *_DATASET_FLAGS).values())
    report_path = check_output_file(flags.out, (".json",), overwrite=flags.overwrite, inputs=inputs)
    for metric in _METRICS_WITH_GRID.intersection(metrics):
        grid_path = _get_grid_path(report_path, metric)
        check_output_file(grid_path, (".png",), overwrite=flags.overwrite, inputs=inputs)
    return report_path


def _write_outputs(
    report_path: Path, document: Mapping[str, object], scores: "MetricResults", *, overwrite: bool
) -> None:
    from gan_core import media
    from gan_core.outputs import output_files

    grids = {
        _get_grid_path(report_path, metric): score.image_grid
        for metric, score in scores.items()
        if score.image_grid is not None
    }
    with output_files.stage_files(report_path.parent, overwrite=overwrite) as staging:
        output_files.write_report(staging / report_path.name, document)
        for path, grid in grids.items():
            media.write_image(staging / path.name, grid)
    for path in (report_path, *grids):
        print(f"Wrote {path}")


def _score_model(
    flags: argparse.Namespace, metrics: list[str], networks: "NetworkLoader"
) -> tuple["MetricResults", dict[str, Any]]:
    """Return the metrics of --model, and the protocol entries that all of them share."""
    from gan_core.errors import require

    package = model_flags.detect_package(flags.model)
    metric_module = importlib.import_module(model_flags.METRIC_MODULES[package])
    supported = metric_module.METRICS
    for name in metrics:
        message = f"{name} is not a metric of this model, which supports {', '.join(supported)}."
        if "model" not in REQUIRED_FLAGS[name]:
            message += f" To score files, pass {_format_flags(REQUIRED_FLAGS[name])}."
        require(name in supported, message)
    model = model_flags.load(flags)
    request = create_request(flags, metric_module.Request, metrics)
    results = metric_module.Evaluation(model.settings, request, networks)(model)
    config = model.settings
    protocol = {"model": flags.model, "kind": config.model, "step": model.step}
    return results, protocol | {"size": config.image_size, "precision": config.precision}


def _score_image_sets(
    flags: argparse.Namespace, metrics: list[str], networks: "NetworkLoader"
) -> tuple["MetricResults", dict[str, Any]]:
    """Return the metrics of --fake, and the protocol entries that all of them share."""
    from eval.features.image_sets import FileImageSet
    from eval.metrics import distribution, miou, paired, reference_statistics
    from gan_core.data.labels.class_list import read_classes
    from gan_core.data.labels.label_sources import LabelOptions
    from gan_core.errors import require
    from gan_core.storage.paths import fetch_to_local

    for name in metrics:
        missing = [key for key in REQUIRED_FLAGS[name] if not getattr(flags, key)]
        require(not missing, f"{name} needs {_format_flags(missing)}.")
        accepts_flags = name in distribution.NETWORK_BY_METRIC or not (
            flags.count or flags.skip_broken
        )
        require(
            accepts_flags, f"{name} scores every pair, so it takes no --count or --skip_broken."
        )
        require(not (flags.size and name.startswith("miou")), f"{name} takes no --size.")

    def open_image_set(path: str) -> FileImageSet:
        return FileImageSet(path, limit=flags.count, size=flags.size, skip_broken=flags.skip_broken)

    # Every job loads its weights and validates its files before the first job runs.
    jobs: dict[str, Callable[[], Any]] = {}
    options = LabelOptions.from_attributes(flags)
    for name in metrics:
        if name in ("lpips", "ms_ssim"):
            jobs[name] = paired.create_similarity_job(
                name, networks, (flags.real, flags.fake), flags.size
            )
        elif name == "miou":
            jobs[name] = paired.create_miou_job(
                networks.load(flags.segmenter), flags.fake, flags.labels, flags.void, options
            )
        elif name == "miou_probe":
            class_list = read_classes(flags.classes, void=flags.void)
            classes = miou.ClassMapping(len(class_list.names), class_list.void)
            training_paths = (flags.train_photos, flags.train_labels)
            jobs[name] = paired.create_probe_job(
                networks.load("dinov2"),
                classes,
                training_paths,
                flags.fake,
                flags.real,
                flags.labels,
                options,
            )
    results = {}
    if distribution_names := [name for name in metrics if name in distribution.NETWORK_BY_METRIC]:
        is_statistics_file = Path(flags.real).suffix.lower() in reference_statistics.SUFFIXES
        evaluator = distribution.DistributionMetrics(
            distribution_names,
            networks,
            fetch_to_local(flags.real)
            if is_statistics_file
            else lambda: open_image_set(flags.real),
        )
        results = evaluator(open_image_set(flags.fake), flags.seed)
    results |= {name: job() for name, job in jobs.items()}
    return {name: results[name] for name in metrics}, {"size": flags.size, "precision": "float32"}


def _format_flags(names: Iterable[str]) -> str:
    return " and ".join(f"--{name}" for name in names)


if __name__ == "__main__":
    command.run(main)

"""The training job of OASIS, SPADE or SC-GAN: its config, dataset, warm start and evaluator."""

import dataclasses
import functools

from ctrl_sis_jax.config.gan import GanConfig, parse_gan_config
from ctrl_sis_jax.data import synthetic
from ctrl_sis_jax.evaluation.image_metrics import create_training_evaluator
from ctrl_sis_jax.training import warm_start
from ctrl_sis_jax.training.trainer import Trainer
from eval.networks.download import WeightsUnavailableError
from eval.networks.vgg_loss import PerceptualNetwork, load_perceptual_network
from gan_core.config.classes import Classes
from gan_core.config.schema import SegmentationDataConfig
from gan_core.data.datasets import segmentation_dataset
from gan_core.data.labels.label_sources import with_absolute_lists
from gan_core.errors import require
from gan_core.runtime import distributed, sharding
from gan_core.training.job import TrainingJob, TrainingRequest

PREVIEW_MAP_COUNT = 6


def create_training_job(request: TrainingRequest) -> TrainingJob:
    """Validate `request`, prepare the dataset, and return the training job.

    Raises:
        InputError: The config is invalid, or does not match the data, `start_from` or the run.
    """
    config = parse_gan_config(request.values({}))
    run = request.run
    sharding.create_training_mesh(config)
    get_synthetic_dataset = None
    if config.drawn_photos:
        get_synthetic_dataset = functools.partial(
            synthetic.get_synthetic_dataset, config.drawn_photos, config.size
        )
    config = request.resolve_data_paths(config, get_synthetic_dataset)
    config = dataclasses.replace(config, data=with_absolute_lists(config.data))
    files = open_training_files(config.data, config.classes)
    assert files.classes
    config = dataclasses.replace(config, classes=files.classes)
    source = None
    if config.start_from:
        # A resumed run reads the network configs from its own checkpoint.
        path = str(run.path) if run.has_checkpoint else config.start_from
        source = warm_start.open_pretrained(config, path)
        classes = warm_start.select_classes(files.classes, source.settings.classes, path)
        if classes != files.classes:
            files = open_training_files(dataclasses.replace(config.data, renumber=True), classes)
        inherited = parse_gan_config(request.values(warm_start.get_network_configs(source)))
        config = dataclasses.replace(inherited, data=files.data, classes=classes)
    run.check_config(config)
    warm_start_fn = None
    if source and not run.has_checkpoint:
        warm_start_fn = warm_start.create_warm_start(config, source)
    vgg = _load_vgg(config) if config.needs_vgg else None
    evaluator = None
    if config.scores.metrics:
        evaluator = distributed.run_on_primary(lambda: create_training_evaluator(config))
    dataset = files.prepare(config.size)
    print("\n".join(segmentation_dataset.describe_dataset(dataset)))
    records = segmentation_dataset.select_preview_records(dataset, PREVIEW_MAP_COUNT, config.size)
    trainer = Trainer(config, records, vgg)
    report = (
        f"Its images are in {run.path / 'samples'}. Generate your own with python -m launch.edit."
    )
    return TrainingJob(trainer, dataset, warm_start_fn, evaluator, lambda: report)


def open_training_files(
    data: SegmentationDataConfig, classes: Classes
) -> segmentation_dataset.SegmentationFiles:
    """Return the dataset, matched by name to `classes` unless those are empty.

    Raises:
        InputError: The dataset has no class list, or no training pairs.
    """
    files = segmentation_dataset.SegmentationFiles(data, classes if classes.names else None)
    require(
        files.classes is not None,
        f"{data.path} has no classes.txt. Pass a file with one name per line, from id 0, with "
        "--config.data.classes=FILE. `python -m launch.data` lists the ids in use.",
    )
    require(bool(files.pairs.splits["train"]), f"{data.path} has no training pairs.")
    return files


def _load_vgg(config: GanConfig) -> PerceptualNetwork:
    loss = config.loss
    try:
        return load_perceptual_network(loss.vgg_network, loss.vgg_weights or None, loss.vgg_layers)
    except WeightsUnavailableError as error:
        message = str(error)
        if loss.vgg_network == "vgg19":
            message += "\nOr train with VGG16, unlike the papers: --config.loss.vgg_network=vgg16"
        raise WeightsUnavailableError(message) from None

"""Creation of the training job for GIRAFFE HD or GIRAFFE."""

import functools

import jax

from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.data.datasets.image_dataset import prepare_dataset
from gan_core.runtime import distributed, sharding
from gan_core.training import memory
from gan_core.training.job import TrainingJob, TrainingRequest
from giraffe_hd_jax import synthetic_data
from giraffe_hd_jax.evaluation import create_training_evaluator
from giraffe_hd_jax.loading.loader import load, parse_config
from giraffe_hd_jax.training import warm_start
from giraffe_hd_jax.training.trainers import create_trainer
from giraffe_hd_jax.visualization.grids import write_control

TURNTABLE_FRAMES = 48


def create_training_job(request: TrainingRequest) -> TrainingJob:
    """Validate the config, and create the trainer, dataset, warm start and evaluator.

    Raises:
        InputError: The config is invalid or differs from that of the run to resume, or the
            dataset or the `start_from` model cannot be used.
    """
    config = parse_config(request.values({}))
    run = request.run
    source = None
    if config.start_from:
        source = warm_start.open_warm_start_source(config, run)
        config = parse_config(request.values(warm_start.get_inherited_config(config, source)))
    mesh = sharding.create_training_mesh(config)
    write_dataset = None
    if config.drawn_photos:
        write_dataset = functools.partial(synthetic_data.write_synthetic_dataset, config)
    trainer = create_trainer(request.resolve_data_paths(config, write_dataset))
    config = trainer.settings
    run.check_config(config)
    if not request.dry_run:
        memory.check_fits(trainer.estimate_minimum_bytes() / jax.device_count(), mesh)
    warm_start_fn = None
    if source and not run.has_checkpoint:
        warm_start_fn = warm_start.create_warm_start_fn(trainer, source)
    evaluator = None
    if config.scores.metrics:
        evaluator = distributed.run_on_primary(lambda: create_training_evaluator(config))
    dataset = prepare_dataset(config.data, config.image_size)
    print(f"{len(dataset):,} images from {dataset.origin}")
    finalize = functools.partial(_write_turntable, run)
    return TrainingJob(trainer, dataset, warm_start_fn, evaluator, finalize)


def _write_turntable(run: RunDirectory) -> str:
    """Write a rotation sweep of the trained model, and return a message with its path."""
    model = load(run.path)
    output_path = run.path / "turntable.gif"
    scenes = model.sample(count=8 if model.settings.image_size <= 64 else 2)
    write_control(model, "rotation", output_path, scenes, steps=TURNTABLE_FRAMES)
    return f"The turntable is in {output_path}"

"""The training job of a direction search: its config, generator, dataset and final report."""

import contextlib
import dataclasses
import functools
from pathlib import Path

import numpy as np

from ctrl_sis_jax.config.directions import MODEL_NAME, DirectionConfig, get_inherited_values
from ctrl_sis_jax.data.label_map_inputs import resolve_data_config
from ctrl_sis_jax.directions import baselines
from ctrl_sis_jax.directions.trainer import SearchState, Trainer
from ctrl_sis_jax.loading import load
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.training import job
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.checkpoint.run_inputs import ChangedInputError
from gan_core.config.schema import override_config
from gan_core.data.datasets import input_pipeline, segmentation_dataset
from gan_core.data.labels.label_sources import with_absolute_lists, with_other_files
from gan_core.errors import require
from gan_core.runtime import sharding
from gan_core.runtime.fingerprints import compute_tree_digest
from gan_core.storage.paths import as_path, to_absolute_path
from gan_core.training.job import TrainingJob, TrainingRequest

PREVIEW_MAP_COUNT = 32


def create_training_job(request: TrainingRequest) -> TrainingJob:
    """Validate `request`, load the generator and the dataset, and return the search's job.

    Raises:
        InputError: The config is invalid, or does not match the generator, the data or the run.
    """
    requested = override_config(DirectionConfig(), request.values({}))
    run = request.run
    require(bool(requested.generator), "Name the generator with --config.generator=MODEL.")
    require(not requested.scores.metrics, "Directions are scored afterwards, by launch.evaluate.")
    sharding.create_training_mesh(requested)
    path = str(to_absolute_path(as_path(requested.generator)))
    generator = _load_generator(run, path)
    config = dataclasses.replace(_resolve_config(request, requested, generator), generator=path)
    # The run may override the generator's image size and precision.
    generator = Model(config.gan_config, generator.variables, generator.step)
    files = job.open_training_files(config.data, config.classes)
    run.check_config(config)
    dataset = files.prepare(config.size)
    print("\n".join(segmentation_dataset.describe_dataset(dataset)))
    classes = config.classes
    absent_names = [
        classes.get_name(index)
        for index in config.target_classes
        if classes.values[index] not in dataset.pixels
    ]
    require(
        not (absent_names and config.directions.classes),
        f"No label map contains {', '.join(absent_names)}.",
    )

    def set_baseline_directions(state: SearchState) -> SearchState:
        batches = input_pipeline.iterate_batches(dataset.records, config)
        with contextlib.closing(batches):
            shared_directions = baselines.compute_baseline_directions(config, generator, batches)
        vectors = np.tile(shared_directions, (classes.channels, 1, 1))
        return state._replace(model=state.model | {"params": {"directions": vectors}})

    records = segmentation_dataset.select_preview_records(dataset, PREVIEW_MAP_COUNT, config.size)
    trainer = Trainer(config, generator, records)
    warm_start = set_baseline_directions if config.method in ("ganspace", "sefa") else None
    format_report = functools.partial(_format_report, run.path)
    return TrainingJob(trainer, dataset, warm_start, None, format_report)


def _load_generator(run: RunDirectory, path: str) -> Model:
    """Return the generator at `path` for a new run, and the run's copy for a resumed one.

    Raises:
        ChangedInputError: `path` exists, and its generator differs from the run's copy.
    """
    if not run.has_checkpoint:
        return load(path)
    stored = load(run.path)
    if not as_path(path).exists():
        print(f"{path} does not exist. The run continues with its own copy of the generator.")
    elif _get_fingerprint(load(path)) != _get_fingerprint(stored):
        raise ChangedInputError(
            f"The generator in {path} differs from the one that {run.path} has directions for. "
            "Choose another --workdir to find directions for it, or continue the run with its own "
            f"copy: --config.generator={run.path}"
        )
    return stored


def _get_fingerprint(generator: Model) -> object:
    config = generator.settings
    return config.model, config.generator, compute_tree_digest(generator.variables)


def _resolve_config(
    request: TrainingRequest, requested: DirectionConfig, generator: Model
) -> DirectionConfig:
    """Return the validated config of the search, with the fields inherited from `generator`."""
    gan_config = generator.settings
    require(
        generator.z_dim > 0,
        f"{requested.generator} is a stock {generator.title}, which takes no noise, so it has no "
        "directions. Fine-tune it with noise first: see start_from.",
    )
    inherited = get_inherited_values(gan_config)
    if requested.data.path:
        data = with_other_files(gan_config.data, requested.data.path, requested.data.labels)
    else:
        data = resolve_data_config(gan_config, "--config.data.path=PATH")
    values = request.values(inherited | {"data": dataclasses.asdict(data)})
    config = request.resolve_data_paths(override_config(DirectionConfig(), values), None)
    config = dataclasses.replace(config, data=with_absolute_lists(config.data))
    require(
        config.network_model == gan_config.model
        and config.network == gan_config.generator
        and config.classes == gan_config.classes
        and config.data.instance_edges == gan_config.data.instance_edges,
        "network, classes and data.instance_edges come from the generator. To choose the classes "
        "that get directions, set directions.classes.",
    )
    count = config.directions.count
    require(
        count <= generator.z_dim or config.method in (MODEL_NAME, "random"),
        f"{config.method} finds at most z_dim={generator.z_dim} directions, not {count}.",
    )
    require(bool(config.target_classes), "There is no class to edit.")
    is_learned = config.method == MODEL_NAME
    return config if is_learned else dataclasses.replace(config, total_images=1)


def _format_report(run_path: Path) -> str:
    model = load(run_path)
    directions = model.require_directions()
    lines = [f"Its edits are in {run_path / 'samples'}. Make your own with python -m launch.edit."]
    if directions.draws.any():
        sample_counts = ", ".join(
            f"{model.classes.get_name(index)} {directions.draws[index]:,.0f}"
            for index in directions.settings.target_classes
        )
        lines.append(f"Samples of each class: {sample_counts}")
    return "\n".join(lines)

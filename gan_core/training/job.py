"""The interface between `launch.main` and a model family: a request in, and a job out."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxtyping import PyTree

from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.config.schema import RunConfig
from gan_core.data.datasets.image_dataset import Dataset
from gan_core.data.images.image_reader import check_outside_dataset, resolve_dataset_path
from gan_core.errors import require
from gan_core.storage.paths import as_path
from gan_core.training.evaluation import CheckpointEvaluator
from gan_core.training.trainer import Trainable


class TrainingRequest(NamedTuple):
    """The user's arguments to the training command.

    Attributes:
        preset: The name of the preset, for error messages.
        values: Maps inherited config values to all of the config's values. The user's flags
            override the inherited values.
        run: The output directory.
        dry_run: Whether to validate and report without training.
    """

    preset: str
    values: Callable[[dict[str, Any]], dict[str, Any]]
    run: RunDirectory
    dry_run: bool

    def resolve_data_paths[S: RunConfig](
        self, config: S, get_synthetic_path: Callable[[], Path] | None
    ) -> S:
        """Return `config` with absolute data paths, which work from any working directory.

        Args:
            config: The run's config.
            get_synthetic_path: Returns the synthetic dataset to use if `data.path` is empty, or
                None if the preset has no synthetic data.

        Raises:
            InputError: If there is no data, or the run directory is inside the dataset.
        """
        data = config.data
        require(
            bool(data.path or get_synthetic_path),
            f"{self.preset} needs {data.download or 'photos'}\n"
            "Point to the data with --config.data.path=PATH",
        )
        data_paths = {
            "path": data.path or (get_synthetic_path and get_synthetic_path()),
            "labels": getattr(data, "labels", ""),
        }
        absolute_paths = {
            name: str(resolve_dataset_path(path)) for name, path in data_paths.items() if path
        }
        for absolute_path in absolute_paths.values():
            check_outside_dataset(self.run.path, as_path(absolute_path), "--workdir")
        return dataclasses.replace(config, data=dataclasses.replace(data, **absolute_paths))


class TrainingJob(NamedTuple):
    """The arguments of `loop.train`, and the function to call after it.

    Attributes:
        trainer: The model's initialization, train step and preview.
        dataset: The training data.
        warm_start: Loads pretrained weights into a new run's state, for fine-tuning.
        evaluator: The metrics to compute during training.
        finalize: Renders the trained model, and returns a message that names the output.
    """

    trainer: Trainable
    dataset: Dataset
    warm_start: Callable[[PyTree], PyTree] | None
    evaluator: CheckpointEvaluator | None
    finalize: Callable[[], str]

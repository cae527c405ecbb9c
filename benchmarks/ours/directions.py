"""Times Ctrl-SIS's training step and one grid of local metrics, from the peer's checkpoint."""

import dataclasses

import numpy as np

from benchmarks.job import MAX_CALLS, Job, Result, measure
from benchmarks.ours.training import time_training
from ctrl_sis_jax import Model, load
from ctrl_sis_jax.directions.trainer import Trainer
from ctrl_sis_jax.evaluation.edit_metrics import LOCAL, EditEvaluator, Protocol, WorkItem
from eval.metrics.report import NetworkLoader


def _time_training_step(job: Job, model: Model) -> Result:
    base_config = model.require_directions().settings
    config = dataclasses.replace(base_config, **job.config_overrides)
    return time_training(job, Trainer(config, model), job.sample_segmentation_batch)[0]


def _time_local_metrics(job: Job, model: Model) -> Result:
    records = [{"labels": job.sample_label_maps(seed)[0]} for seed in range(MAX_CALLS)]
    outputs: list[np.ndarray] = []
    evaluator = EditEvaluator(
        records, None, Protocol(), ["lpips"], NetworkLoader({"lpips": [job.weights_file]})
    )

    def measure_grid(seed: int) -> None:
        work_item = WorkItem(LOCAL, seed, int(records[seed]["labels"][0, 0]))
        outputs.append(np.concatenate(evaluator.measure_grid(model, work_item, ["lpips"])["lpips"]))

    result, expected = measure(job, measure_grid), np.load(job.peer_output_file)["scores"]
    return result | {"difference": float(np.abs(outputs[0] / expected - 1).max())}


def run(job: Job) -> Result:
    model = load(job.checkpoint_file, precision=job.precision)
    return (_time_training_step if job.kind == "train" else _time_local_metrics)(job, model)

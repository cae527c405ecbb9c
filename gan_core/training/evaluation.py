"""Periodic evaluation during training, which keeps a copy of the best checkpoint."""

import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.errors import OutOfMemoryError, translate_out_of_memory
from gan_core.storage import gcs, paths
from gan_core.types import Variables

if TYPE_CHECKING:
    from gan_core.training.metric_writer import MetricWriter

_RECORD_FILE_NAME = "score.json"
_OUT_OF_MEMORY_HINT = (
    "Lower scores.count or batch_size, or evaluate the run afterwards with launch.evaluate."
)


class CheckpointEvaluator(NamedTuple):
    """The metrics to compute during training, and how to rank checkpoints by them.

    Attributes:
        score: Maps the state's `model` field to metric values by name. The first metric selects
            the best checkpoint.
        protocol: A JSON-serializable description of the evaluation. Values are comparable only
            while it is unchanged.
        higher_is_better: Whether the best checkpoint maximizes the first metric.
    """

    score: Callable[[Variables], dict[str, float | None]]
    protocol: dict[str, Any]
    higher_is_better: bool = False


def evaluate_and_keep_best(
    evaluator: CheckpointEvaluator,
    run: RunDirectory,
    writer: "MetricWriter",
    step: int,
    model: Variables,
) -> None:
    """Evaluate `model`, log the finite results, and copy the best checkpoint to best/.

    The checkpoint of `step` must be committed. An error is printed instead of raised, so that
    training continues.
    """
    try:
        with translate_out_of_memory(_OUT_OF_MEMORY_HINT):
            results = evaluator.score(model)
        scores = {
            name: value
            for name, value in results.items()
            if value is not None and math.isfinite(value)
        }
        writer.write_scores(step, scores)
        metric = next(iter(results))
        if metric in scores:
            record = {"step": step, "metric": metric, "score": scores[metric]}
            record["protocol"] = json.loads(json.dumps(evaluator.protocol))
            _keep_if_best(run, record, -1 if evaluator.higher_is_better else 1)
    except OutOfMemoryError as error:
        writer.print_message(f"Step {step} was not evaluated, and training continues. {error}")
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        writer.print_message(f"Step {step} was not evaluated, and training continues. {cause}")


def _keep_if_best(run: RunDirectory, record: dict[str, Any], sign: int) -> None:
    """Replace best/ with the checkpoint of `record` if that has a lower `sign * score`.

    best/ is a separate run directory, which is complete once it contains score.json.
    """
    best, staged = (RunDirectory(run.path / name) for name in ("best", ".best_new"))

    def replace_best() -> None:
        old_directory = run.path / ".best_old"
        paths.remove_directory(old_directory)
        if not gcs.is_gcs_path(run.path) and best.path.exists():
            best.path.rename(old_directory)  # No reader may see it partly deleted.
        paths.remove_directory(best.path)
        paths.move_directory(staged.path, best.path)
        paths.remove_directory(old_directory)

    if (
        (staged.path / _RECORD_FILE_NAME).exists()
        and staged.config_path.exists()
        and staged.has_checkpoint
    ):
        replace_best()  # An earlier process was killed before this call.
    if (best.path / _RECORD_FILE_NAME).exists():
        best_record = json.loads((best.path / _RECORD_FILE_NAME).read_text())
        if best_record["protocol"] != record["protocol"]:
            paths.move_directory(
                best.path, run.path / f"best_{best_record['metric']}_{best_record['step']}"
            )
        elif sign * best_record["score"] <= sign * record["score"]:
            return
    paths.remove_directory(staged.path)
    try:
        step = str(record["step"])
        paths.copy_directory(run.checkpoints / step, staged.checkpoints / step)
        staged.write_header(run.read_header())
        paths.write_text(staged.path / _RECORD_FILE_NAME, json.dumps(record, indent=2) + "\n")
    except OSError:
        paths.remove_directory(staged.path)  # If the disk is full, the run needs the space.
        raise
    replace_best()

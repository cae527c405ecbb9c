"""Tables A, B and C of the Ctrl-SIS paper, with tables per generator and per class."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ctrl_sis_jax.config.directions import METHODS
from ctrl_sis_jax.evaluation import image_metrics
from ctrl_sis_jax.evaluation.edit_metrics import DISTANCES, GLOBAL, LOCAL
from ctrl_sis_jax.model import Model
from eval.metrics.report import MetricResult, MetricResults
from gan_core.checkpoint.run_inputs import ChangedInputError
from gan_core.reporting.tables import Table

LOCAL_METRICS = ("mcd_local", "mcc_local", "mod")
GLOBAL_METRICS = ("mcd", "mcc")
RESAMPLING_METRICS = ("mcsd", "mocd")

# Runs a direction search. The arguments are the run directory, the generator and the method.
Search = Callable[[Path, str, str], None]


class MethodResults(NamedTuple):
    """The metrics of one method's directions."""

    title: str
    edit_results: dict[str, MetricResults]  # Keyed by distance.
    image_results: dict[str, MetricResults]  # Keyed by LOCAL and GLOBAL.


class GeneratorResults(NamedTuple):
    """The metrics of one generator and of each method on it."""

    title: str
    unedited: MetricResults  # The image metrics without edits, and `RESAMPLING_METRICS`.
    methods: list[MethodResults]


def run_first_search(directory: Path, generator: str, search: Search) -> Path:
    """Start or resume the first method's search, and return its run directory.

    The run is in the first of `directory`, `directory`_v2, … that has no run for another version
    of the generator or of the data, so earlier runs are preserved.
    """
    method = next(iter(METHODS))
    candidate = directory
    versions = itertools.count(2)
    while True:
        try:
            search(candidate / method, generator, method)
        except ChangedInputError:
            print(f"{candidate} belongs to another version of the generator or data, and is kept.")
            candidate = directory.with_name(f"{directory.name}_v{next(versions)}")
        else:
            return candidate / method


def run_remaining_searches(first_run: Path, search: Search) -> list[Path]:
    """Run the other methods beside `first_run`, and return every method's run directory.

    They use its copy of the generator, because the original may still be training.
    """
    runs = [first_run.with_name(method) for method in METHODS]
    for run in runs[1:]:
        search(run, str(first_run), run.name)
    return runs


def evaluate_generator(
    title: str, models: Iterable[Model], evaluation: image_metrics.Evaluation
) -> GeneratorResults:
    """Compute all metrics of `models`, which share a generator and differ in their directions."""
    edit_evaluator = evaluation.create_edit_evaluator(DISTANCES)
    methods = []
    for model in models:
        method = model.require_directions().title
        print(f"Scoring {method} on {title}", flush=True)
        image_results = {
            kind: evaluation.compute_image_metrics(model, kind) for kind in (LOCAL, GLOBAL)
        }
        edit_results = edit_evaluator(model, LOCAL_METRICS + GLOBAL_METRICS)
        methods.append(MethodResults(method, edit_results, image_results))
    generator = model.with_directions(None)
    lpips_evaluator = evaluation.create_edit_evaluator(["lpips"])
    resampling_results = lpips_evaluator(generator, RESAMPLING_METRICS)["lpips"]
    unedited = evaluation.compute_image_metrics(generator, None) | resampling_results
    return GeneratorResults(title, unedited, methods)


def _get_metric_values(
    results: Mapping[str, MetricResult], names: Sequence[str]
) -> list[float | None]:
    return [results[name].value for name in names]


def build_tables(
    generators: Sequence[GeneratorResults], image_metric_names: Sequence[str]
) -> list[Table]:
    """Return Tables A, B and C, the table of generators and the table of classes."""
    key_columns = ["Generator", "Method"]
    b_metrics = (*GLOBAL_METRICS, "mod")
    a_columns = [*LOCAL_METRICS, *image_metric_names]
    b_columns = [f"{distance} {metric}" for distance in DISTANCES for metric in b_metrics]
    c_columns = [
        "mcd",
        *(f"global {name}" for name in image_metric_names),
        "mcd_local",
        *(f"local {name}" for name in image_metric_names),
    ]
    table_a = Table("a", "Table A: local edits, by LPIPS", key_columns + a_columns, [])
    table_b = Table("b", "Table B: both distances", key_columns + b_columns, [])
    table_c = Table("c", "Table C: global and local edits", key_columns + c_columns, [])
    generator_table = Table(
        "generators", "Redrawing one class's code, by LPIPS", ["Generator", *RESAMPLING_METRICS], []
    )
    class_table = Table(
        "classes", "Local edits by class, by LPIPS", [*key_columns, "Class", *LOCAL_METRICS], []
    )
    for title, unedited, methods in generators:
        unedited_values = _get_metric_values(unedited, image_metric_names)
        table_a.rows.append([title, "Unedited", *[None] * len(LOCAL_METRICS), *unedited_values])
        generator_table.rows.append([title, *_get_metric_values(unedited, RESAMPLING_METRICS)])
        for method, edit_results, image_results in methods:
            lpips = edit_results["lpips"]
            local_values = _get_metric_values(image_results[LOCAL], image_metric_names)
            global_values = _get_metric_values(image_results[GLOBAL], image_metric_names)
            a_values = [*_get_metric_values(lpips, LOCAL_METRICS), *local_values]
            b_values = [
                value
                for distance in DISTANCES
                for value in _get_metric_values(edit_results[distance], b_metrics)
            ]
            c_values = [lpips["mcd"].value, *global_values, lpips["mcd_local"].value, *local_values]
            table_a.rows.append([title, method, *a_values])
            table_b.rows.append([title, method, *b_values])
            table_c.rows.append([title, method, *c_values])
            class_columns = [
                {entry["value"]: entry for entry in lpips[name].protocol["classes"]}
                for name in LOCAL_METRICS
            ]
            for class_value, entry in class_columns[0].items():
                scores = [column.get(class_value, {}).get("score") for column in class_columns]
                class_table.rows.append([title, method, entry["name"], *scores])
    return [table_a, table_b, table_c, generator_table, class_table]


def collect_protocols(generators: Sequence[GeneratorResults]) -> dict[str, Any]:
    """Return the protocol of each metric of each generator, without the per-class entries."""

    def summarize_protocols(results: MetricResults) -> dict[str, Any]:
        per_class_keys = ("classes", "iou")
        return {
            name: {
                key: value for key, value in result.protocol.items() if key not in per_class_keys
            }
            for name, result in results.items()
        }

    return {
        title: summarize_protocols(unedited | methods[0].edit_results["lpips"])
        for title, unedited, methods in generators
    }

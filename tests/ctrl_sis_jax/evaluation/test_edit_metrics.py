import copy
import dataclasses
import itertools

import jax
import numpy as np
import pytest

from ctrl_sis_jax.evaluation import edit_metrics
from ctrl_sis_jax.evaluation.edit_metrics import EditEvaluator, Protocol, WorkItem
from eval import load_lpips, ms_ssim
from eval.metrics.report import NetworkLoader
from tests.ctrl_sis_jax.tiny import get_tiny_model, sample_label_maps, with_random_directions
from tests.support.pretrained import load_pretrained_or_skip
from tests.support.transfers import measure_transfers

# Sky occurs in all three label maps, and fills the last. Car occurs in none.
RECORDS = [{"labels": sample_label_maps(1, values=x)[0]} for x in ((0, 1, 255), (1, 0), (0,))]
PROTOCOL = Protocol(seed=3, codes=2, strength=0.7)


@pytest.fixture(scope="module")
def model():
    return with_random_directions(get_tiny_model("oasis"))


def average_row_pairs(distance, grid, mask):
    """Return the mean distance over the image pairs within each row."""
    pairs = [pair for row in grid for pair in itertools.combinations(row, 2)]
    return distance(*zip(*pairs, strict=True), mask).mean()


def compute_expected_metrics(model, distance, records):
    results = {name: {} for name in edit_metrics.METRICS}
    for map_index, record in enumerate(records):
        labels, grids = record["labels"], {}
        z = PROTOCOL.create_rng(map_index, 0).standard_normal((2, 3), np.float32)
        direction_indices = PROTOCOL.create_rng(map_index, 1).integers(3, size=(3, 4))
        resampled_latents = PROTOCOL.create_rng(map_index, 2).standard_normal((2, 2, 3), np.float32)
        shifts = [0.7 * compute_global_shift(model, indices) for indices in direction_indices]
        global_grid = np.array(
            [[model.generate(labels, (x + y)[None])[0] for y in shifts] for x in z]
        )
        grids["mcd", None] = global_grid, None
        grids["mcc", None] = global_grid.swapaxes(0, 1), None
        for value in {0, 1} & set(labels.flat):
            inside = labels == value
            local_grid = np.array(
                [[model.generate(labels, x, {value: (k, 0.7)})[0] for k in range(3)] for x in z]
            )
            resampled_grid = [
                model.generate(labels, model.with_class_codes(x, value, y))
                for x, y in zip(z, resampled_latents, strict=True)
            ]
            grids["mcd_local", value] = local_grid, inside
            grids["mcsd", value] = resampled_grid, inside
            grids["mcc_local", value] = local_grid.swapaxes(0, 1), inside
            if not inside.all():
                grids["mod", value] = local_grid, ~inside
                grids["mocd", value] = resampled_grid, ~inside
        for (name, value), (grid, mask) in grids.items():
            results[name].setdefault(value, []).append(average_row_pairs(distance, grid, mask))
    return {
        name: {value: np.mean(x) for value, x in class_values.items()}
        for name, class_values in results.items()
    }


def compute_global_shift(model, direction_indices):
    vectors = model.directions.vectors[np.arange(4), direction_indices]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) * 2 * np.sqrt(2 / np.pi)


@pytest.mark.parametrize("name", edit_metrics.DISTANCES)
def test_edit_evaluator_averages_over_pairs_maps_and_classes(name, model, monkeypatch):
    monkeypatch.setattr(edit_metrics, "RESAMPLE_COUNT", 2)
    records = [{"labels": sample_label_maps(1, values=(0, 255))[0]}] if name == "lpips" else RECORDS
    networks = NetworkLoader(
        loaded={"lpips": load_pretrained_or_skip(load_lpips)} if name == "lpips" else {}
    )
    results = EditEvaluator(records, name, PROTOCOL, [name], networks)(
        model, list(edit_metrics.METRICS)
    )
    expected = compute_expected_metrics(model, networks.loaded.get("lpips", ms_ssim), records)
    for metric, class_values in expected.items():
        score = results[name][metric]
        assert score.value == pytest.approx(np.mean(list(class_values.values())), rel=2e-3), metric
        by_class = {entry["value"]: entry["score"] for entry in score.protocol.get("classes", [])}
        assert by_class == pytest.approx({} if None in class_values else class_values, rel=2e-3)


def test_measure_grid_keeps_lpips_grid_on_accelerator(model, monkeypatch):
    networks = NetworkLoader(loaded={"lpips": load_pretrained_or_skip(load_lpips)})
    item = WorkItem("local", 0, 0)
    protocol = dataclasses.replace(PROTOCOL, stretch=True)
    evaluator = EditEvaluator(RECORDS, "", protocol, ["lpips"], networks)
    with measure_transfers(separate_memory=False):
        expected = evaluator.measure_grid(model, item, ["lpips"])["lpips"]
    monkeypatch.delattr("eval.preprocessing.as_images")  # It would fetch the grid implicitly.
    with measure_transfers() as transfers:
        actual = evaluator.measure_grid(model, item, ["lpips"])["lpips"]
    assert transfers.fetched == 0
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), rtol=1e-4)


def test_edit_evaluator_resumes_and_recomputes_for_other_directions(model, monkeypatch):
    measured_items, measure_grid = [], EditEvaluator.measure_grid

    def measure_until_interrupt(self, model, item, distances):
        measured_items.append(item)
        if len(measured_items) == 3:
            raise KeyboardInterrupt
        return measure_grid(self, model, item, distances)

    monkeypatch.setattr(EditEvaluator, "measure_grid", measure_until_interrupt)
    score = EditEvaluator(RECORDS, "resumed", PROTOCOL, ["ms_ssim"], NetworkLoader())
    with pytest.raises(KeyboardInterrupt):
        score(model, ["mcd_local"])
    first = score(model, ["mcd_local", "mcc_local", "mod"])["ms_ssim"]["mcd_local"]
    assert len(measured_items) == first.protocol["grids"] + 1 == 6
    other = score(with_random_directions(model, seed=1), ["mcd_local"])["ms_ssim"]["mcd_local"]
    assert len(measured_items) == 11 and other.value != first.value


@pytest.mark.parametrize("change", ["weights", "label_maps", "classes", "strength"])
def test_edit_evaluator_recomputes_after_change(model, monkeypatch, change):
    def compute_score(model, records, protocol):
        evaluator = EditEvaluator(records, change, protocol, ["ms_ssim"], NetworkLoader())
        return evaluator(model, ["mcd"])["ms_ssim"]["mcd"].value

    def set_distance(distance):
        result = {"ms_ssim": [[distance, None], [distance]]}
        monkeypatch.setattr(EditEvaluator, "measure_grid", lambda *_: result)

    set_distance(1.0)
    compute_score(model, RECORDS, PROTOCOL)
    set_distance(2.0)
    assert compute_score(model, RECORDS, PROTOCOL) == 1.0
    changed, records, protocol = copy.copy(model), RECORDS, PROTOCOL
    match change:
        case "weights":
            changed.variables = jax.tree.map(lambda array: array + 1, model.variables)
        case "label_maps":
            records = RECORDS[::-1]
        case "classes":
            classes = dataclasses.replace(model.classes, void=254)
            changed.settings = dataclasses.replace(model.settings, classes=classes)
        case "strength":
            protocol = dataclasses.replace(PROTOCOL, strength=0.5)
    assert compute_score(changed, records, protocol) == 2.0


def test_iterate_work_items_subsamples_maps_of_each_class(model):
    capped = EditEvaluator(
        RECORDS * 2, "", Protocol(maps_per_class=2), ["ms_ssim"], NetworkLoader()
    )
    expected = [
        WorkItem("local", map_index, class_index) for class_index in (0, 1) for map_index in (0, 3)
    ]
    assert list(capped._iterate_work_items(model, "local")) == expected


def test_sample_edit_shifts_moves_one_present_class_if_local(model):
    def get_shifted_classes(kind, labels):
        edits = (
            edit_metrics.sample_edit_shifts(model, PROTOCOL, kind, map_index, labels)
            for map_index in range(30)
        )
        return {tuple(np.flatnonzero(x.any(axis=1))) for x in edits}

    assert get_shifted_classes("local", [0, 1, 1, 255]) == {(0,), (1,)}
    assert get_shifted_classes("local", [255]) == {(3,)}
    assert get_shifted_classes("global", [0]) == {(0, 1, 2, 3)}

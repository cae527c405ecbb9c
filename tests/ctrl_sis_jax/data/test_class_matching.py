"""Every reader of label maps matches their class list to the model's by name."""

import dataclasses
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ctrl_sis_jax
from ctrl_sis_jax.data import label_map_inputs, synthetic
from ctrl_sis_jax.evaluation import image_metrics
from ctrl_sis_jax.training import warm_start
from eval.metrics import miou, paired, segmenter_classes
from eval.metrics.report import NetworkLoader
from gan_core.config.classes import Classes
from gan_core.data.labels.label_sources import LabelOptions
from launch import edit, main
from tests.support.images import FIXTURES

SCENE = synthetic.render_scene(5000, (64, 64))
REVERSED_NAMES = "\n".join(reversed(synthetic.CLASSES))
VOC_SEGMENTER = types.SimpleNamespace(
    classes=21, void=255, first_label=0, label_ids=(), label_id_count=0, protocol={}
)
ADE_SEGMENTER = types.SimpleNamespace(classes=150)


@pytest.fixture(scope="module")
def model():
    return ctrl_sis_jax.load(ctrl_sis_jax.DEMO)


def write_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.fixture
def renumbered():
    """Write the demo's scene with its class ids reversed, and the corresponding class list."""
    write_image("set/images/a.png", SCENE.image)
    write_image("set/labels/a.png", 4 - SCENE.labels)
    Path("set/classes.txt").write_text(REVERSED_NAMES)
    write_image("loose/a.png", 4 - SCENE.labels)
    Path("list.txt").write_text(REVERSED_NAMES)


@pytest.mark.usefixtures("renumbered")
@pytest.mark.parametrize(
    ("path", "class_list"),
    [("set", None), ("set/labels", None), ("set/labels/a.png", None), ("loose", "list.txt")],
)
def test_load_from_files_matches_class_list(model, path, class_list, capsys):
    label_format = label_map_inputs.LabelMapFormat(model.classes, class_list=class_list)
    (label_map,) = label_map_inputs.load_from_files(path, None, label_format, None)
    np.testing.assert_array_equal(label_map.read()[0], SCENE.labels)
    assert "'tree' has id 0 instead of 4" in capsys.readouterr().out


@pytest.mark.usefixtures("renumbered")
def test_read_labels_uses_dataset_class_list_but_not_a_neighbors(model):
    np.testing.assert_array_equal(model.read_labels("set/labels/a.png"), SCENE.labels)
    write_image("plain.png", SCENE.labels)
    np.testing.assert_array_equal(model.read_labels("plain.png"), SCENE.labels)
    with_list = ctrl_sis_jax.load(ctrl_sis_jax.DEMO, classes="list.txt")
    np.testing.assert_array_equal(with_list.read_labels("loose/a.png"), SCENE.labels)


@pytest.mark.usefixtures("renumbered")
@pytest.mark.parametrize(
    "options", [{"real": "set"}, {"real": "set/images", "labels": "loose", "classes": "list.txt"}]
)
def test_evaluation_matches_class_list(model, options):
    request = image_metrics.Request((), **options)
    evaluation = image_metrics.Evaluation(
        model.settings, request, NetworkLoader.from_flags([], "small")
    )
    ((_, labels),) = evaluation.iterate_real_pairs()
    np.testing.assert_array_equal(labels, SCENE.labels)


@pytest.mark.usefixtures("renumbered")
def test_load_from_model_dataset_rejects_class_list_that_differs_from_training(model):
    data = dataclasses.replace(model.settings.data, path=str(Path("set").absolute()), classes="")
    config = dataclasses.replace(model.settings, data=data)
    with pytest.raises(ValueError, match=r"'tree' has id 0 instead of 4.* classes=5"):
        label_map_inputs.load_from_model_dataset(config, 1, None)
    for classes, expected in [("5", 4 - SCENE.labels), ("list.txt", SCENE.labels)]:
        (label_map,) = label_map_inputs.load_from_model_dataset(
            config, 1, None, LabelOptions(classes=classes)
        )
        np.testing.assert_array_equal(label_map.read()[0], expected)


@pytest.mark.usefixtures("renumbered")
@pytest.mark.parametrize("flags", [[], ["--config.data.classes=list.txt"]])
def test_create_training_job_matches_class_list_for_direction_search(flags, monkeypatch):
    if flags:
        Path("set/classes.txt").unlink()
    jobs = []
    monkeypatch.setattr("gan_core.training.dry_run.print_report", lambda job, _: jobs.append(job))
    config = ["--config=configs/ctrl_sis.py:demo", "--config.data.path=set", "--dry_run"]
    main.main([*config, *flags])
    monkeypatch.chdir("loose")  # Scoring the run later must find the same list.
    (label_map,) = label_map_inputs.load_from_model_dataset(jobs[0].settings.gan_config, 1, None)
    np.testing.assert_array_equal(label_map.read()[0], SCENE.labels)


@pytest.mark.long
@pytest.mark.usefixtures("renumbered")
def test_create_training_job_keeps_model_classes_for_start_from(model, monkeypatch):
    jobs = []
    monkeypatch.setattr("gan_core.training.dry_run.print_report", lambda job, _: jobs.append(job))
    model.with_directions(None).export("generator.safetensors")
    options = ["data.path=set", "data.classes=list.txt", "start_from=generator.safetensors"]
    main.main(
        ["--config=configs/demo_sis.py", "--dry_run", *(f"--config.{option}" for option in options)]
    )
    assert jobs[0].settings.classes == model.classes
    (label_map,) = label_map_inputs.load_from_model_dataset(jobs[0].settings, 1, None)
    np.testing.assert_array_equal(label_map.read()[0], SCENE.labels)


@pytest.mark.usefixtures("renumbered")
def test_load_from_files_finds_class_list_above_directory_in_zip(model):
    shutil.make_archive("set", "zip", ".", "set")
    (label_map,) = label_map_inputs.load_from_files(
        "set.zip/set/labels", None, label_map_inputs.LabelMapFormat(model.classes), None
    )
    np.testing.assert_array_equal(label_map.read()[0], SCENE.labels)


def test_create_miou_job_matches_class_list_to_segmenter():
    is_cat = SCENE.labels == synthetic.SKY
    write_image("fake/a.png", SCENE.image)
    write_image("maps/a.png", np.uint8(is_cat))
    Path("maps/classes.txt").write_text("dog\ncat")
    prediction = np.where(is_cat, 8, 12)[None]  # Pascal VOC's ids
    segmenter = types.SimpleNamespace(**vars(VOC_SEGMENTER), segment=lambda *_: prediction)
    assert paired.create_miou_job(segmenter, "fake", "maps", None)().value == 100


@pytest.mark.usefixtures("renumbered")
@pytest.mark.parametrize("class_list", ["5", "training/classes.txt"])
def test_create_probe_job_matches_both_sets_of_label_maps(class_list, monkeypatch):
    write_image("training/a.png", SCENE.labels)
    Path("training/classes.txt").write_text("\n".join(synthetic.CLASSES))

    def create_probe(_network, _classes, training, _count, real):
        return types.SimpleNamespace(score=lambda fake: [*training, *real, *fake])

    monkeypatch.setattr(miou, "ProbeMetric", create_probe)
    paths = (("set/images", "training"), "set/images", "set/images", "set/labels")
    pairs = paired.create_probe_job(None, miou.ClassMapping(5), *paths, LabelOptions(class_list))()
    np.testing.assert_array_equal([labels for _, labels in pairs], [SCENE.labels] * 3)


def test_create_lookup_table_matches_names_or_refuses():
    table = segmenter_classes.create_lookup_table(Classes(("sky", "wall"), (), 255), ADE_SEGMENTER)
    assert table[[0, 1, 255]].tolist() == [3, 1, 0]
    with pytest.raises(ValueError, match="no class for 1 of the model's, such as moon"):
        segmenter_classes.create_lookup_table(Classes(("sky", "moon")), ADE_SEGMENTER)


@pytest.mark.parametrize(
    ("data_names", "expected_names"),
    [("cab", "abc"), ("ca", "abc"), ("abx", "abx"), ("xyz", "xyz"), ("012", "012")],
)
def test_select_classes_keeps_each_shared_class_on_its_weights(data_names, expected_names):
    actual = warm_start.select_classes(Classes(tuple(data_names)), Classes(tuple("abc")), "model")
    assert actual.names == tuple(expected_names)


@pytest.mark.parametrize(
    ("data_names", "message"),
    [("bax", "'b' has id 0 instead of 1, and the model has no x"), ("xy", "has 3 classes")],
)
def test_select_classes_refuses_partial_match(data_names, message):
    with pytest.raises(ValueError, match=message):
        warm_start.select_classes(Classes(tuple(data_names)), Classes(tuple("abc")), "model")


def test_with_directions_refuses_renumbered_classes(model):
    config = dataclasses.replace(model.settings, classes=Classes(model.classes.names[::-1]))
    directions = types.SimpleNamespace(settings=config, vectors=np.zeros((5, 2, model.z_dim)))
    with pytest.raises(ValueError, match="other class ids"):
        model.with_directions(directions)


def test_edit_main_refuses_4k_map_on_cpu_before_generating(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    flags = [f"--labels={FIXTURES}/class_lists/map4k.png", "--size=own", "--count=1", "--plain"]
    with pytest.raises(ValueError, match=r"map4k.png: A size of 3840x2160 is too large.*--size"):
        edit.main([f"--model={ctrl_sis_jax.DEMO}", "--classes=5", *flags])

"""Tests of the commands with label-map models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ctrl_sis_jax
from ctrl_sis_jax.data import synthetic
from eval import load_dinov2, load_lpips
from gan_core import media
from launch import edit, evaluate, export, main, tables
from tests.launch.runs import read_metrics
from tests.support.images import FIXTURES
from tests.support.pretrained import load_pretrained_or_skip

DEMO = ctrl_sis_jax.DEMO
LABELS = FIXTURES / "labels"
TINY_OVERRIDES = [
    "generator.max_channels=2",
    "generator.hidden=4",
    "discriminator.width=2",
    "batch_size=2",
]
TINY_OVERRIDES += ["discriminator.multiples=(1,1)"]
TINY_OVERRIDES += ["drawn_photos=8", "every.log_steps=1", "training.refresh_batches=2"]


@pytest.fixture(scope="module")
def model():
    return ctrl_sis_jax.load(DEMO)


@pytest.fixture
def label_map(tmp_path):
    labels = synthetic.render_scene(5000, (64, 64)).labels
    Image.fromarray(labels).save(tmp_path / "map.png")
    return labels


def render_images(*flags, count=4):
    """Run launch.edit, and return the `count` images of its one-row grid."""
    edit.main([f"--model={DEMO}", "--plain", f"--count={count}", "--out=out.png", *flags])
    return np.stack(np.split(np.asarray(Image.open("out.png")), count, axis=1))


def test_generate_follows_label_map_and_varies_within_each_class(model, label_map):
    images = 255 * model.generate(label_map, model.sample(count=64))
    expected_colors = synthetic.USUAL_SHARES @ synthetic.BASE_COLORS
    for label in range(len(expected_colors)):
        means = images[:, label_map == label].mean(axis=1)
        assert np.linalg.norm(means.mean(axis=0) - expected_colors, axis=-1).argmin() == label
        assert means.std(axis=0).max() > 10


def test_edit_main_matches_python_api_for_seed(model, label_map):
    expected = media.to_uint8(model.generate(label_map, model.sample(3, 4)))
    np.testing.assert_array_equal(render_images("--labels=map.png", "--seed=3"), expected)


def test_edit_main_redraw_changes_only_named_class(label_map):
    pixel_stddev = (
        render_images("--labels=map.png", "--redraw=TREE", count=12).std(axis=0).mean(axis=-1)
    )
    assert (
        pixel_stddev[label_map == synthetic.TREE].mean()
        > 5 * pixel_stddev[label_map != synthetic.TREE].mean()
    )


def test_edit_main_is_invariant_to_label_map_size_and_palette(model, label_map, tmp_path):
    Image.fromarray(model.classes.palette[label_map].repeat(3, 0).repeat(2, 1)).save("large.png")
    colors = np.uint8([[9, 0, 0], [0, 9, 0], [0, 0, 9], [9, 9, 0], [0, 9, 9]])
    Image.fromarray(colors[label_map]).save("mine.png")
    lines = [
        f"{name},{r},{g},{b}" for name, (r, g, b) in zip(synthetic.CLASSES, colors, strict=True)
    ]
    (tmp_path / "mine.csv").write_text("\n".join(lines[::-1]))
    expected = render_images("--labels=map.png")
    np.testing.assert_array_equal(render_images("--labels=large.png"), expected)
    np.testing.assert_array_equal(
        render_images("--labels=mine.png", "--palette=mine.csv"), expected
    )
    assert render_images("--labels=large.png", "--size=own", count=1).shape == (1, 192, 128, 3)


def test_edit_main_names_images_after_label_maps_in_directory(label_map, tmp_path):
    for name in ("set/labels/a.png", "set/labels/day 2/b.PNG", "set/images/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("map.png", name)
    edit.main([f"--model={DEMO}", "--labels=set", "--count=1", "--out=generated/"])
    actual = sorted(
        path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("generated/**/*.png")
    )
    assert actual == ["generated/a.png", "generated/day 2/b.png"]
    np.testing.assert_array_equal(
        Image.open(actual[1]), render_images("--labels=map.png", count=1)[0]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--labels=map.png", "--redraw=skye"], "Did you mean sky"),
        (["--labels=empty.png", "--redraw=tree"], "no tree in the map, only sky"),
        (
            [f"--labels={LABELS / 'grey8.png'}", "--classes=5"],
            r"grey8.png: value 5 \(37 pixels\) is outside 0 to 4",
        ),
        ([f"--labels={LABELS / 'saved_as_jpeg.jpg'}"], "JPEG changes ids"),
        (["--labels=map.png", "--void=255"], "no class for unlabelled"),
        (["--labels=map.png", "--out=map.png"], "map.png is an input"),
        (["--labels=map.png", "--out=.", "--count=1"], "map.png is an input"),
        (["--labels=map.png", "--out=a.jpg"], "must end in .png"),
        (["--labels=map.png", "--instances=map.png"], "without instances"),
        (["--labels=map.png", "--count=4000", "--size=256"], "Set --out to a directory"),
    ],
)
def test_edit_main_rejects_invalid_flags(flags, message, label_map):
    Image.new("L", (64, 64)).save("empty.png")
    with pytest.raises(ValueError, match=message):
        edit.main([f"--model={DEMO}", *flags])


@pytest.mark.long
def test_evaluate_main_miou_probe_of_demo_is_near_real_images(tmp_path, monkeypatch):
    load_pretrained_or_skip(load_dinov2)
    monkeypatch.setattr("ctrl_sis_jax.evaluation.image_metrics.PROBE_PAIR_COUNT", 16)
    evaluate.main(
        [f"--model={DEMO}", "--metrics=miou_probe,fd_dinov2", "--count=8", "--out=s.json"]
    )
    document = json.loads((tmp_path / "s.json").read_text())
    protocol = document["protocol"]["miou_probe"]
    assert (protocol["pairs"], protocol["split"]) == (8, "validation")
    assert document["scores"]["miou_probe"] > 0.6 * protocol["on_real_photos"] > 30
    with pytest.raises(ValueError, match="Use miou_probe"):
        evaluate.main([f"--model={DEMO}", "--metrics=miou"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "oasis needs photos with label maps"),
        ([f"data.path={FIXTURES / 'clean'}"], "does not contain both images and label maps"),
        (["data.path=set"], "no classes.txt"),
        (["data.path=set", "data.classes=5"], "a.png: value 5"),
        (["data.path=set", "data.classes=6", "image_width=100"], "multiple of 64, such as 128"),
        (["data.path=set", "data.classes=6", "data.instance_edges=True"], "no instance maps"),
        (["data.path=set", "data.classes=6", "loss.vgg=1"], "vgg19.*\n(.*\n)*.*vgg_network=vgg16"),
    ],
)
def test_main_rejects_invalid_dataset_before_training(flags, message, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("GAN_CONTROLS_WEIGHTS", str(tmp_path / "weights"))
    for directory, name in (("images", "photo.png"), ("labels", "grey8.png")):
        (tmp_path / "set" / directory).mkdir(parents=True)
        shutil.copy(LABELS / name, tmp_path / "set" / directory / "a.png")
    with pytest.raises(ValueError, match=message):
        main.main(["--config=configs/oasis.py", *(f"--config.{override}" for override in flags)])
    assert not (tmp_path / "runs").exists()


@pytest.mark.long
def test_main_resumes_exactly_and_rejects_changed_classes(tmp_path):
    def train(directory, images, *overrides):
        flags = [
            f"--config.{override}"
            for override in (*TINY_OVERRIDES, f"total_images={images}", *overrides)
        ]
        main.main([*flags, "--config=configs/demo_sis.py", f"--workdir={directory}"])

    train("resumed", 2)
    train("resumed", 4)
    train("uninterrupted", 4)
    expected = read_metrics(tmp_path / "uninterrupted")
    assert len(expected) == 2 and read_metrics(tmp_path / "resumed") == expected
    for name in ("resumed", "uninterrupted"):
        export.main([f"--model={name}", f"--out={name}.safetensors"])
    assert (tmp_path / "resumed.safetensors").read_bytes() == (
        tmp_path / "uninterrupted.safetensors"
    ).read_bytes()
    with pytest.raises(ValueError, match=r"classes\.void was -1, and is now 0"):
        train("uninterrupted", 6, "data.void=0")


@pytest.fixture(scope="module")
def tables_directory(tmp_path_factory):
    """Return the output directory of a short launch.tables run on the demo generator."""
    load_pretrained_or_skip(load_lpips)
    load_pretrained_or_skip(load_dinov2)
    out = tmp_path_factory.mktemp("tables")
    overrides = ["total_images=32", "directions.count=2", "directions.classes=sky,tree"]
    overrides += ["directions.ganspace_maps=8", "directions.layers=(1,2)"]
    flags = ["--config=configs/ctrl_sis.py:demo", "--quality=fd_dinov2", "--count=2", "--codes=2"]
    flags += ["--maps_per_class=1", "--global_maps=1", f"--out={out}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gan_core.runtime.jax_setup.configure_process", lambda: None)
        patch.setattr("ctrl_sis_jax.evaluation.edit_metrics.RESAMPLE_COUNT", 2)
        tables.main([*flags, *(f"--config.{override}" for override in overrides)])
    return out


@pytest.mark.long
def test_tables_main_matches_evaluate_and_edit_grids_match_python_api(tables_directory, label_map):
    run, rows = (
        tables_directory / "oasis" / "ctrl_sis",
        json.loads((tables_directory / "tables.json").read_text()),
    )
    methods = [row["Method"] for row in rows["tables"]["a"]]
    assert methods == ["Unedited", "Random", "GANSpace", "SeFa", "Ctrl-SIS"]
    flags = ["--metrics=mcd_local,mod,fd_dinov2", "--edits=local", "--count=2", "--codes=2"]
    evaluate.main([f"--model={run}", *flags, "--maps_per_class=1", "--out=s.json"])
    actual = json.loads(Path("s.json").read_text())["scores"]
    assert actual == pytest.approx({name: rows["tables"]["a"][-1][name] for name in actual})
    assert [row["Class"] for row in rows["tables"]["classes"]] == ["sky", "tree"] * 4

    model, sefa = (ctrl_sis_jax.load(path) for path in (run, run.with_name("sefa")))
    assert model.directions.draws[[synthetic.SKY, synthetic.TREE]].sum() == 32

    def render_grid(*flags, out="out.png"):
        edit.main([f"--model={run}", "--labels=map.png", "--plain", f"--out={out}", *flags])
        image = np.asarray(Image.open(out).convert("RGB"))
        return image.reshape(-1, 64, image.shape[1] // 64, 64, 3).swapaxes(1, 2)

    def generate_image(model=model, **edits):
        return media.to_uint8(model.generate(label_map, edits=edits))[0]

    assert_equal = np.testing.assert_array_equal
    assert_equal(
        render_grid("--edit=sky:1", "--edit=4:0:-1.5")[0, 0], generate_image(sky=1, tree=(0, -1.5))
    )
    grid = render_grid("--edit=sky", "--edit=tree::2")
    assert_equal(
        grid[[0, 1, 2], [0, 0, 1]],
        [generate_image(), generate_image(sky=0), generate_image(sky=1, tree=(0, 2))],
    )
    compared = render_grid("--edit=sky", f"--compare={run.with_name('sefa')}")
    assert_equal(compared[:, 2], [generate_image(sky=1), generate_image(sefa, sky=1)])
    assert len(np.unique(render_grid("--global_edits", "--count=3")[0], axis=0)) > 2
    render_grid("--edit=sky:1", out="sweep.gif")
    video = Image.open("sweep.gif")
    video.seek(15)
    frame = np.asarray(video.convert("RGB"), float)  # A GIF has only 256 colors.
    assert (
        np.argmin(
            [np.abs(frame - generate_image(sky=(1, strength))).mean() for strength in (3, 1, 0, -3)]
        )
        == 0
    )
    with pytest.raises(ValueError, match="No directions were found for house"):
        render_grid("--edit=house:0")
    with pytest.raises(ValueError, match="is not a valid edit"):
        render_grid("--edit=sky:first")

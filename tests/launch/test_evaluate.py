"""Tests of launch.evaluate with pretrained DINOv2, against metrics from the Python API."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

import ctrl_sis_jax
import eval as scores
import giraffe_hd_jax
from ctrl_sis_jax.data.synthetic import get_synthetic_dataset
from eval.networks.dinov2 import SIZES, Dinov2
from eval.networks.download import WeightSource
from gan_core import read_photos
from launch import evaluate, main, render
from launch.cli import command
from tests.launch.runs import create_flags
from tests.support.datasets import get_dataset_path
from tests.support.images import FIXTURES, create_noise_images, write_image_directory
from tests.support.pretrained import load_pretrained_or_skip, write_seeded_weights
from tests.support.processes import create_host_flags, start_process, wait_for_output
from tests.support.reference import read_arrays
from tests.support.tiny import TINY_GIRAFFE

DEMO = f"--model={giraffe_hd_jax.DEMO}"


@pytest.fixture
def dinov2():
    return load_pretrained_or_skip(scores.load_dinov2)


def run_evaluate(*flags):
    evaluate.main([*flags, "--out=s.json"])
    return json.loads(Path("s.json").read_text())


def run_on_two_hosts(*flags, **environment):
    """Return the scores from two processes, each with a separate cache directory."""
    arguments = ("-m", "launch.evaluate", *flags, "--out=two.json")
    for host in [
        start_process(*arguments, *host_flags, GAN_CONTROLS_CACHE=f"cache_{index}", **environment)
        for index, host_flags in enumerate(create_host_flags())
    ]:
        wait_for_output(host)
    return json.loads(Path("two.json").read_text())["scores"]


@pytest.mark.long
def test_main_reports_score_and_protocol_for_mixed_sizes_and_modes(dinov2, capsys, monkeypatch):
    fake_images = [
        create_noise_images(1, 20, 50)[0],
        create_noise_images(1, 70, 33)[0, ..., 0],
        *create_noise_images(2),
    ]
    write_image_directory(Path("fake"), fake_images)
    shutil.copytree(FIXTURES / "clean", "real")
    report = run_evaluate("--real=real", "--fake=fake", "--metrics=FD-DINOv2")
    files = sorted(Path("real").iterdir())
    expected = scores.frechet_distance(dinov2(files), dinov2(fake_images))
    assert report["scores"] == {"fd_dinov2": pytest.approx(expected)}
    protocol = report["protocol"]["fd_dinov2"]
    assert (protocol["network"], protocol["weights_sha256"]) == ("DINOv2 small", SIZES["small"][2])
    assert (protocol["real"]["count"], protocol["fake"]["count"]) == (len(files), 4)
    assert f"{expected:.5g}  4 against {len(files)} real" in capsys.readouterr().out

    batch_sizes, embed = [], Dinov2.embed

    def record_and_embed(self, images):
        batch_sizes.append(len(images))
        return embed(self, images)

    monkeypatch.setattr(Dinov2, "embed", record_and_embed)
    Path("real").rename("moved")  # Real features are cached by file content, not by path.
    assert run_evaluate("--real=moved", "--fake=fake")["scores"] == report["scores"]
    shutil.copy("fake/000.png", Path("moved") / files[0].name)
    assert run_evaluate("--real=moved", "--fake=fake")["scores"] != report["scores"]
    assert batch_sizes == [4, len(files), 4]


@pytest.mark.long
def test_main_scores_model_like_its_rendered_images_on_any_hosts_and_devices(dinov2, tmp_path):
    real_flag = f"--real={write_image_directory(tmp_path / 'real', create_noise_images(5))}"
    flags = [
        DEMO,
        real_flag,
        "--count=5",
        "--seed=2",
        "--pairs=3",
        "--metrics=fd_dinov2,mbs_own_mask",
    ]
    report = run_evaluate(*flags)
    assert Image.open("s_mbs_own_mask.png").width == 6 * 128
    assert (report["protocol"]["size"], report["protocol"]["seed"]) == (32, 2)
    render.main([DEMO, "--count=5", "--seed=2", "--out=fake"])
    assert (
        run_evaluate(real_flag, "--fake=fake")["scores"]["fd_dinov2"]
        == report["scores"]["fd_dinov2"]
    )
    assert run_on_two_hosts(*flags, JAX_NUM_CPU_DEVICES="2") == pytest.approx(
        report["scores"], 1e-3
    )


@pytest.mark.long
def test_main_computes_same_metrics_on_two_hosts(dinov2):
    load_pretrained_or_skip(scores.load_lpips)
    directory_flags = [
        f"--{name}={write_image_directory(Path(name), create_noise_images(3 + index)[index:])}"
        for index, name in enumerate(("real", "fake"))
    ]
    dataset_path = get_synthetic_dataset(6, (64, 64))
    label_model_flags = [
        f"--model={ctrl_sis_jax.DEMO}",
        f"--real={dataset_path}",
        "--codes=2",
        "--maps_per_class=1",
    ]
    for flags in (
        [*directory_flags, "--metrics=ms_ssim,fd_dinov2"],
        [*label_model_flags, "--metrics=miou_probe,fd_dinov2,mcsd,mocd"],
        [DEMO, "--pairs=40", "--metrics=mbs_own_mask"],
    ):
        assert run_on_two_hosts(*flags) == pytest.approx(run_evaluate(*flags)["scores"], 1e-3)


@pytest.mark.long
def test_frechet_distance_increases_with_blur_and_noise(dinov2):
    cats = read_photos(get_dataset_path("afhq_cats_64.zip"))
    first, second = dinov2(cats[0:2400:100]), cats[50:2400:100]
    noise = np.random.default_rng(0).standard_normal(second.shape)
    blurred = [
        [np.asarray(Image.fromarray(x).filter(ImageFilter.GaussianBlur(radius))) for x in second]
        for radius in (1, 2)
    ]
    noisy = [(second / 255 + level * noise).clip(0, 1) for level in (0.1, 0.3)]
    baseline = scores.frechet_distance(first, dinov2(second))
    for degraded in (blurred, noisy):
        mild, severe = (scores.frechet_distance(first, dinov2(x)) for x in degraded)
        assert baseline < mild < severe


def test_main_accepts_custom_weights_and_stored_fid_statistics(capsys):
    weights = write_seeded_weights("fid_inception")
    real_features, fake_features = map(
        scores.load_inception(weights), (create_noise_images(3), create_noise_images(2) // 2)
    )
    flags = [
        f"--weights=inception={weights}",
        f"--fake={write_image_directory(Path('fake'), create_noise_images(2) // 2)}",
    ]
    report = run_evaluate(
        *flags,
        f"--real={write_image_directory(Path('real'), create_noise_images(3))}",
        "--metrics=fid,kid",
    )
    expected = {
        "fid": scores.frechet_distance(real_features, fake_features),
        "kid": scores.kernel_distance(real_features, fake_features),
    }
    assert report["scores"] == pytest.approx(expected)
    assert "not the upstream file" in capsys.readouterr().out
    np.savez("real.npz", mu=real_features.mean(axis=0), sigma=np.cov(real_features.T))
    assert run_evaluate(*flags, "--real=real.npz", "--metrics=fid")["scores"][
        "fid"
    ] == pytest.approx(expected["fid"], 1e-4)
    with pytest.raises(ValueError, match="kid needs the real images"):
        run_evaluate(*flags, "--real=real.npz", "--metrics=kid")


def test_main_averages_paired_metric_over_pairs():
    real_images, fake_images = create_noise_images(3), create_noise_images(3) // 2
    report = run_evaluate(
        f"--real={write_image_directory(Path('a'), real_images)}",
        f"--fake={write_image_directory(Path('b'), fake_images)}",
        "--metrics=ms_ssim",
    )
    assert report["scores"]["ms_ssim"] == pytest.approx(
        scores.ms_ssim(real_images, fake_images).mean()
    )
    assert report["protocol"]["ms_ssim"]["scales"] == [2]


def test_main_miou_is_100_for_segmenter_predictions_and_ignores_void():
    weights = write_seeded_weights("deeplabv3_resnet101")
    label_maps = (
        scores.load_deeplabv3(weights).segment(create_noise_images(2), (48, 48)).astype(np.uint8)
    )
    label_maps[:, :9] = 255
    write_image_directory(Path("fake"), create_noise_images(2))
    write_image_directory(Path("maps"), label_maps)
    flags = [
        "--fake=fake",
        "--labels=maps",
        "--segmenter=deeplabv3",
        f"--weights=deeplabv3={weights}",
    ]
    report = run_evaluate(*flags, "--metrics=miou")
    assert (
        report["scores"]["miou"] == 100
        and report["protocol"]["miou"]["classes"] == len(np.unique(label_maps)) - 1
    )


@pytest.mark.long
def test_main_scores_cityscapes_label_ids_with_drn_and_rejects_train_ids():
    case = read_arrays("drn_d_105")
    write_image_directory(Path("fake"), case["image"])
    write_image_directory(Path("label_ids"), case["label_ids"])
    write_image_directory(Path("train_ids"), np.where(case["label_ids"] == 0, 255, case["argmax"]))
    weights = write_seeded_weights("drn_d_105")
    flags = ["--fake=fake", "--metrics=miou", "--segmenter=drn", f"--weights=drn={weights}"]
    assert run_evaluate(*flags, "--labels=label_ids")["scores"]["miou"] == pytest.approx(
        case["iou"].mean()
    )
    with pytest.raises(ValueError, match="value 255"):
        run_evaluate(*flags, "--labels=train_ids")
    with pytest.raises(ValueError, match="not trainIds"):
        run_evaluate(*flags, "--labels=train_ids", "--void=255")


def test_main_miou_probe_is_high_for_real_pairs_and_low_for_mismatched_pairs(
    dinov2,
):
    def create_labeled_images(count):
        """Return images of stripes beside noise, split at a varying column, and their labels."""
        label_maps = np.uint8(
            np.arange(64)[None, None] > np.linspace(12, 52, count)[:, None, None]
        ).repeat(64, 1)
        label_maps[::2] ^= 1
        stripes = np.uint8(np.arange(64) // 2 % 2 * 200)[None, :, None, None]
        return np.where(
            label_maps[..., None], stripes, create_noise_images(count, 64, 64)
        ), label_maps

    (train_images, train_labels), (real_images, label_maps) = (
        create_labeled_images(8),
        create_labeled_images(4),
    )
    sets = {
        "train_photos": train_images,
        "train_labels": train_labels,
        "real": real_images,
        "labels": label_maps,
    }
    flags = [f"--{name}={write_image_directory(Path(name), sets[name])}" for name in sets]
    report = run_evaluate(
        *flags,
        f"--fake={write_image_directory(Path('fake'), real_images[::-1])}",
        "--classes=3",
        "--metrics=miou_probe",
    )
    assert (
        report["protocol"]["miou_probe"]["on_real_photos"] > 90
        and report["scores"]["miou_probe"] < 70
    )


@pytest.mark.long
def test_main_matches_training_metrics_and_training_continues_without_weights(
    dinov2, monkeypatch, capsys
):
    flags = [
        *create_flags(TINY_GIRAFFE, "run"),
        f"--config.data.path={FIXTURES / 'photos'}",
        "--config.scores.metrics=fd_dinov2",
        "--config.scores.count=4",
    ]
    main.main([*flags, "--config.total_images=8", "--config.scores.every_steps=1"])
    lines = [
        json.loads(arguments) for arguments in Path("run/scores.jsonl").read_text().splitlines()
    ]
    assert [arguments["step"] for arguments in lines] == [1, 2]
    best = run_evaluate("--model=run/best", "--count=4")["scores"]["fd_dinov2"]
    assert best == pytest.approx(min(arguments["fd_dinov2"] for arguments in lines))
    monkeypatch.setenv("GAN_CONTROLS_WEIGHTS", "empty")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    main.main([*flags, "--config.total_images=12"])
    output = capsys.readouterr().out
    assert (
        output.index("goes on unscored")
        < output.index("Resuming at step 2")
        < output.rindex("Done")
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--real=some", "--fake=empty"], "empty contains no images"),
        (["--real=some", f"--fake={FIXTURES / 'broken'}"], "truncated.jpg.*\n.*zero_bytes.jpg"),
        (["--fake=some"], "fd_dinov2 needs --real"),
        (["--real=some", "--fake=some", "--metrics=fdi"], "metric='fdi' is not known"),
        (["--real=some", "--fake=some", "--metrics=mbs"], "mbs needs --model"),
        (
            ["--real=some", "--fake=some", "--metrics=fid"],
            "pt_inception.*\n.*github.com.*\n.*save it as",
        ),
        (["--real=some", "--fake=some", "--weights=w.pth"], "must be NETWORK=FILE"),
        (["--real=small.npz", "--fake=some"], "has 3 features, and fd_dinov2 has 384"),
        ([DEMO, "--metrics=mbs"], "needs the object's class"),
        ([DEMO, "--metrics=mbs", "--object_class=cars"], "Did you mean car"),
        ([DEMO, "--metrics=miou"], "not a metric of this model"),
        ([f"--model={FIXTURES / 'formats/1/export.safetensors'}"], "not available. Give --real"),
    ],
)
def test_main_rejects_invalid_flags_before_running_networks(dinov2, monkeypatch, flags, message):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(
        "eval.networks.inception.WEIGHTS",
        WeightSource.from_url("https://github.com/pt_inception"),
    )
    monkeypatch.setattr(Dinov2, "embed", None)
    write_image_directory(Path("some"), create_noise_images(2))
    Path("empty").mkdir()
    np.savez("small.npz", m=np.zeros(3), s=np.eye(3))
    with pytest.raises(SystemExit, match=f"^Error: (.|\n)*{message}"):
        command.run(lambda: run_evaluate(*flags))
    assert not Path("s.json").exists()

"""Tests of loading upstream PyTorch checkpoints, and of warm starts from them."""

import argparse
import contextlib
import json
import shutil
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gan_core import InputError
from giraffe_hd_jax import load
from giraffe_hd_jax.giraffe import presets
from giraffe_hd_jax.loading.loader import open_source
from launch import export, main
from tests.giraffe_hd_jax.cases import assert_close, get_case_scene
from tests.support.images import FIXTURES
from tests.support.reference import create_state_dict, read_case
from tests.support.torch_writer import read_fixture_contents, save_as_float32

TORCH_FIXTURES = FIXTURES / "torch"


def get_fixture_tensor(name, *shape):
    """Return the values that fixtures/torch/make.py wrote to the tensor `name`."""
    return np.float32(np.random.default_rng(zlib.crc32(name.encode())).normal(0.1, 0.4, shape))


@pytest.mark.parametrize("container", ["zip", "legacy"])
def test_load_giraffe_hd_reads_ema_noise_args_and_actual_widths(container):
    model = load(TORCH_FIXTURES / f"giraffe_hd_{container}.pt")
    config = model.settings
    noise = model.variables["noise"]["refine_renderer"]["conv_1"]["map"]
    assert_close(
        noise[..., 0], get_fixture_tensor("g_ema.refine_renderer.noises.noise_1", 32, 32), 0
    )
    kernel = model.variables["params"]["object_mapping"]["layer_7"]["kernel"]
    assert_close(kernel, get_fixture_tensor("g_ema.styles.0.8.weight", 8, 8).T, 0)
    assert (model.step, config.image_size, config.generator.channels) == (1200, 32, (8, 8))
    assert (config.generator.field_of_view, config.generator.position_sharing) == (12, False)
    assert (config.generator.mask_from, config.training.learning_rate) == ("foreground", 2e-3)
    assert config.prior.rotation == (-180, 180) and config.discriminator.channels == (4, 4, 4, 4)


@pytest.mark.parametrize("container", ["zip", "legacy"])
def test_load_giraffe_reads_ema_and_uses_preset_prior(container):
    model = load(TORCH_FIXTURES / f"giraffe_{container}.pt", preset="Church")
    kernel = model.variables["params"]["renderer"]["to_image_0"]["kernel"]
    expected = get_fixture_tensor("generator_test.neural_renderer.conv_rgb.0.weight", 3, 4, 3, 3)
    assert_close(kernel, expected.transpose(2, 3, 1, 0), 0)
    config = model.settings
    assert (model.step, config.generator.field_of_view, config.generator.code_size) == (3400, 30, 8)
    assert config.prior.background_rotation == (0, 90) and not config.generator.elevation_zoom


def test_load_giraffe_requires_preset_unless_file_name_is_released(tmp_path):
    with pytest.raises(ValueError, match=r"giraffe_zip\.pt .*--preset.*cars, cats"):
        load(TORCH_FIXTURES / "giraffe_zip.pt")
    with pytest.raises(ValueError, match="Did you mean chairs"):
        load(TORCH_FIXTURES / "giraffe_zip.pt", preset="chair")
    released = shutil.copy(
        TORCH_FIXTURES / "giraffe_zip.pt", tmp_path / "checkpoint_chairs64-114befac.pt"
    )
    config = load(released).settings
    assert config.prior.scale_max == (0.5, 0.5, 0.5) and config.generator.elevation_zoom
    preset = presets.preset("cats")
    preset.generator.field_of_view = 21.0
    assert load(released, preset=preset).settings.generator.field_of_view == 21


@pytest.mark.parametrize("name", ["giraffe_hd", "giraffe"])
def test_export_of_checkpoint_renders_identical_image(tmp_path, name):
    source = TORCH_FIXTURES / f"{name}_legacy.pt"
    output_path = tmp_path / "a.safetensors"
    export.main([f"--model={source}", "--preset=configs/giraffe.py:clevr2", f"--out={output_path}"])
    original, exported = load(TORCH_FIXTURES / f"{name}_zip.pt", preset="clevr2"), load(output_path)
    assert exported.settings == original.settings
    expected = original.render(original.sample()).image
    assert expected.std() > 0.01
    assert_close(exported.render(exported.sample()).image, expected, 0)


@pytest.mark.usefixtures("full_precision")
@pytest.mark.long
def test_load_full_size_checkpoint_matches_upstream_image(tmp_path):
    metadata, case = read_case("giraffe_hd_compcar_64")
    contents = {
        "g_ema": create_state_dict("giraffe_hd_compcar_64"),
        "args": argparse.Namespace(**metadata["args"]),
    }
    model = load(save_as_float32(contents, tmp_path / "a.pth"))
    output = model.render(get_case_scene(case), inject_index=metadata["inject_index"])
    assert_close(output.image * 2 - 1, case["image"], 2e-3)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda contents: contents.pop("args"), "lacks 'args'"),
        (lambda contents: contents["args"].pop("fov"), "lacks 'fov'"),
        (lambda contents: contents["args"].update(fov=0), "field_of_view=0.0 must be between"),
        (
            lambda contents: contents["g_ema"].pop("styles.1.3.bias"),
            "background_mapping/layer_2/bias is missing",
        ),
        (
            lambda contents: contents["g_ema"].update({"other.weight": np.ones(1)}),
            "other.weight is not a weight",
        ),
        (
            lambda contents: contents["g_ema"].update({"styles.0.1.bias": np.ones(9)}),
            r"is \[9\], and should be \[8\]",
        ),
        (lambda contents: contents["g_ema"]["styles.0.1.bias"].fill(np.nan), "is not finite"),
        (lambda contents: contents.clear(), "not a checkpoint of GIRAFFE HD"),
    ],
)
def test_load_reports_invalid_checkpoint(tmp_path, corrupt, message):
    contents = read_fixture_contents("giraffe_hd")
    corrupt(contents)
    with pytest.raises(ValueError, match=rf"a\.pt .*{message}"):
        load(save_as_float32(contents, tmp_path / "a.pt"))


INVALID_VALUES = [
    None,
    -1,
    1e300,
    10**400,
    "a",
    [],
    [[]],
    {"a": 1},
    {1: 2},
    np.ones(()),
    np.ones((1, 0)),
]


@pytest.mark.parametrize("name", ["giraffe_hd", "giraffe"])
@settings(max_examples=60)
@given(data=st.data())
def test_open_source_reads_or_rejects_arbitrary_entry(tmp_path_factory, name, data):
    parent = contents = read_fixture_contents(name)
    key = data.draw(st.sampled_from(sorted(parent)))
    if isinstance(parent[key], dict) and data.draw(st.booleans()):
        parent, key = parent[key], data.draw(st.sampled_from(sorted(parent[key])))
    parent[key] = data.draw(st.sampled_from(INVALID_VALUES))
    path = save_as_float32(contents, tmp_path_factory.getbasetemp() / "odd.pt")
    with contextlib.suppress(InputError):
        assert open_source(path, "cars").settings.model == name


@pytest.fixture
def train(tmp_path):
    def train(preset, source, *flags, run="run", steps=1):
        flags = [f"--config.{flag}" for flag in (f"start_from={source}", "batch_size=2", *flags)]
        flags += [
            f"--config.data.path={FIXTURES / 'photos.zip'}",
            "--config.training.learning_rate=0",
        ]
        flags += [f"--config.total_images={2 * steps}", f"--workdir={tmp_path / run}"]
        main.main([f"--config=configs/{preset}", *flags])
        return open_source(tmp_path / run)

    return train


def read_param(source, part, path, *shape):
    """Read the parameter at `path` from the network `part` of `source`."""
    shapes = np.zeros(shape, np.float32)
    for name in reversed(path):
        shapes = {name: shapes}
    node = source.read({"params": shapes}, part)["params"]
    for name in path:
        node = node[name]
    return node


@pytest.mark.long
def test_warm_start_giraffe_hd_copies_three_networks_and_resumes_without_file(train, tmp_path):
    source = shutil.copy(TORCH_FIXTURES / "giraffe_hd_legacy.pt", tmp_path / "start.pt")
    run = train("ffhq.py:32", source)
    bias = ("object_mapping", "layer_0", "bias")
    trained, ema = (
        get_fixture_tensor(f"{network}.styles.0.1.bias", 8) for network in ("g", "g_ema")
    )
    assert_close(read_param(run, "generator", bias, 8), trained, 0)
    assert_close(
        read_param(run, "model", bias, 8), ema + (1 - 0.5 ** (32 / 10_000)) * (trained - ema), 1e-6
    )
    assert_close(
        read_param(run, "discriminator", ("logit", "bias"), 1),
        get_fixture_tensor("d.final_linear.1.bias", 1),
        0,
    )
    config = run.settings
    assert config.generator.mask_from == "foreground"  # Inherited, as are the widths.
    # The field of view and the prior come from the preset.
    assert (config.generator.field_of_view, config.prior.rotation) == (10, (-35, 35))
    source.unlink()
    assert train("ffhq.py:32", source, steps=2).step == 2
    exported = load(tmp_path / "run").export(tmp_path / "a.safetensors")
    assert str(tmp_path).encode() not in exported.read_bytes()


@pytest.mark.long
def test_warm_start_giraffe_accepts_checkpoint_run_or_export(train, tmp_path, capsys):
    np.savez(tmp_path / "positions.npz", coordinates=np.float32([[[1, 2, 3], [-1, -2, 3]]]))
    flags = (
        "training.discriminator_rate=0",
        "image_size=64",
        f"objects.positions={tmp_path}/positions.npz",
    )
    first = train("giraffe.py:clevr2", TORCH_FIXTURES / "giraffe_zip.pt", *flags)
    second = train("giraffe.py:clevr2", tmp_path / "run", *flags, run="second")
    bias, logit = ("renderer", "conv_0", "bias"), ("logit", "kernel")
    for run in (first, second):
        assert_close(
            read_param(run, "generator", bias, 2),
            get_fixture_tensor("generator.neural_renderer.conv_layers.0.bias", 2),
            0,
        )
        weight = get_fixture_tensor("discriminator.conv_out.weight", 1, 8, 4, 4)
        expected = weight.transpose(2, 3, 1, 0)
        assert_close(read_param(run, "discriminator", logit, 4, 4, 8, 1), expected, 0)
    assert "no discriminator" not in capsys.readouterr().out
    exported = load(tmp_path / "run").export(tmp_path / "a.safetensors")
    third = train("giraffe.py:clevr2", exported, *flags, run="third")
    assert "no discriminator" in capsys.readouterr().out
    assert_close(read_param(third, "generator", bias, 2), read_param(first, "model", bias, 2), 0)

    (tmp_path / "positions.npz").unlink()  # The export stores the positions.
    assert_close(
        load(exported).sample().translation, 0.2378777 * np.array([[[1, 2, 3], [-1, -2, 3]]]), 1e-6
    )
    assert json.loads((tmp_path / "run/config.json").read_text())["settings"]["model"] == "giraffe"


@pytest.mark.parametrize(
    ("preset", "flags", "message"),
    [
        ("ffhq.py", [], "is for 32 pixels.*--config.image_size=32"),
        ("giraffe.py", [], "is a giraffe_hd model, not giraffe"),
        ("ffhq.py:32", ["generator.code_size=9"], "does not fit the model's config"),
    ],
)
def test_warm_start_rejects_mismatch_before_creating_run(train, tmp_path, preset, flags, message):
    with pytest.raises(ValueError, match=message):
        train(preset, TORCH_FIXTURES / "giraffe_hd_zip.pt", *flags)
    assert not (tmp_path / "run").exists()

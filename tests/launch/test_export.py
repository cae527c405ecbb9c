"""Tests of StableHLO exports against their models, and PyTorch exports against upstream."""

import argparse
import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

import giraffe_hd_jax
from ctrl_sis_jax.pytorch import export_generator
from gan_core import read_classes
from gan_core.checkpoint.pytorch_reader import read_torch_file
from launch import export
from tests.ctrl_sis_jax.tiny import (
    create_perturbed_variables,
    create_tiny_config,
    get_tiny_model,
    sample_label_maps,
)
from tests.support import reference
from tests.support.processes import ROOT, start_process, wait_for_output
from tests.support.tiny import TINY_GIRAFFE, create_random_model
from tests.support.torch_writer import save_as_float32

STANDALONE_SCRIPT = """
import sys, jax, numpy as np
function = jax.export.deserialize(bytearray(open("a.stablehlo", "rb").read()))
np.savez("out.npz", **function.call(dict(np.load("in.npz"))))
assert "gan_core" not in sys.modules and function.platforms == ("cpu", "cuda", "tpu")
"""


def export_and_deserialize(model):
    return jax.export.deserialize(bytearray(model.export("a.stablehlo").read_bytes())).call


def test_main_giraffe_hd_stablehlo_renders_all_outputs_in_standalone_process(tmp_path):
    export.main(["--model=demo", "--out=a.stablehlo"])
    assert str(ROOT).encode() not in Path("a.stablehlo").read_bytes()
    model = giraffe_hd_jax.load(giraffe_hd_jax.DEMO)
    scene = model.sample(count=3)
    scene = scene.replace(truncation=[1, 0.5, 1], scale=scene.scale * [[1], [1], [2.5]])
    np.savez("in.npz", **scene.arrays())
    wait_for_output(start_process("-c", STANDALONE_SCRIPT, cwd=tmp_path, PYTHONPATH=""))
    for name, expected in vars(model.render(scene)).items():
        np.testing.assert_allclose(np.load("out.npz")[name], expected, atol=1e-3)


def test_export_giraffe_stablehlo_matches_render():
    model = create_random_model(TINY_GIRAFFE)
    scene = model.sample(count=2).replace(present=[[True, True], [False, True]])
    actual = export_and_deserialize(model)(scene.arrays())
    np.testing.assert_allclose(actual["image"], model.render(scene).image, atol=1e-4)


@pytest.mark.parametrize("name", ["oasis", pytest.param("scgan", marks=pytest.mark.long)])
def test_export_label_model_stablehlo_matches_generate_and_is_nan_for_invalid_label(name):
    model, labels = get_tiny_model(name), sample_label_maps(3)
    z = np.random.default_rng(0).standard_normal((3, 4, 3), np.float32)
    expected = model.generate(labels, z)
    labels[2, 0, 0] = 3
    actual = export_and_deserialize(model)({"labels": labels, "z": z})["image"]
    np.testing.assert_allclose(actual[:2], expected[:2], atol=1e-4)
    assert np.isnan(actual[2]).all()


def assert_same_tensors(actual, expected, ignored_key_part):
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert actual[key].shape == tensor.shape, key
        if ignored_key_part not in key:
            np.testing.assert_array_equal(np.asarray(actual[key]), tensor, key)


def test_main_round_trips_upstream_giraffe_hd_tensors_and_flags(tmp_path):
    state = reference.create_state_dict("giraffe_hd_compcar_64")
    args = reference.read_case("giraffe_hd_compcar_64")[0]["args"]
    save_as_float32(
        {"g_ema": state, "args": argparse.Namespace(**args), "cur_itr": 5}, tmp_path / "a.pt"
    )
    export.main(["--model=a.pt", "--out=b.pt"])
    actual = read_torch_file(tmp_path / "b.pt")
    assert_same_tensors(actual["g_ema"], state, ignored_key_part=".fc_view.")
    shared = args.keys() & actual["args"].keys()
    assert actual["cur_itr"] == 5 and len(shared) >= 21
    for flag in shared:
        assert actual["args"][flag] == pytest.approx(args[flag], abs=1e-6), flag
    with pytest.raises(ValueError, match=r"a\.pt is an input"):
        export.main(["--model=a.pt", "--out=a.pt", "--overwrite"])


def test_main_round_trips_upstream_oasis_tensors(tmp_path):
    state = reference.create_state_dict("oasis_generator")
    export.main(
        [f"--model={save_as_float32(state, tmp_path / 'a.pth')}", "--z_dim=6", "--out=best_EMA.pth"]
    )
    assert_same_tensors(
        read_torch_file(tmp_path / "best_EMA.pth"), state, ignored_key_part="num_batches"
    )


def test_to_state_dict_moves_coco_void_to_first_channel():
    generator_overrides = {"hidden": 128, "max_channels": 4096, "width": 1, "upsampling": "normal"}
    config = dataclasses.replace(
        create_tiny_config("oasis", generator=generator_overrides), classes=read_classes("coco")
    )
    variables = create_perturbed_variables(config)
    state = export_generator.to_state_dict(config, variables, 0)
    void = variables["params"]["stem"]["kernel"][:, :, -1]
    np.testing.assert_array_equal(state["fc.weight"][:, 3].transpose(1, 2, 0), void)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("demo", "differs in generator.feature_channels"),
        ("demo_sis", "no flag for this model's generator.hidden"),
        (ROOT / "models/camvid_spade_small.safetensors", "SPADE has no PyTorch export"),
        (ROOT / "models/afhq_cat_giraffe_small.safetensors", "GIRAFFE has no PyTorch export"),
    ],
)
def test_main_rejects_model_that_upstream_code_cannot_build(model, message):
    with pytest.raises(ValueError, match=message):
        export.main([f"--model={model}", "--out=a.pt"])
    assert not list(Path().iterdir())

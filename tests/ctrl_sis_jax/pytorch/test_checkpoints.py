"""Upstream PyTorch checkpoints: config inference, required overrides and fine-tuning."""

import dataclasses

import jax
import numpy as np
import pytest

import ctrl_sis_jax
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.pytorch import key_mapping
from ctrl_sis_jax.training import warm_start
from ctrl_sis_jax.training.trainer import Trainer
from gan_core.config.classes import Classes
from gan_core.config.schema import override_config
from tests.ctrl_sis_jax.cases import save_case_checkpoint
from tests.ctrl_sis_jax.tiny import sample_label_maps
from tests.support import reference

SPADE_OVERRIDES = {"instance_edges": False, "upsampling": "normal"}


@pytest.mark.parametrize(
    ("case", "input_channels", "class_name", "z_dim", "edges", "size", "upsampling"),
    [
        ("oasis_generator", 215, "wall", 64, False, (256, 256), "normal"),
        ("oasis_generator", 99, "ego vehicle", 64, False, (256, 512), "normal"),
        ("spade_generator", 184, "bicycle", 0, True, (256, 256), "normal"),
        ("spade_generator", 36, "ego vehicle", 0, True, (256, 512), "more"),
    ],
)
def test_load_recognizes_released_checkpoints_by_shape(
    case, input_channels, class_name, z_dim, edges, size, upsampling, tmp_path
):
    config = ctrl_sis_jax.load(save_case_checkpoint(tmp_path, case, input_channels)[0]).settings
    assert (config.classes.names[1], config.generator.z_dim) == (class_name, z_dim)
    assert (config.data.instance_edges, config.size, config.generator.upsampling) == (
        edges,
        size,
        upsampling,
    )


def test_load_moves_void_channel_of_coco_oasis(tmp_path):
    path, state = save_case_checkpoint(tmp_path, "oasis_generator", 247)
    model = ctrl_sis_jax.load(path)
    numbered = dataclasses.replace(model.settings, classes=Classes.from_count(183))
    upstream_model = Model(numbered, key_mapping.to_flax_variables(state))
    labels = sample_label_maps(1, values=(0, 78, 181, 255))
    expected = upstream_model.generate(np.where(labels == 255, 0, labels + 1))
    np.testing.assert_allclose(model.generate(labels), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "input_channels", "overrides", "message"),
    [
        ("oasis_generator", None, {}, "does not record its z_dim"),
        ("oasis_generator", None, {"z_dim": 13}, "z_dim=13 is not possible"),
        ("oasis_generator", None, {"z_dim": 6, "classes": 5}, "13 input channels"),
        ("spade_generator", None, {}, "instance_edges or upsampling"),
        ("spade_generator", 151, {"z_dim": 64}, "stock SPADE.*start_from"),
        ("scgan_generator", None, {}, "temperature"),
        ("spade_discriminator", None, {}, "not a generator"),
    ],
)
def test_load_rejects_missing_or_inconsistent_overrides(
    case, input_channels, overrides, message, tmp_path
):
    with pytest.raises(ValueError, match=message):
        ctrl_sis_jax.load(save_case_checkpoint(tmp_path, case, input_channels)[0], **overrides)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fc.weight": np.zeros((64, 256))}, "VAE"),
        ({"up_4.conv_0.bias": np.zeros(2)}, "most"),
        ({"up_0.conv_0.bias": np.zeros(5)}, r"block_3/conv_0/bias is \[5\]"),
        ({"conv_img.bias": np.full(3, np.nan)}, "not finite"),
        ({"head_0.conv_0.weight_v": np.zeros(7)}, "not a complete checkpoint"),
    ],
)
def test_load_rejects_unsupported_or_corrupt_checkpoint(changes, message, tmp_path):
    with pytest.raises(ValueError, match=f"weights.pth.*{message}"):
        ctrl_sis_jax.load(
            save_case_checkpoint(tmp_path, "spade_generator", **changes)[0], **SPADE_OVERRIDES
        )


def test_create_warm_start_preserves_images_when_adding_noise_input(tmp_path):
    path = save_case_checkpoint(tmp_path, "spade_generator", name="latest_net_G.pth")[0]
    discriminator_state = save_case_checkpoint(
        tmp_path, "spade_discriminator", name="latest_net_D.pth"
    )[1]
    changes = {"start_from": str(path), "generator": {"z_dim": 5}}
    config = override_config(ctrl_sis_jax.load(path, **SPADE_OVERRIDES).settings, changes)
    trainer = Trainer(config)
    warm_start_fn = warm_start.create_warm_start(
        config, warm_start.open_pretrained(config, str(path))
    )
    state = warm_start_fn(
        jax.tree.map(np.zeros_like, jax.eval_shape(trainer.init, jax.random.key(0)))
    )
    model, case = Model(config, state.model), reference.read_case("spade_generator")[1]
    np.testing.assert_allclose(
        2 * model.generate(case["label"], model.sample(count=2)) - 1, case["image"], atol=1e-4
    )
    bias = state.discriminator.params["scale_1_0"]["bias"]
    np.testing.assert_array_equal(bias, discriminator_state["discriminator_1.model0.0.bias"])
    with pytest.raises(ValueError, match="does not fit the data's 4 classes"):
        warm_start.open_pretrained(
            dataclasses.replace(config, classes=Classes.from_count(4)), str(path)
        )

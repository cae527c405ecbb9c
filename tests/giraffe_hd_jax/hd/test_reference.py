"""Comparisons of GIRAFFE HD with the upstream code, at the tolerance of each reference case."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from gan_core.config.schema import override_config
from giraffe_hd_jax import Model
from giraffe_hd_jax.common import losses
from giraffe_hd_jax.hd import pytorch_import
from giraffe_hd_jax.hd.discriminator import Discriminator
from giraffe_hd_jax.hd.generator import Generator
from giraffe_hd_jax.hd.trainer import Trainer
from giraffe_hd_jax.rendering import camera, volume
from giraffe_hd_jax.scene.config import GiraffeHdConfig
from tests.giraffe_hd_jax.cases import assert_close, get_case_scene
from tests.support.reference import create_state_dict, read_case

pytestmark = [pytest.mark.usefixtures("full_precision", "reference_platform")]


def load_generator(metadata, weights_name):
    state_dict = create_state_dict(weights_name)
    overrides = pytorch_import.infer_config_from_shapes(state_dict, None)
    config = override_config(pytorch_import.convert_args_to_config(metadata["args"]), overrides)
    return config, pytorch_import.convert_generator_state(state_dict, config)


def compute_grad_norms(grads, keys, map_key):
    flat = flatten_dict({"params": grads}, sep="/")
    return [np.linalg.norm(flat[map_key(key)]) if ".fc_view." not in key else 0 for key in keys]


@pytest.mark.parametrize("name", ["giraffe_hd_ffhq_64", "giraffe_hd_compcar_64"])
def test_render_outputs_and_mask_losses_match_upstream_at_64(name):
    metadata, case = read_case(name)
    config, variables = load_generator(metadata, name)
    scene = get_case_scene(case)
    output = Model(config, variables).render(scene, inject_index=metadata["inject_index"])
    assert_close(output.image * 2 - 1, case["image"], 2e-3)
    assert_close(output.foreground * 2 - 1, case["fg_image"], 2e-3)
    assert_close(output.background * 2 - 1, case["bg_image"], 2e-3)
    assert_close(np.arctanh(output.initial_foreground * 2 - 1), case["fg_initial"], 2e-3)
    assert_close(np.arctanh(output.residual_foreground * 2 - 1), case["fg_residual"], 2e-3)
    assert_close(output.mask, case["mask"], 2e-3)

    generator = Generator(config).bind(variables)
    assert_close(generator.object_mapping(scene.shape), case["w_shape_fg"], 1e-4)
    assert_close(generator.background_mapping(scene.background_appearance), case["w_app_bg"], 1e-4)

    @jax.jit
    def render_box(padding):
        rays = camera.transform_rays_to_object(
            camera.generate_camera_rays(scene, metadata["args"]["fov"], 16), scene
        )
        return volume.render_box_mask(rays, config.generator.object_field, padding, 64)

    assert_close(render_box(0.1), case["box"], 1e-5)
    assert_close(render_box(0.0), case["box_pad0"], 1e-5)
    terms = losses.compute_mask_losses(output.mask, render_box(0.1), metadata["min_ratio"])
    for term, upstream_term in [("box", "bbox"), ("coverage", "cvg"), ("binarisation", "bin")]:
        assert_close(terms[term], case[f"loss_{upstream_term}"], 1e-3)


def test_render_image_and_mask_match_upstream_at_256():
    metadata, case = read_case("giraffe_hd_ffhq_256")
    output = Model(*load_generator(metadata, "giraffe_hd_ffhq_256")).render(get_case_scene(case))
    stride = metadata["pixel_stride"]
    assert_close(output.image[:, ::stride, ::stride] * 2 - 1, case["image"], 5e-3)
    assert_close(output.mask[:, ::stride, ::stride], case["mask"], 5e-3)


def test_discriminator_logits_losses_and_gradients_match_upstream():
    metadata, case = read_case("giraffe_hd_discriminator_32")
    variables = pytorch_import.convert_discriminator_state(
        create_state_dict("giraffe_hd_discriminator_32")
    )

    def compute_logits(params, images):
        return Discriminator(GiraffeHdConfig(image_size=32)).apply({"params": params}, images)

    def logistic_loss_fn(params, real, fake):
        logits = compute_logits(params, real), compute_logits(params, fake)
        return losses.discriminator_loss(*logits), logits

    def r1_loss_fn(params, real):
        return losses.r1_penalty(functools.partial(compute_logits, params), real)

    inputs = variables["params"], case["real"], case["fake"]
    (loss, (real_logits, fake_logits)), logistic_grads = jax.jit(
        jax.value_and_grad(logistic_loss_fn, has_aux=True)
    )(*inputs)
    penalty, r1_grads = jax.jit(jax.value_and_grad(r1_loss_fn))(*inputs[:2])
    assert_close(real_logits, case["logits_real"][:, 0], 1e-4)
    assert_close(fake_logits, case["logits_fake"][:, 0], 1e-4)
    np.testing.assert_allclose([loss, penalty], [case["loss_logistic"], case["r1"]], rtol=1e-3)
    for grads, name in [(logistic_grads, "logistic"), (r1_grads, "r1")]:
        actual = compute_grad_norms(
            grads, metadata["grad_keys"], pytorch_import.map_discriminator_key
        )
        np.testing.assert_allclose(actual, case[f"grad_norms_{name}"], rtol=1e-3)


def test_compute_generator_objective_loss_and_gradients_match_upstream():
    name = "giraffe_hd_gradients_32"
    metadata, case = read_case(name)
    config, variables = load_generator(metadata, f"{name}/generator")
    scene = get_case_scene(case)
    loss_config = dataclasses.replace(config.loss, min_coverage=metadata["min_ratio"])
    trainer = Trainer(dataclasses.replace(config, loss=loss_config))
    state_dict = create_state_dict(f"{name}/discriminator")
    discriminator_params = pytorch_import.convert_discriminator_state(state_dict)["params"]
    window = volume.compute_window_length(config.generator.object_field, scene.scale)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def compute_grads(params, discriminator_params, scene, mask_weight):
        inputs = variables | {"params": params}
        output = Generator(config).apply(inputs, scene, metadata["inject_index"], window=window)
        total, terms = trainer.compute_generator_objective(
            (output.image, output.mask), discriminator_params, scene, 10_000
        )
        loss = mask_weight * total + (1 - mask_weight) * terms["generator"]
        return loss, (output, terms | {"total": total})

    for mask_weight, expected_key in [(1.0, "grad_norms"), (0.0, "grad_norms_adv")]:
        grads, (output, terms) = compute_grads(
            variables["params"], discriminator_params, scene, mask_weight
        )
        actual = compute_grad_norms(grads, metadata["grad_keys"], pytorch_import.map_generator_key)
        np.testing.assert_allclose(actual, case[expected_key], rtol=5e-2)
    assert_close(output.image, case["image"], 2e-3)
    assert_close(output.mask, case["mask"], 2e-3)
    np.testing.assert_allclose(
        [terms[term] for term in ("generator", "box", "coverage", "binarisation", "total")],
        [case[f"loss_{term}"] for term in ("adv", "bbox", "cvg", "bin", "total")],
        rtol=1e-3,
    )

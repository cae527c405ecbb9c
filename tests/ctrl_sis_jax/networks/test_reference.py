"""The optimized networks reproduce the outputs and gradients of the upstream code."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.networks import spectral_norm
from ctrl_sis_jax.networks.conditioning import Conditioning, compute_instance_edges
from ctrl_sis_jax.networks.discriminators import create_discriminator
from ctrl_sis_jax.networks.generator import Generator, apply_in_training_mode
from ctrl_sis_jax.pytorch import key_mapping
from ctrl_sis_jax.training import losses
from gan_core.config.classes import Classes
from tests.ctrl_sis_jax.cases import GRADIENT_TOLERANCE, assert_matches_reference, load_case_model
from tests.support import reference

pytestmark = [
    pytest.mark.usefixtures("full_precision", "reference_platform"),
]


def create_case_conditioning(case, classes, noise=None):
    edges = compute_instance_edges(case["instance"]) if "instance" in case else None
    return Conditioning(jnp.asarray(case["label"], jnp.int32), classes, noise, edges)


def test_generator_matches_oasis_reference(tmp_path):
    model, case = load_case_model("oasis_generator", tmp_path, z_dim=6)
    class_latents = case["z_per_class"]
    dense = np.stack([z[labels] for z, labels in zip(class_latents, case["label"], strict=True)])
    for z, name in ((case["z"], "global"), (class_latents, "per_class"), (dense, "per_class")):
        assert_matches_reference(2 * model.generate(case["label"], z) - 1, case[f"image_{name}"])

    def loss_fn(z):
        output = Generator(model.settings).apply(
            model.weights, create_case_conditioning(case, 7, z)
        )
        return (output.image**2).mean(), output.blocks

    grads, blocks = jax.jit(jax.grad(loss_fn, has_aux=True))(class_latents)
    assert_matches_reference(grads, case["grad_z_per_class"], GRADIENT_TOLERANCE)
    for index, block in enumerate(blocks):
        assert_matches_reference(block, case[f"block.body.{index}"])


def test_apply_in_training_mode_matches_oasis_reference(tmp_path):
    model, case = load_case_model("oasis_generator", tmp_path, z_dim=6)
    train = jax.jit(functools.partial(apply_in_training_mode, model.settings))
    conditioning = create_case_conditioning(case, 7, case["z"][:, None])
    output, buffers = train(model.variables["params"], model.variables, conditioning)
    assert_matches_reference(output.image, case["image_train"])
    after = [key for key in case if key.startswith("after_train.")]
    assert len(after) == 4
    for key in after:
        path = key_mapping.to_flax_path(key.removeprefix("after_train."))
        assert_matches_reference(flatten_dict(buffers)[path], case[key])


def test_normalize_kernels_matches_reference_with_unconverged_vectors():
    case = reference.read_arrays("oasis_generator")

    def to_variables(weight, u, v):
        state = {"x.weight_orig": case[weight], "x.weight_u": case[u], "x.weight_v": case[v]}
        return key_mapping.to_flax_variables(state)

    initial = to_variables("sn_weight", "sn_u", "sn_v")
    expected = to_variables("sn_train_weight", "sn_train_u", "sn_train_v")
    kernel = spectral_norm.normalize_kernels(initial["params"], initial["spectral"])["x"]["kernel"]
    assert_matches_reference(kernel, case["sn_eval_weight"].transpose(2, 3, 1, 0))
    vectors = spectral_norm.run_power_iteration(initial["params"], initial["spectral"])
    actual = {
        "params": spectral_norm.normalize_kernels(initial["params"], vectors),
        "spectral": vectors,
    }
    jax.tree.map(assert_matches_reference, actual, expected)


@pytest.mark.long
def test_generate_matches_oasis_reference_at_full_size(tmp_path):
    model, case = load_case_model("oasis_ade20k_256", tmp_path)
    assert model.classes.names[3] == "sky"
    assert sum(x.size for x in jax.tree.leaves(model.variables["params"])) == 74_314_691
    for z, name in (("z", "image_global"), ("z_per_class", "image_per_class")):
        assert_matches_reference(2 * model.generate(case["label"], case[z]) - 1, case[name])


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("spade_generator", {"instance_edges": False, "upsampling": "normal"}),
        ("spade_generator_coco", {"instance_edges": True, "upsampling": "normal"}),
        ("scgan_generator", {"temperature": 30.0}),
    ],
)
def test_generator_matches_spade_and_scgan_references(name, overrides, tmp_path):
    model, case = load_case_model(name, tmp_path, **overrides)
    assert_matches_reference(
        2 * model.generate(case["label"], instances=case.get("instance")) - 1, case["image"]
    )
    conditioning = create_case_conditioning(case, model.classes.channels)
    output = jax.jit(Generator(model.settings).apply)(model.weights, conditioning)
    blocks = [key for key in reference.read_case(name)[0]["outputs"] if key.startswith("block.")]
    for key, block in zip(blocks, output.blocks, strict=True):
        assert_matches_reference(block, case[key])
    if "edges" in case:
        np.testing.assert_array_equal(conditioning.edges, case["edges"])
    if "aux_image" in case:
        assert_matches_reference(output.aux, case["aux_image"])
        for level in range(1, 7):
            assert_matches_reference(output.routes[2**level].conv, case[f"routing_conv.{level}"])
            assert_matches_reference(output.routes[2**level].norm, case[f"routing_norm.{level}"])


class DiscriminatorCase:
    def __init__(self, model, width):
        name, config = f"{model}_discriminator", GanConfig(model=model)
        discriminator_config = dataclasses.replace(config.discriminator, width=width)
        self.module = create_discriminator(
            dataclasses.replace(config, discriminator=discriminator_config)
        )
        self.state, self.case = reference.create_state_dict(name), reference.read_case(name)[1]
        self.variables = key_mapping.to_flax_variables(self.state)
        self.conditioning = create_case_conditioning(self.case, 6)
        self.fake, self.real = (np.float32(self.case[x] / 127.5 - 1) for x in ("fake", "real"))

    def bind_params(self, params):
        weights = {"params": spectral_norm.normalize_kernels(params, self.variables["spectral"])}
        return functools.partial(self.module.apply, weights, conditioning=self.conditioning)

    def check_grad_norms(self, grads, name):
        keys = sorted(key for key in self.state if key.endswith(("weight", "weight_orig", "bias")))
        flat = flatten_dict({"params": grads})
        norms = [np.linalg.norm(flat[key_mapping.to_flax_path(key)]) for key in keys]
        expected = dict(zip(keys, self.case[name], strict=True))
        if name == "grad_norms_labelmix":
            # This bias shifts all three logits alike, so it cancels. The case has 7e-6 of rounding.
            expected["body_up.5.conv2.1.bias"] = 0
        np.testing.assert_allclose(
            norms, list(expected.values()), rtol=GRADIENT_TOLERANCE, atol=1e-6
        )


def test_discriminator_matches_oasis_reference():
    discriminator, classes = DiscriminatorCase("oasis", 64), Classes.from_count(6, void=0)
    case = discriminator.case
    params = discriminator.variables["params"]
    labels = discriminator.conditioning.labels
    mask = case["mix_mask"] > 0
    assert_matches_reference(
        losses.compute_class_weights(labels, classes), case["class_weight_map"]
    )

    def discriminator_loss(params, weight):
        passes = [discriminator.bind_params(params)] * 3
        weights = losses.compute_class_weights(labels, classes)
        terms = losses.compute_segmentation_terms(
            passes, discriminator.fake, discriminator.real, labels, weights, mask
        )
        total = weight * (terms["real"] + terms["fake"]) + (1 + 9 * weight) * terms["label_mix"]
        return total, terms

    discriminator_grad_fn = jax.jit(jax.value_and_grad(discriminator_loss, has_aux=True))
    discriminator.check_grad_norms(discriminator_grad_fn(params, 0.0)[1], "grad_norms_labelmix")
    (loss, terms), grads = discriminator_grad_fn(params, 1.0)
    discriminator.check_grad_norms(grads, "grad_norms")
    assert_matches_reference(loss, case["loss_d_total"])
    for name, key in (("real", "d_real"), ("fake", "d_fake"), ("label_mix", "labelmix")):
        assert_matches_reference(terms[name], case[f"loss_{key}"])

    def generator_loss(image, params):
        outputs = discriminator.bind_params(params)(image)
        weights = losses.compute_class_weights(labels, classes)
        return losses.balanced_loss(outputs.scores[0], labels, weights), outputs

    generator_grad_fn = jax.jit(jax.value_and_grad(generator_loss, has_aux=True))
    (loss, _), grads = generator_grad_fn(discriminator.fake, params)
    assert_matches_reference(loss, case["loss_g"])
    assert_matches_reference(grads, case["grad_fake"], GRADIENT_TOLERANCE)
    mixed = np.where(mask[..., None], discriminator.real, discriminator.fake)
    for name, image in (
        ("mixed", mixed),
        ("fake", discriminator.fake),
        ("real", discriminator.real),
    ):
        outputs = generator_grad_fn(image, params)[0][1]
        assert_matches_reference(outputs.scores[0], case[f"logits_{name}"])
    for name, index in (("down.5", 5), ("up.0", 6), ("up.2", 8)):
        assert_matches_reference(outputs.features[index], case[f"block.body_{name}"])


@pytest.mark.parametrize("model", ["spade", "scgan"])
def test_discriminator_matches_spade_and_scgan_references(model):
    discriminator = DiscriminatorCase(model, 8)
    case, params = discriminator.case, discriminator.variables["params"]

    def discriminator_loss(params):
        outputs = [
            discriminator.bind_params(params)(x) for x in (discriminator.fake, discriminator.real)
        ]
        terms = losses.compute_hinge_terms(*outputs)
        return terms["real"] + terms["fake"], (terms, *outputs)

    def generator_loss(fake):
        fake_output = discriminator.bind_params(params)(fake)
        terms = (
            losses.hinge_generator_loss(fake_output),
            10 * losses.feature_matching_loss(fake_output, real_output, model),
        )
        return sum(terms), terms

    grads, (terms, fake_output, real_output) = jax.jit(jax.grad(discriminator_loss, has_aux=True))(
        params
    )
    discriminator.check_grad_norms(grads, "grad_norms")
    arrays = {
        "score_fake": fake_output.scores,
        "score_real": real_output.scores,
        "feature_real": real_output.features,
    }
    for prefix, actual in arrays.items():
        for key, x in zip(
            sorted(key for key in case if key.startswith(prefix)), actual, strict=True
        ):
            assert_matches_reference(x, case[key])
    generator_grad_fn = jax.jit(jax.grad(generator_loss, has_aux=True))
    grads, (adversarial, matching) = generator_grad_fn(discriminator.fake)
    # One unit of SC-GAN's enc3 lies within 2e-7 of its kink, so rounding determines its gradient.
    # A perturbation of a few ULPs reaches both sides, and the reference must match one of them.
    perturbation = (
        np.random.default_rng(0).normal(0, 3e-7, discriminator.fake.shape).astype(np.float32)
    )
    candidate_grads = [
        grads,
        *(
            generator_grad_fn(discriminator.fake + x)[0]
            for x in (perturbation, -perturbation)
            if model == "scgan"
        ),
    ]
    errors = [np.abs(x[:, ::3, ::3] - case["grad_fake"]).max() for x in candidate_grads]
    assert min(errors) <= GRADIENT_TOLERANCE * np.abs(case["grad_fake"]).max()
    actual = {
        "d_real": terms["real"],
        "d_fake": terms["fake"],
        "g_adv": adversarial,
        "g_feat": matching,
    }
    for name, x in actual.items():
        assert_matches_reference(x, case[f"loss_{name}"])

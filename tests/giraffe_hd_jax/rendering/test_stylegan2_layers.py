import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jax.flatten_util import ravel_pytree

from giraffe_hd_jax.hd.generator import init_generator
from giraffe_hd_jax.rendering.styled_conv import (
    StyledConv,
    ToImage,
    apply_styled_convs,
    scale_shift_activate,
)
from tests.support.plain_ops import (
    apply_reference_fir,
    assert_matches_reference,
    reference_conv,
    sample_normal,
)
from tests.support.tiny import create_tiny_config, sample_variables_like


class TwoLayers(nn.Module):
    upsample: bool

    @nn.compact
    def __call__(self, x, style):
        layers = [StyledConv(6, True, self.upsample, name="a"), StyledConv(3, True, name="b")]
        first, second = apply_styled_convs(layers, x, [style] * 2, [None] * 2)
        return ToImage(3, 1.0, name="rgb")(first, style) + second.values


def apply_per_example_kernels(variables, x, style, upsample):
    """Compute `TwoLayers` on one example with explicit modulated kernels, as in StyleGAN2."""

    def modulate(params):
        modulation = style @ params["modulation"]["kernel"] / 3**0.5 + params["modulation"]["bias"]
        return params["kernel"] / np.prod(params["kernel"].shape[:-1]) ** 0.5 * modulation[:, None]

    def apply_layer(name, x, upsample):
        params = variables["params"][name]
        kernel = modulate(params)
        kernel /= jnp.sqrt((kernel**2).sum((0, 1, 2)) + 1e-8)
        if upsample:
            y = 4 * apply_reference_fir(
                reference_conv(x, kernel[::-1, ::-1], padding=(2, 2), spread=2), (1, 1)
            )
        else:
            y = reference_conv(x, kernel, padding=(1, 1))
        y += params["noise_strength"] * variables["noise"][name]["map"] + params["bias"]
        return 2**0.5 * jax.nn.leaky_relu(y, 0.2)

    hidden, rgb = apply_layer("a", x, upsample), variables["params"]["rgb"]
    return hidden @ modulate(rgb) + rgb["bias"] + apply_layer("b", hidden, False)


@pytest.mark.parametrize(
    ("upsample", "platform"), [(False, "cpu"), (True, "cpu"), (True, "cuda")], indirect=["platform"]
)
def test_apply_styled_convs_equals_one_modulated_kernel_per_example(upsample, platform):
    network, x, styles = TwoLayers(upsample), sample_normal(2, 4, 4, 5), sample_normal(2, 3)
    variables = sample_variables_like(jax.eval_shape(network.init, jax.random.key(0), x, styles))
    modulation = variables["params"]["b"]["modulation"]
    modulation["kernel"][:, :2], modulation["bias"][:2] = 0, (0, -1)  # Zero and negative scales.
    flat_params, unflatten = ravel_pytree(variables["params"])

    def apply_optimized(x, flat_params):
        return network.apply(variables | {"params": unflatten(flat_params)}, x, styles)

    def apply_reference(x, flat_params):
        inputs = variables | {"params": unflatten(flat_params)}
        with jax.numpy_rank_promotion("allow"):
            return jnp.concatenate(
                [apply_per_example_kernels(inputs, x[[i], :], styles[i], upsample) for i in (0, 1)]
            )

    assert_matches_reference(apply_optimized, apply_reference, x, flat_params)


@pytest.mark.parametrize("noise_shape", [(2, 3, 4, 1), (1, 3, 4, 1), (1, 1, 1, 1)])
def test_scale_shift_activate_has_the_gradients_of_its_formula(noise_shape):
    def apply_formula(x, scale, bias, noise, strength, output_scale):
        shifted = x * scale[:, None, None] + bias[None, None, None] + strength * noise
        return 2**0.5 * jax.nn.leaky_relu(shifted, 0.2) * output_scale[:, None, None]

    inputs = (
        sample_normal(2, 3, 4, 5),
        np.exp(sample_normal(2, 5)),
        sample_normal(5),
        sample_normal(*noise_shape),
        0.7,
    )
    actual, expected = (
        jax.jit(jax.grad(lambda inputs, op=op: jnp.sin(op(*inputs, sample_normal(2, 5))).sum()))(
            inputs
        )
        for op in (scale_shift_activate, apply_formula)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), actual, expected)


def test_init_generator_uses_standard_deviations_of_paper():
    config = create_tiny_config(
        generator={"code_size": 40, "channels": (32, 32), "object_field": {"width": 64}}
    )
    variables = jax.jit(init_generator, static_argnums=0)(config, jax.random.key(0))
    flat_variables = flatten_dict(jax.device_get(variables), sep="/")
    for name, expected_stddev in {
        "params/object_mapping/layer_0/kernel": 100,
        "params/object_field/block_0/kernel": 1 / (3 * 64) ** 0.5,
        "params/foreground_renderer/conv_1/kernel": 1,
        "noise/refine_renderer/conv_0/map": 1,
    }.items():
        assert flat_variables[name].std() == pytest.approx(expected_stddev, rel=0.1), name
    layer = variables["params"]["foreground_renderer"]["conv_1"]
    np.testing.assert_array_equal(layer["modulation"]["bias"], 1)
    assert not layer["bias"].any() and layer["noise_strength"] == 0

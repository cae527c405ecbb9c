"""Spectral normalization as pure functions of the weights. NumPy inputs give NumPy outputs.

A kernel is [..., rows, columns, inputs, outputs], where leading axes are separate experts. Its
vector u has one value per output, and its vector v one per row, column and input.
"""

import itertools
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from gan_core.types import Variables

Vector = Float[Array, "*experts length"]


def _to_matrix(kernel: Array) -> Float[Array, "*experts rest outputs"]:
    return kernel.reshape(*kernel.shape[:-4], -1, kernel.shape[-1])


def _compute_dot_products(
    left: list[Vector], right: list[Vector]
) -> list[Float[Array, "*experts"]]:
    """Return the dot product of each pair. All pairs share one reduction, so one GPU kernel."""
    products = [a * b for a, b in zip(left, right, strict=True)]
    xp = products[0].__array_namespace__()
    length = max(x.shape[-1] for x in products)
    rows = [x.reshape(-1, x.shape[-1]) for x in products]
    sums = xp.concatenate([xp.pad(x, ((0, 0), (0, length - x.shape[1]))) for x in rows]).sum(-1)
    ends = itertools.accumulate(map(len, rows))
    return [
        sums[end - len(x) : end].reshape(product.shape[:-1])
        for end, x, product in zip(ends, rows, products, strict=True)
    ]


def _normalize_vectors(vectors: list[Vector]) -> list[Vector]:
    squares = _compute_dot_products(vectors, vectors)
    return [x / (s[..., None] ** 0.5).clip(1e-12) for x, s in zip(vectors, squares, strict=True)]


def _multiply_u(kernel: Array, u: Vector) -> Vector:
    return (_to_matrix(kernel) @ u[..., None])[..., 0]


def _multiply_v(kernel: Array, v: Array) -> Vector:
    return (v.reshape(*kernel.shape[:-4], 1, -1) @ _to_matrix(kernel))[..., 0, :]


def _flatten_layers(vectors: Variables) -> dict[tuple[str, ...], dict[str, Any]]:
    return flatten_dict(vectors, is_leaf=lambda _, node: "u" in node)


@jax.default_matmul_precision("highest")
def run_power_iteration(params: Variables, vectors: Variables) -> Variables:
    """Return the "spectral" collection `vectors` after one power iteration, with no gradient."""
    flat = flatten_dict(jax.lax.stop_gradient(params))
    layers = _flatten_layers(vectors)
    kernels = [flat[*path, "kernel"] for path in layers]
    us = [layer["u"] for layer in layers.values()]
    vs = _normalize_vectors(list(map(_multiply_u, kernels, us)))
    us = _normalize_vectors(list(map(_multiply_v, kernels, vs)))
    return unflatten_dict(
        {
            path: {"u": u, "v": v.reshape(kernel.shape[:-1])}
            for path, kernel, u, v in zip(layers, kernels, us, vs, strict=True)
        }
    )


@jax.default_matmul_precision("highest")
def normalize_kernels(params: Variables, vectors: Variables) -> Variables:
    """Divide each kernel by the spectral norm that `vectors` estimate, without updating them."""
    flat = flatten_dict(params)
    layers = _flatten_layers(vectors)
    products = [_multiply_v(flat[*path, "kernel"], layer["v"]) for path, layer in layers.items()]
    norms = _compute_dot_products(products, [layer["u"] for layer in layers.values()])
    for path, norm in zip(layers, norms, strict=True):
        flat[*path, "kernel"] = flat[*path, "kernel"] / norm[..., None, None, None, None]
    return unflatten_dict(flat)

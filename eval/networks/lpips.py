"""LPIPS version 0.1 on VGG16: plain, masked, and averaged over all pairs of an image grid."""

import functools
from importlib import resources
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import linen as nn
from jaxtyping import Array, Float

from eval import preprocessing
from eval.networks.pretrained import PretrainedNetwork, Weights, read_weights
from eval.networks.vgg import VGG16, VGG16_GROUPS, Vgg
from gan_core.errors import require
from gan_core.runtime import batched_apply, jax_setup
from gan_core.types import FeatureMaps, Variables

MIN_IMAGE_SIZE = 16
_SHIFT, _SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)

Masks = Float[Array, "masks height width"]


class LpipsEmbedding(nn.Module):
    """Maps RGB images in [0, 1] to five feature maps, whose squared differences give LPIPS."""

    @nn.compact
    def __call__(self, images: FeatureMaps) -> list[FeatureMaps]:
        x = 2 * images - 1 - preprocessing.as_channel_constant(_SHIFT)
        x = x / preprocessing.as_channel_constant(_SCALE)
        feature_maps = []
        for index, features in enumerate(Vgg(VGG16_GROUPS, name="features")(x)):
            head = self.param(
                f"lin{index}.model.1.weight", nn.initializers.ones, (1, features.shape[-1], 1, 1)
            )
            # The lower bound, far below the epsilon, keeps the gradient finite at a zero vector.
            norm = jnp.sqrt(jnp.maximum((features**2).sum(axis=-1, keepdims=True), 1e-30))
            feature_maps.append(
                features * (1 / (norm + 1e-10)) * jnp.sqrt(head).reshape(1, 1, 1, -1)
            )
        return feature_maps


def _compute_masked_means(
    values: Float[Array, "#masks height width"], masks: Masks
) -> Float[Array, " masks"]:
    """Return the mean of `values` under each mask, or 0 if the resized mask is empty."""
    resized_masks = preprocessing.resize_nearest(masks, values.shape[1:])
    return (resized_masks * values).sum(axis=(1, 2)) / (resized_masks.sum(axis=(1, 2)) + 1e-6)


def compute_distances(
    embedding: LpipsEmbedding, variables: Variables, pairs: tuple[FeatureMaps, FeatureMaps, Masks]
) -> Array:
    """Return LPIPS, [batch], for `pairs` = (a, b, masks) with images in [0, 1].

    It is a pure function, so a jitted loss can call it.
    """
    a, b, masks = pairs
    feature_maps = embedding.bind(variables)(jnp.concatenate([a, b]))
    return compute_embedding_distances(
        [x[: len(a)] for x in feature_maps], [x[len(a) :] for x in feature_maps], masks
    )


def compute_embedding_distances(
    first: list[FeatureMaps], second: list[FeatureMaps], masks: Masks
) -> Array:
    """Return the masked LPIPS, [batch], between two outputs of `LpipsEmbedding`."""
    pairs = zip(first, second, strict=True)
    layer_distances = [_compute_masked_means(((x - y) ** 2).sum(-1), masks) for x, y in pairs]
    return jnp.stack(layer_distances).sum(0)


class GridMeans(NamedTuple):
    """The mean pairwise LPIPS per mask. An axis with one image has no pairs, and gives NaN."""

    within_rows: Float[np.ndarray, " masks"]
    within_columns: Float[np.ndarray, " masks"]


class Lpips(PretrainedNetwork):
    """The LPIPS perceptual distance."""

    def __call__(self, a: Any, b: Any, mask: Any = None, *, stretch: bool = False) -> np.ndarray:
        """Return the distance of each pair of images, as float32 [count].

        Args:
            a: Images of at least 16 pixels a side: uint8, floats in [0, 1], or files.
            b: Images of the same shape.
            mask: Values in [0, 1], [height, width] or [count, height, width]. Each layer is
                averaged over its own masked area, and an empty mask gives 0.
            stretch: Whether to rescale each image to span [0, 1] first, as Ctrl-SIS does.

        Raises:
            InputError: An image or the mask has an invalid shape, dtype or range.
        """
        first, second, masks = preprocessing.as_pairs(a, b, mask, MIN_IMAGE_SIZE)
        if stretch:
            first, second = (
                preprocessing.stretch_contrast(first),
                preprocessing.stretch_contrast(second),
            )
        batch, preprocess = (first, second, masks), preprocessing.upload_as_float32
        return self.apply_in_chunks(
            compute_distances, batch, 128 * masks[0].size, preprocess=preprocess
        )

    def all_pairs(self, grid: Any, masks: Any = None, *, stretch: bool = False) -> GridMeans:
        """Return the mean distance over all pairs within the rows and the columns of `grid`.

        Each image is embedded once: the mean over pairs is twice the unbiased variance, and one
        variance map serves every mask.

        Args:
            grid: Images, [rows, columns, height, width, 3]. A float32 JAX array stays on the
                accelerator.
            masks: Values in [0, 1], [height, width] or [masks, height, width]. Each applies to
                every image.
            stretch: Whether to rescale each image to span [0, 1] first.

        Raises:
            InputError: `grid` or `masks` has an invalid shape, dtype or range.
        """
        require(
            len(grid) > 0 and np.ndim(grid[0]) == 4,
            "grid must have shape [rows, columns, height, width, 3].",
        )
        rows = _split_grid(grid)
        require(len({row.shape for row in rows}) == 1, "The rows of a grid must have one shape.")
        preprocessing.check_size(rows[0], MIN_IMAGE_SIZE)
        masks = batched_apply.replicate_on_local_devices(
            preprocessing.as_masks(masks, None, rows[0].shape[1:3])
        )
        shapes = _embed.eval_shape(self.variables, rows[0])
        column_means = [jnp.zeros(shape.shape, device=self.sharding) for shape in shapes]
        sums = np.zeros((2, len(masks)))
        for index, row in enumerate(rows):
            images = preprocessing.stretch_contrast(row) if stretch else row
            column_means, row_sums = _get_jitted_add_row()(
                self.variables, column_means, images, masks, index
            )
            sums += np.asarray(row_sums)
        row_count, column_count = len(rows), len(rows[0])
        divisors = [
            row_count * (column_count - 1) or np.nan,
            column_count * (row_count - 1) or np.nan,
        ]
        return GridMeans(2 * sums[0] / divisors[0], 2 * sums[1] / divisors[1])


def _split_grid(grid: Any) -> list[Any]:
    """Return each row of `grid` as validated float32 RGB images."""
    is_on_accelerator = isinstance(grid, jax.Array) and batched_apply.has_separate_memory()
    if is_on_accelerator and grid.dtype == np.float32 and grid.shape[-1] == 3:
        return list(
            batched_apply.replicate_on_local_devices(preprocessing.clip_to_unit_range(grid))
        )
    return [preprocessing.as_images(row) for row in grid]


_embed = jax.jit(LpipsEmbedding().apply)  # Its shapes are traced once for each size.


def _add_row(
    variables: Variables,
    column_means: list[FeatureMaps],
    images: FeatureMaps,
    masks: Masks,
    index: int,
) -> tuple[list[FeatureMaps], Float[Array, "2 masks"]]:
    """Add row `index` of a grid to the running column means, by Welford's algorithm.

    Returns:
        The updated means, and per mask the squared deviations within the row and the increment of
        those within the columns.
    """
    with jax.default_matmul_precision("highest"):
        feature_maps = LpipsEmbedding().bind(variables)(images)
    sums, new_means = jnp.zeros((2, len(masks))), []
    for x, mean in zip(feature_maps, column_means, strict=True):
        # Sums of slices fuse into one pass, where a reduction would first store its operand.
        row_mean = sum(x) / len(x)
        within_row = jnp.sum(sum((example - row_mean) ** 2 for example in x), axis=-1)
        within_columns = jnp.sum(sum((a - b) ** 2 for a, b in zip(x, mean, strict=True)), axis=-1)
        within_columns *= index / (index + 1)
        sums += jnp.stack(
            [_compute_masked_means(values[None], masks) for values in (within_row, within_columns)]
        )
        new_means.append(mean + (x - mean) / (index + 1))
    return new_means, sums


@functools.cache
def _get_jitted_add_row() -> Any:
    return jax.jit(
        _add_row, donate_argnums=1, compiler_options=jax_setup.get_low_memory_compiler_options()
    )


def load_lpips(weights: Weights = None) -> Lpips:
    """Load LPIPS on VGG16.

    Args:
        weights: A .pth or .safetensors file with VGG16's `features.*`, and optionally linear heads
            that replace the bundled ones. By default, the upstream VGG16 is downloaded.

    Raises:
        InputError: The weights are unavailable, or have the wrong keys or shapes.
    """
    heads = resources.files("eval.networks").joinpath("lpips_heads.safetensors").read_bytes()
    weight_files = read_weights([VGG16], weights)
    weight_files = weight_files._replace(state=safetensors.numpy.load(heads) | weight_files.state)
    return Lpips("LPIPS 0.1, VGG16", LpipsEmbedding(), weight_files)

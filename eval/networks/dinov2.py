"""The DINOv2 feature extractor, at 224 × 224 pixels."""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax
from jaxtyping import Array, Float
from PIL import Image

from eval import preprocessing
from eval.networks.download import WeightSource
from eval.networks.feature_extractor import FeatureExtractor
from eval.networks.layers import Conv
from eval.networks.pretrained import Weights, read_weights
from gan_core import media
from gan_core.config.schema import check_choice
from gan_core.types import Variables

# The width, layer count and SHA-256 of each model size.
SIZES = {
    "small": (384, 12, "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"),
    "base": (768, 12, "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841"),
    "large": (1024, 24, "399fba97a95f22c36834418bc69373364a99af3a1153da1c0fb31db567c92e23"),
}
PATCH_SIZE = 14
PATCH_GRID_SIZE = 16
TRAINED_GRID_SIZE = 37  # of the position embeddings
HEAD_WIDTH = 64

Tokens = Float[Array, "batch tokens width"]


def _create_layer_norm(name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=1e-6, use_fast_variance=False, name=name)


def _create_bicubic_matrix(offset: float) -> Float[np.ndarray, "16 37"]:
    """Return PyTorch's bicubic resize of one axis as a matrix. JAX uses a different kernel."""
    centers = np.arange(PATCH_GRID_SIZE) + 0.5
    positions = centers * TRAINED_GRID_SIZE / (PATCH_GRID_SIZE + offset) - 0.5
    taps = np.floor(positions).astype(int)[:, None] + np.arange(-1, 3)
    t = abs(taps - positions[:, None])
    weights = np.where(t <= 1, 1.25 * t**3 - 2.25 * t**2 + 1, -0.75 * (t**3 - 5 * t**2 + 8 * t - 4))
    matrix = np.zeros((PATCH_GRID_SIZE, TRAINED_GRID_SIZE), np.float32)
    np.add.at(
        matrix, (np.arange(PATCH_GRID_SIZE)[:, None], taps.clip(0, TRAINED_GRID_SIZE - 1)), weights
    )
    return matrix


class TransformerLayer(nn.Module):
    @nn.compact
    def __call__(self, x: Tokens, output_count: int) -> Tokens:
        """Return the first `output_count` tokens. The others serve only as keys and values."""
        batch_size, _, width = x.shape

        def project_heads(name: str, tokens: Tokens) -> Float[Array, "batch heads tokens 64"]:
            projected = nn.Dense(width, name=f"attention.attention.{name}")(tokens)
            return projected.reshape(batch_size, -1, width // HEAD_WIDTH, HEAD_WIDTH).swapaxes(1, 2)

        def apply_layer_scale(number: int, residual: Tokens) -> Tokens:
            gain = self.param(f"layer_scale{number}.lambda1", nn.initializers.ones, (width,))
            return residual * gain[None, None]

        normalized = _create_layer_norm("norm1")(x)
        queries = project_heads("query", normalized[:, :output_count]) / 8  # sqrt(HEAD_WIDTH)
        logits = queries @ project_heads("key", normalized).swapaxes(2, 3)
        attended = nn.softmax(logits) @ project_heads("value", normalized)
        attended = attended.swapaxes(1, 2).reshape(batch_size, output_count, -1)
        attended = nn.Dense(width, name="attention.output.dense")(attended)
        x = x[:, :output_count] + apply_layer_scale(1, attended)
        hidden = nn.Dense(4 * width, name="mlp.fc1")(_create_layer_norm("norm2")(x))
        hidden *= 0.5 + 0.5 * lax.erf(hidden * 0.5**0.5)  # JAX's GELU uses the slower erfc.
        return x + apply_layer_scale(2, nn.Dense(width, name="mlp.fc2")(hidden))


class VisionTransformer(nn.Module):
    """DINOv2's vision transformer.

    Attributes:
        width: The token width.
        layer_count: The number of transformer layers.
        offset: Is added to the grid size when the position embeddings are resized. The upstream
            code uses 0.1, and the transformers library uses 0.
    """

    width: int
    layer_count: int
    offset: float = 0.1

    @nn.compact
    def __call__(self, pixels: Array, patches: bool = False) -> Array:
        """Return the class token of uint8 `pixels`, or with `patches` the grid of patch tokens."""
        width, zeros = self.width, nn.initializers.zeros
        project = Conv(
            width,
            PATCH_SIZE,
            PATCH_SIZE,
            valid=True,
            linear=True,
            name="embeddings.patch_embeddings.projection",
        )
        grid = project(preprocessing.normalize_imagenet(pixels / 255))
        class_token = self.param("embeddings.cls_token", zeros, (1, 1, width))
        positions = self.param(
            "embeddings.position_embeddings", zeros, (1, 1 + TRAINED_GRID_SIZE**2, width)
        )
        grid_positions = positions[0, 1:].reshape(TRAINED_GRID_SIZE, TRAINED_GRID_SIZE, -1)
        resize_matrix = _create_bicubic_matrix(self.offset)
        grid += jnp.einsum("ih,hwc,jw->ijc", resize_matrix, grid_positions, resize_matrix)[None]
        class_token = jnp.repeat(class_token + positions[:, :1], len(grid), axis=0)
        x = jnp.concatenate([class_token, grid.reshape(len(grid), -1, width)], axis=1)
        for index in range(self.layer_count):
            output_count = x.shape[1] if patches or index < self.layer_count - 1 else 1
            x = TransformerLayer(name=f"encoder.layer.{index}")(x, output_count)
        x = _create_layer_norm("layernorm")(x)
        return x[:, 1:].reshape(grid.shape) if patches else x[:, 0]


def _compute_patch_tokens(module: VisionTransformer, variables: Variables, pixels: Array) -> Array:
    return module.bind(variables)(pixels, patches=True)


class Dinov2(FeatureExtractor):
    """Extracts DINOv2's class token, or its patch tokens."""

    def prepare(self, image: np.ndarray) -> np.ndarray:
        """Quantize to uint8, then resize with Pillow's bicubic filter, without cropping."""
        pixels = media.quantize(image)
        side = PATCH_SIZE * PATCH_GRID_SIZE
        return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC))

    def embed_patches(self, prepared: np.ndarray) -> Float[np.ndarray, "count 16 16 width"]:
        """Return the patch tokens of a batch of images that `prepare` returned."""
        return self.apply_in_chunks(_compute_patch_tokens, prepared, self.activation_size)


def load_dinov2(weights: Weights = None, size: str = "small") -> Dinov2:
    """Load the DINOv2 feature extractor, which maps images to [count, width].

    Args:
        weights: A .pth or .safetensors file with the keys of the transformers library. By default,
            the upstream file is downloaded.
        size: "small", "base" or "large", whose widths are 384, 768 and 1024.

    Raises:
        InputError: `size` is unknown, or the weights are unavailable or do not match it.
    """
    check_choice("dinov2", size, tuple(SIZES))
    width, layer_count, sha256 = SIZES[size]
    weight_files = read_weights([WeightSource.from_hub(f"facebook/dinov2-{size}", sha256)], weights)
    network = Dinov2(f"DINOv2 {size}", VisionTransformer(width, layer_count), weight_files)
    network.width = width
    return network

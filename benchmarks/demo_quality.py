"""Compare a demo run's masks and control responses with the synthetic ground truth.

example:
  python -m benchmarks.demo_quality runs/demo
"""

import sys
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from giraffe_hd_jax import Model, adjust, load, synthetic_data
from giraffe_hd_jax.editing.factors import FACTORS

SCENES = 512
# The silhouette statistic that each control should change.
STATISTIC_BY_CONTROL = {"horizontal": "right", "vertical": "up", "depth": "area", "scale": "area"}


class Response(NamedTuple):
    """The change of a silhouette statistic across a control's trained range, in pixels."""

    actual: float
    expected: float
    sign_agreement: float  # the fraction of scenes in which the two have the same sign


def compute_mask_iou(model: Model) -> float:
    """Return the mean IoU of the model's mask with the truck's chroma-key mask."""
    output = model.render(model.sample(seed=1, count=SCENES), outputs=["image", "mask"])
    mask = output.mask[..., 0] > 0.5
    chroma_key_mask = synthetic_data.compute_chroma_key_mask(output.image)
    intersection = (mask & chroma_key_mask).sum(axis=(1, 2))
    union = (mask | chroma_key_mask).sum(axis=(1, 2))
    return float((intersection / np.maximum(union, 1)).mean())


def _compute_part_masks(
    images: Float[np.ndarray, "count size size 3"],
) -> Float[np.ndarray, "count pixels"]:
    """Return flattened masks of the blue cab and the bed, invariant to paint and background."""
    truck, blue = synthetic_data.compute_chroma_key_mask(images), images.argmax(axis=-1) == 2
    return np.stack([truck & blue, truck & ~blue], axis=-1).reshape(len(images), -1).astype("f4")


def compute_pose_correlation(model: Model) -> float:
    """Correlate the requested rotation with that of the nearest ground-truth image.

    It is the absolute value of Fisher and Lee's circular correlation, which needs no mean direction
    and is invariant to an offset.
    """
    scenes = model.sample(seed=1, count=SCENES)
    dataset = synthetic_data.generate_dataset(model.settings, 4096)
    reference_masks = _compute_part_masks(dataset.photos / 255)
    images = model.render(scenes, outputs=["image"]).image
    # The squared distances between masks, without the term that is constant per scene.
    distances = reference_masks.sum(axis=1) - 2 * _compute_part_masks(images) @ reference_masks.T
    nearest = distances.argmin(axis=1)
    angles = np.radians([scenes.rotation, dataset.scenes.rotation[nearest]])
    requested, observed = np.sin(angles[:, :, None] - angles[:, None])
    return float(
        abs((requested * observed).sum()) / np.sqrt((requested**2).sum() * (observed**2).sum())
    )


def _compute_statistic(
    masks: Bool[np.ndarray, "count size size"], statistic: str
) -> Float[np.ndarray, " count"]:
    rows, columns = np.indices(masks.shape[1:])
    area = masks.sum(axis=(1, 2))
    weights = {"area": area[:, None, None], "right": columns, "up": -rows}[statistic]
    return (masks * weights).sum(axis=(1, 2)) / np.maximum(area, 1)


def measure_response(model: Model, control: str) -> Response:
    """Move `control` across its trained range, in the model and in the ground-truth renderer."""
    scenes = model.sample(seed=1, count=SCENES)
    statistic = STATISTIC_BY_CONTROL[control]
    model_values, true_values = [], []
    for value in FACTORS[control].get_trained_range(model):
        adjusted = adjust(model, scenes, which=None, **{control: value})
        images = model.render(adjusted, outputs=["image"]).image
        model_values.append(
            _compute_statistic(synthetic_data.compute_chroma_key_mask(images), statistic)
        )
        true_masks = np.asarray(synthetic_data.render_scenes(model.settings, adjusted)[1])
        true_values.append(_compute_statistic(true_masks, statistic))
    actual = model_values[1] - model_values[0]
    expected = true_values[1] - true_values[0]
    return Response(actual.mean(), expected.mean(), (actual * expected > 0).mean())


if __name__ == "__main__":
    for run in sys.argv[1:] or sys.exit(__doc__):
        demo = load(run)
        mask_iou, pose_correlation = compute_mask_iou(demo), compute_pose_correlation(demo)
        print(f"{run}: mask IoU {mask_iou:.3f}, pose {pose_correlation:.3f}")
        for name, statistic_name in STATISTIC_BY_CONTROL.items():
            change, true_change, agreement = measure_response(demo, name)
            print(
                f"  {name}: {statistic_name} {change:+.2f}, truth {true_change:+.2f}, "
                f"{agreement:.1%} right"
            )

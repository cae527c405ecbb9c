"""Times `Model.render`, `launch.render` and the training step of GIRAFFE HD and GIRAFFE."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.job import GIRAFFE_HD_ARGS, Job, Result, create_command_result, measure
from giraffe_hd_jax import Scene, load
from giraffe_hd_jax.common.pytorch_names import to_elevation_degrees, to_rotation_degrees
from giraffe_hd_jax.giraffe import presets
from giraffe_hd_jax.hd import pytorch_import
from giraffe_hd_jax.loading.loader import parse_config


def scene_from_arrays(arrays: Sequence[np.ndarray], *, object_axis: bool = False) -> Scene:
    """Convert the upstream scene representation to a `Scene`.

    Args:
        arrays: Four latents, then u, v, radius, scale, translation, and rotation in turns.
        object_axis: Whether the object fields have an object axis after the batch, as in GIRAFFE.
    """
    fields: list[Any] = [np.asarray(array, np.float32) for array in arrays]
    shape, appearance, background_shape, background_appearance = fields[:4]
    u, v, radius = (array.reshape(-1) for array in fields[4:7])
    scale, translation, turns = fields[7:]
    batch_shape = turns.shape if object_axis else u.shape
    return Scene(
        shape=shape.reshape(*batch_shape, -1),
        appearance=appearance.reshape(*batch_shape, -1),
        background_shape=background_shape,
        background_appearance=background_appearance,
        rotation=to_rotation_degrees(turns.reshape(batch_shape)),
        azimuth=360 * u,
        elevation=to_elevation_degrees(v),
        distance=radius,
        translation=translation.reshape(*batch_shape, 3),
        scale=scale.reshape(*batch_shape, 3),
        background_rotation=0 * u,
        background_translation=0 * u[:, None].repeat(3, axis=1),
    )


def _time_rendering(job: Job) -> Result:
    """Time rendering from the peer's checkpoint, and compare with the peer's image."""
    model = load(job.checkpoint_file, preset="cars", precision=job.precision)

    def sample_scene(seed: int) -> Scene:
        scene = model.sample(seed, job.batch)
        return scene[0].replace(rotation=scene.rotation) if job.kind == "sweep" else scene

    def render_image(scene: Scene) -> np.ndarray:
        """The peer also fetches only the image, in float32."""
        return model.render(scene, outputs=["image"]).image

    result = measure(job, lambda seed: render_image(sample_scene(seed)))
    with np.load(job.peer_output_file) as peer:
        arrays, expected = [peer[f"scene_{i}"] for i in range(10)], peer["image"]
    scene = scene_from_arrays(arrays, object_axis=model.has_object_axis)
    difference = job.compute_image_difference(render_image(scene), np.moveaxis(expected, 1, -1))
    return result | {"difference": difference}


def _time_training_step(job: Job) -> Result:
    from benchmarks.ours.training import time_training
    from giraffe_hd_jax.training.trainers import create_trainer

    if job.model == "giraffe":
        values = presets.preset(f"cars_{job.size}").to_dict()
    else:
        values = dataclasses.asdict(pytorch_import.convert_args_to_config(GIRAFFE_HD_ARGS))
    trainer = create_trainer(parse_config(values | job.config_overrides))
    return time_training(job, trainer, lambda seed: job.sample_images(seed, job.batch))[0]


def run(job: Job) -> Result:
    if job.kind == "render_command":
        flags = [f"--model={job.checkpoint_file}", f"--count={job.batch}", "--seed={seed}"]
        return create_command_result(
            "render", *flags, f"--out={job.exchange_directory}/ours_{{seed}}"
        )
    return _time_training_step(job) if job.kind == "train" else _time_rendering(job)

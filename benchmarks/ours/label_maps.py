"""Times `Model.generate` and the training step, each from the peer's weights."""

import numpy as np
from PIL import Image

from benchmarks.job import Job, Result, create_command_result, measure
from benchmarks.ours.training import time_training
from ctrl_sis_jax import load
from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.loading import open_source
from ctrl_sis_jax.pytorch.import_generator import ImportOverrides
from ctrl_sis_jax.training import warm_start
from ctrl_sis_jax.training.trainer import Trainer
from eval.networks.vgg_loss import load_perceptual_network
from gan_core.config.schema import override_config


def _time_generation(job: Job, path: str) -> Result:
    model = load(path, precision=job.precision)
    result = measure(
        job,
        lambda inputs: model.generate(*inputs),
        lambda seed: (job.sample_label_maps(seed), model.sample(seed, job.batch)),
    )
    with np.load(job.peer_output_file) as peer:
        images = model.generate(job.sample_label_maps(1), peer["z"][:, : model.z_dim])
        expected = np.moveaxis(peer["image"] + 1, 1, -1) / 2
    return result | {"difference": job.compute_image_difference(images, expected)}


def _time_training_step(job: Job, path: str) -> Result:
    """If the peer's first step is deterministic, also compare its two losses with ours."""
    source, _ = open_source(path, ImportOverrides())
    config: GanConfig = override_config(source.settings, job.config_overrides)
    vgg = load_perceptual_network("vgg19", job.weights_file) if config.needs_vgg else None
    result, first_metrics = time_training(
        job,
        Trainer(config, vgg=vgg),
        job.sample_segmentation_batch,
        warm_start.create_warm_start(config, source),
    )
    expected = np.load(job.peer_output_file)["losses"]
    if not len(expected):
        return result
    actual = np.array([first_metrics["generator"], first_metrics["discriminator"]])
    return result | {"difference": float(np.abs(actual / expected - 1).max())}


def run(job: Job) -> Result:
    path = f"{job.exchange_directory}/latest_G.pth"
    if job.kind == "edit_command":
        Image.fromarray(job.sample_label_maps(0)[0].astype(np.uint8)).save(
            f"{job.exchange_directory}/map.png"
        )
        flags = [
            f"--model={path}",
            f"--labels={job.exchange_directory}/map.png",
            f"--count={job.batch}",
        ]
        return create_command_result(
            "edit", *flags, "--seed={seed}", f"--out={job.exchange_directory}/ours_{{seed}}/"
        )
    return (_time_generation if job.kind == "render" else _time_training_step)(job, path)

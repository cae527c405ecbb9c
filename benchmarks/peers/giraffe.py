"""The upstream GIRAFFE, with its configs and trainer. It also needs kornia, PyYAML and tqdm."""

import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from benchmarks.job import Job


def _import_upstream_package(checkout: str, device: str) -> Any:
    """Import im2scene.config, restoring removed library names and mocking unused imports."""
    filters: Any = importlib.import_module("kornia.filters")
    filters.filter2D = filters.filter2d
    unused = ["imageio", "lmdb", "torchvision", "torchvision.utils", "im2scene.inception"]
    sys.modules.update(dict.fromkeys(unused, mock.MagicMock()))
    sys.path.insert(0, checkout)
    config = importlib.import_module("im2scene.config")

    def from_euler(*arguments: Any) -> SimpleNamespace:
        return SimpleNamespace(as_dcm=Rotation.from_euler(*arguments).as_matrix)

    for name in ("camera", "giraffe.models.generator", "giraffe.models.bounding_box_generator"):
        vars(sys.modules[f"im2scene.{name}"])["Rot"] = SimpleNamespace(from_euler=from_euler)
    if device == "cpu":
        mock.patch("torch.Tensor.cuda", lambda tensor: tensor).start()
    return config


class Peer:
    def __init__(self, job: Job, device: str) -> None:
        config = _import_upstream_package(job.checkout, device)
        with contextlib.chdir(job.checkout):
            model_config = config.load_config(
                f"configs/{job.size}res/cars_{job.size}.yaml", "configs/default.yaml"
            )
        self.job, self.device = job, device
        self.model = config.get_model(model_config, device=device)

    def render_reference(self) -> tuple[list[Any], Any]:
        """Return one scene's arrays and its image in [0, 1], for comparison with our side."""
        generator = self.model.generator_test
        for weight in generator.parameters():
            weight *= 2  # Initial weights give an almost constant image, which is a weak check.
        latents = generator.get_latent_codes(1)
        scale, translation, rotation = generator.get_random_transformations(1)
        image = generator(
            1,
            latents,
            generator.get_camera(batch_size=1),
            (scale, translation, rotation),
            mode="val",
        )
        camera = [
            [np.mean(x)] for x in (generator.range_u, generator.range_v, generator.range_radius)
        ]
        turns = torch.atan2(rotation[..., 1, 0], rotation[..., 0, 0]) / (2 * math.pi)
        return [*latents, *camera, scale, translation, turns], image

    def create_checkpoint(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "it": 0, "loss_val_best": np.float64(9)}

    def render(self) -> Any:
        return self.model.generator_test(self.job.batch, mode="val")

    def create_train_step(self) -> Callable[[int], object]:
        job, model = self.job, self.model
        optimizers = [
            torch.optim.RMSprop(x.parameters(), 1e-4)
            for x in (model.generator, model.discriminator)
        ]
        training = importlib.import_module("im2scene.giraffe.training")
        trainer = training.Trainer(model, *optimizers, device=self.device)
        # The upstream default batch size is 32.
        trainer.generator.forward = functools.partial(model.generator.forward, job.batch)
        return lambda _: trainer.train_step({"image": torch.rand(job.batch, 3, job.size, job.size)})

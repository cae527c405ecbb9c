"""The upstream GIRAFFE HD. We supply the training loop, because its script needs CUDA."""

import argparse
import copy
import importlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from PIL import Image
from torch.nn.functional import softplus

from benchmarks.job import GIRAFFE_HD_ARGS, LOSS_WEIGHTS, R1_INTERVAL, Job


def _import_model(checkout: str, device: str) -> Any:
    sys.path.insert(0, checkout)
    if device == "cuda":
        return importlib.import_module("model")
    with mock.patch("torch.utils.cpp_extension.load"):  # Its CPU path needs no CUDA kernels.
        return importlib.import_module("model")


class Peer:
    def __init__(self, job: Job, device: str) -> None:
        self.job, self.device, self.module = job, device, _import_model(job.checkout, device)
        flags = dict(GIRAFFE_HD_ARGS)
        flags["resolution_vol"] = flags.pop("res_vol")
        self.generator = self.module.GIRAFFEHDGenerator(device=device, size=job.size, **flags)
        self.generator.to(device)

    def render_reference(self) -> tuple[list[Any], Any]:
        """Return one scene's arrays and its image in [0, 1], for comparison with our side."""
        scene = self.generator.get_rand_rep(1)
        return scene, self.render(scene) / 2 + 0.5

    def create_checkpoint(self) -> dict[str, Any]:
        return {"g_ema": self.generator.state_dict(), "args": argparse.Namespace(**GIRAFFE_HD_ARGS)}

    def render(self, scene: list[Any] | None = None) -> Any:
        scene = scene or self.generator.get_rand_rep(self.job.batch)
        index = 2 + 2 * (self.job.size >= 512)
        return self.generator.eval()(scene, inject_index=index, return_ids=[], mode="eval")[0]

    def write_images(self) -> None:
        """Render one image at a time, which is as fast on a CPU and needs less memory."""
        checkpoint = torch.load(self.job.checkpoint_file, weights_only=False)
        self.generator.load_state_dict(checkpoint["g_ema"])
        for index in range(self.job.batch):
            image = self.render(self.generator.get_rand_rep(1))[0].clamp(-1, 1) * 127.5 + 128
            Image.fromarray(image.permute(1, 2, 0).byte().cpu().numpy()).save(
                f"{self.job.exchange_directory}/{index}.png"
            )

    def create_train_step(self) -> Callable[[int], object]:
        discriminator = self.module.Discriminator(self.job.size).to(self.device)
        return _create_train_step(self.job, self.generator, discriminator, self.device)


def _create_train_step(
    job: Job, generator: Any, discriminator: Any, device: str
) -> Callable[[int], object]:
    ema_generator = copy.deepcopy(generator).requires_grad_(False)
    optimizers = {
        network: torch.optim.Adam(network.parameters(), 5e-4, (0.0, 0.99))
        for network in (generator, discriminator)
    }

    def apply_gradients(network: Any, loss: Any) -> float:
        loss.backward()
        optimizers[network].step()
        network.zero_grad()
        return loss.item()

    def step(index: int) -> None:
        real = torch.rand(job.batch, 3, job.size, job.size, device=device) * 2 - 1
        discriminator.requires_grad_(True)
        with torch.no_grad():
            fake = generator(generator.get_rand_rep(job.batch))[0]
        apply_gradients(
            discriminator,
            softplus(-discriminator(real)).mean() + softplus(discriminator(fake)).mean(),
        )
        if index % R1_INTERVAL == 0:
            logits = discriminator(real.requires_grad_()).sum()
            (gradients,) = torch.autograd.grad(logits, real, create_graph=True)
            apply_gradients(discriminator, 5 * R1_INTERVAL * gradients.square().sum() / job.batch)
        discriminator.requires_grad_(False)
        scene = generator.get_rand_rep(job.batch)
        fake, *_, mask = generator(scene, return_ids=[0, 5])
        terms = {
            "bbox": ((1 - generator.get_2Dbbox(scene)) * mask).mean(),
            "cvg": (0.3 - mask.mean()).relu(),
            "bin": torch.minimum(mask, 1 - mask).mean(),
        }
        penalties = sum(LOSS_WEIGHTS[name] * term for name, term in terms.items())
        apply_gradients(generator, softplus(-discriminator(fake)).mean() + penalties)
        for ema_param, param in zip(
            ema_generator.parameters(), generator.parameters(), strict=True
        ):
            ema_param.lerp_(param.detach(), 0.002216)

    return step

"""Times a checkout of the upstream OASIS, SPADE or SC-GAN with its ADE20K options.

It needs PyTorch, torchvision and PyYAML. VGG19 has random weights, which cost the same.
"""

import argparse
import collections.abc
import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torchvision
import yaml

from benchmarks.job import LABEL_CLASS_COUNT, Job, Result
from benchmarks.peers.device import CUDA, DEVICE, create_peer_command_result, measure

Batch = dict[str, Any]
_UNUSED_MODULES = ("matplotlib", "matplotlib.pyplot", "dill", "ptflops", "dominate", "easydict")


def _prepare_imports(job: Job) -> None:
    """Restore names that PyTorch has removed, and mock unused imports and downloads."""
    sys.modules.update(dict.fromkeys(_UNUSED_MODULES, mock.MagicMock()))
    sys.modules["torch._six"] = mock.Mock(container_abcs=collections.abc)
    sys.path[0] = job.checkout
    if job.model != "oasis":
        vgg = torchvision.models.vgg19()
        torch.save(vgg.features.state_dict(prefix="features."), job.weights_file)
        mock.patch("torchvision.models.vgg19", lambda **_: vgg).start()
    if not CUDA:
        mock.patch("torch.Tensor.cuda", lambda tensor: tensor).start()
        mock.patch("torch.nn.Module.cuda", lambda module: module).start()


def _sample_batch(job: Job, seed: int) -> Batch:
    labels = torch.from_numpy(job.sample_label_maps(seed))[:, None]
    image = torch.from_numpy(job.sample_images(seed, job.batch)).permute(0, 3, 1, 2) / 127.5 - 1
    return {"label": labels, "instance": labels, "image": image.contiguous()}


class Oasis:
    def __init__(self, job: Job) -> None:
        parser = importlib.import_module("config").add_all_arguments(
            argparse.ArgumentParser(), True
        )
        self.job, self.options = job, parser.parse_args([f"--gpu_ids={0 if CUDA else -1}"])
        phase = "train" if job.kind == "train" else "test"
        vars(self.options).update(phase=phase, no_EMA=phase == "test")
        vars(self.options).update(batch_size=job.batch, semantic_nc=LABEL_CLASS_COUNT)
        vars(self.options).update(contain_dontcare_label=True, crop_size=job.size, aspect_ratio=1)
        self.models_module = importlib.import_module("models.models")
        with mock.patch.object(self.models_module.OASIS_model, "load_checkpoints"):
            self.model = self.models_module.OASIS_model(self.options).cuda()
        names = ("G", "D") if phase == "train" else ("G",)
        self.networks = {name: getattr(self.model, f"net{name}") for name in names}

    def _enable_autocast(self) -> Any:
        return torch.autocast(DEVICE, torch.bfloat16, enabled=self.job.autocast)

    def generate(self, batch: Batch) -> Any:
        with self._enable_autocast():
            _, labels = self.models_module.preprocess_input(self.options, batch)
            return self.model.netG(labels).float()

    def create_train_step(self) -> Callable[[Batch], list[float]]:
        options = self.options
        model = self.models_module.put_on_multi_gpus(self.model, options)
        losses = importlib.import_module("models.losses").losses_computer(options)
        update_ema = importlib.import_module("utils.utils").update_EMA
        learning_rates = {"G": options.lr_g, "D": options.lr_d}
        optimizers = {
            name: torch.optim.Adam(
                self.networks[name].parameters(), learning_rates[name], (0.0, 0.999)
            )
            for name in learning_rates
        }

        def step(batch: Batch) -> list[float]:
            image, labels = self.models_module.preprocess_input(options, batch)
            for name, optimizer in optimizers.items():
                optimizer.zero_grad()
                with self._enable_autocast():
                    loss = model(image, labels, f"losses_{name}", losses)[0].mean()
                loss.backward()
                optimizer.step()
            update_ema(model, 1, None, options)
            return []  # Its random numbers differ from ours, so the losses are not comparable.

        return step


class Spade:
    """SPADE or SC-GAN, whose code has the same classes in differently named packages."""

    def __init__(self, job: Job) -> None:
        plural = "s" if job.model == "spade" else ""
        flags = [
            "--dataset_mode=ade20k",
            f"--gpu_ids={0 if CUDA else -1}",
            f"--batchSize={job.batch}",
        ]
        flags += [f"--checkpoints_dir={job.exchange_directory}", f"--crop_size={job.size}"]
        if job.model == "scgan":
            flags += ["--netG=scg", "--netD=fpse"]
        with mock.patch("sys.argv", ["train.py", *flags]):
            options = (
                importlib.import_module(f"option{plural}.train_options").TrainOptions().parse()
            )
        if job.model == "scgan":
            scgan_options = yaml.safe_load(
                Path(job.checkout, "config", "scgan_ade20k.yml").read_text()
            )
            vars(options).update(scgan_options)
        options.beta1 = float(options.beta1)
        trainer_module = importlib.import_module(f"trainer{plural}.pix2pix_trainer")
        self.job, self.upstream_trainer = job, trainer_module.Pix2PixTrainer(options)
        self.model = self.upstream_trainer.pix2pix_model_on_one_gpu
        self.networks = {"G": self.model.netG, "D": self.model.netD}

    def generate(self, batch: Batch) -> Any:
        return self.model(batch, mode="inference")

    def create_train_step(self) -> Callable[[Batch], list[float]]:
        def step(batch: Batch) -> list[float]:
            self.upstream_trainer.run_generator_one_step(batch)
            self.upstream_trainer.run_discriminator_one_step(batch)
            return [
                float(sum(x.values()))
                for x in (self.upstream_trainer.g_losses, self.upstream_trainer.d_losses)
            ]

        return step


@torch.no_grad()
def amplify_weights(networks: Iterable[Any], generate: Callable[[int], Any], gain: float) -> None:
    """Scale the weights by `gain`, and recalibrate the batch statistics with `generate`.

    Initial weights give an almost constant image, which is a weak check.
    """
    for network in networks:
        for name, weight in network.named_parameters():
            weight *= gain if name.endswith(".weight") else 1
        for module in network.modules():
            module.momentum = 1.0
    for seed in range(2):
        generate(seed)


@torch.inference_mode()
def _write_images(job: Job, peer: Any) -> None:
    peer.networks["G"].load_state_dict(torch.load(f"{job.exchange_directory}/latest_G.pth"))
    peer.model.eval().to(memory_format=torch.channels_last)
    for index in range(job.batch):
        image = peer.generate(_sample_batch(peer.job, 0))
        torchvision.utils.save_image(image / 2 + 0.5, f"{job.exchange_directory}/{index}.png")


def run(job: Job) -> Result:
    _prepare_imports(job)
    # A command generates one image at a time, which is as fast on a CPU and needs less memory.
    peer_job = job._replace(batch=1) if job.kind in ("edit_command", "write_images") else job
    peer = Oasis(peer_job) if job.model == "oasis" else Spade(peer_job)
    if job.kind == "write_images":
        _write_images(job, peer)
        return {}
    single_image_job = peer_job._replace(batch=1)
    amplify_weights(
        peer.networks.values(),
        lambda seed: peer.generate(_sample_batch(single_image_job, seed)),
        gain=25,
    )
    for name, network in peer.networks.items():
        torch.save(network.state_dict(), f"{job.exchange_directory}/latest_{name}.pth")
    if job.kind == "edit_command":
        return create_peer_command_result(job, "write_images")
    peer.model.to(memory_format=torch.channels_last)
    create_batch = functools.partial(_sample_batch, job)
    if job.kind == "train":
        step, losses = peer.create_train_step(), []
        result = measure(job, lambda batch: losses.append(step(batch)), create_batch)
        np.savez(job.peer_output_file, losses=losses[0])
        return result
    peer.model.eval()
    z, images = torch.randn(job.batch, 64, device=DEVICE), []
    with torch.inference_mode(), mock.patch("torch.randn", lambda *_, **__: z):
        result = measure(job, lambda x: images.append(peer.generate(x).cpu().numpy()), create_batch)
    np.savez(job.peer_output_file, image=images[0], z=z.cpu().numpy())
    return result

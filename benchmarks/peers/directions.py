"""Times a checkout of the upstream Ctrl-SIS with its ADE20K options. It also needs lpips."""

import argparse
import contextlib
import importlib
import itertools
import random
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.job import GRID_SIZE, LABEL_CLASS_COUNT, Job, Result
from benchmarks.peers.device import CUDA, DEVICE, measure
from benchmarks.peers.label_maps import amplify_weights
from benchmarks.peers.scores import create_lpips_network


def _to_one_hot(labels: np.ndarray) -> Any:
    indices = torch.from_numpy(labels).long().to(DEVICE)[:, None]
    zeros = torch.zeros(len(labels), LABEL_CLASS_COUNT, *labels.shape[1:], device=DEVICE)
    return zeros.scatter_(1, indices, 1.0)


def _create_generator(job: Job) -> Any:
    """Create the generator variant that also returns features, with the released OASIS options."""
    with mock.patch("oasis.models.models.OASIS_model", mock.MagicMock()):
        options = importlib.import_module("oasis_tools.load_oasis").load_model()[1]
    vars(options).update(crop_size=job.size, gpu_ids="0" if CUDA else "-1")
    network = importlib.import_module("oasis.models.transparent_generator").OASIS_Generator(options)
    network.to(DEVICE)
    amplify_weights(
        [network], lambda seed: network(_to_one_hot(job.sample_label_maps(seed)[:1])), gain=1
    )
    return network.eval().requires_grad_(False)


def _create_training_workload(
    job: Job, model: Any, options: argparse.Namespace
) -> Callable[[int], Any]:
    step = importlib.import_module("train").train_step
    # Upstream samples from a set, which raises TypeError since Python 3.11.
    mock.patch("random.sample", lambda choices, _: [random.choice(sorted(choices))]).start()
    optimizer = torch.optim.AdamW([model.learned_directions], options.lr)
    classes = torch.arange(LABEL_CLASS_COUNT, device=DEVICE)

    def run_step(seed: int) -> Any:
        z = torch.randn(2, job.batch, options.z_dim, device=DEVICE)
        labels = _to_one_hot(job.sample_label_maps(seed))
        return step(options, 0, *z, labels, model, optimizer, None, 0, classes)

    return run_step


def _create_local_metrics_workload(job: Job, model: Any) -> Callable[[int], Any]:
    """Return a workload for the local metrics, for which upstream has no loop.

    It generates each image once, and then runs LPIPS once per pair for both masks.
    """
    network, vectors = create_lpips_network(job), model.learned_directions

    def compute_distances(a: Any, b: Any, masks: Any) -> Any:
        distance_maps: list[Any] = []
        hooks = [
            x.register_forward_hook(lambda *io: distance_maps.append(io[2])) for x in network.lins
        ]
        network(a, b)
        for hook in hooks:
            hook.remove()
        resized_masks = (torch.nn.functional.interpolate(masks, x.shape[2:]) for x in distance_maps)
        return sum(
            (mask * x).sum((2, 3)) / (mask.sum((2, 3)) + 1e-6)
            for mask, x in zip(resized_masks, distance_maps, strict=True)
        )

    def measure_grid(seed: int) -> Any:
        labels = job.sample_label_maps(seed)[:1]
        class_index, one_hot = int(labels[0, 0, 0]), _to_one_hot(labels)
        mask = one_hot[:, class_index, None]
        z = np.random.default_rng([0, seed, 0]).standard_normal((GRID_SIZE, 64, 1, 1), np.float32)
        shifts = (
            7.9688 * torch.nn.functional.normalize(vectors[class_index])[..., None, None] * mask
        )
        repeated_labels = one_hot.expand(GRID_SIZE, -1, -1, -1)
        grid = torch.stack(
            [
                model.generator(repeated_labels, latent.to(DEVICE) + shifts)
                for latent in torch.from_numpy(z)
            ]
        )
        masks = torch.cat([mask, 1 - mask], 1)
        pairs = [*itertools.combinations(range(GRID_SIZE), 2)]
        rows, columns = (
            torch.cat([compute_distances(x[:, i], x[:, j], masks) for i, j in pairs]).mean(0)
            for x in (grid, grid.transpose(0, 1))
        )
        return torch.cat([rows, columns[:1]]).cpu().numpy()

    return measure_grid


def run(job: Job) -> Result:
    sys.modules.update(dict.fromkeys(("tensorboardX", "pandas", "visual"), mock.MagicMock()))
    sys.path[0] = job.checkout
    flags = ["--unit_norm", "--use_class_mask", f"--results_root_dir={job.exchange_directory}"]
    with contextlib.redirect_stdout(None), mock.patch("sys.argv", ["train.py", *flags]):
        options = importlib.import_module("get_config").get_args()
        option_names = ("use_class_mask", "unit_norm", "feature_name", "avg_l2_norm", "c")
        model = importlib.import_module("directionmodels").CombiModel(
            _create_generator(job),
            job.batch,
            **{name: getattr(options, name) for name in option_names},
        )
    torch.save(model.to(DEVICE).state_dict(), job.checkpoint_file)
    model.to(memory_format=torch.channels_last)
    if job.kind == "train":
        result = measure(job, _create_training_workload(job, model, options))
    else:
        with torch.inference_mode():
            workload, outputs = _create_local_metrics_workload(job, model), []
            result = measure(job, lambda seed: outputs.append(workload(seed)))
        np.savez(job.peer_output_file, scores=outputs[0])
    return result

"""Times GIRAFFE HD's LMDB preparation script, and its dataset in a multi-worker DataLoader."""

import importlib
import os
import subprocess
import sys

import numpy as np
import torch
from torchvision import transforms

from benchmarks.job import BATCHES_PER_CALL, Job, Result
from benchmarks.peers.device import CUDA, DEVICE, measure


def _get_preparation_command(job: Job, seed: object) -> list[str]:
    flags = [
        f"--out={job.exchange_directory}/lmdb_{seed}",
        f"--size={job.size}",
        f"--n_worker={os.cpu_count()}",
    ]
    return [
        sys.executable,
        f"{job.checkout}/prepare_data.py",
        *flags,
        job.get_image_directory(seed),
    ]


def run(job: Job) -> Result:
    if job.kind == "data_command":
        return {"command": _get_preparation_command(job, "{seed}")}
    job.write_image_files(0)
    subprocess.run(_get_preparation_command(job, 0), check=True)
    sys.path.insert(0, job.checkout)
    dataset = importlib.import_module("dataset").LMDBDataset(
        f"{job.exchange_directory}/lmdb_0", np.asarray, job.size
    )
    np.savez(job.peer_output_file, image=dataset[0] / 255)
    augmentations = [transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    dataset.transform = transforms.Compose(
        [*augmentations, transforms.Normalize(0.5, 0.5, inplace=True)]
    )
    loader = torch.utils.data.DataLoader(
        dataset,
        job.batch,
        sampler=torch.utils.data.RandomSampler(dataset, True, 10**9),
        num_workers=min(os.cpu_count() or 1, 16),
        pin_memory=CUDA,
    )
    batches = iter(loader)
    return measure(job, lambda _: [next(batches).to(DEVICE).shape for _ in range(BATCHES_PER_CALL)])

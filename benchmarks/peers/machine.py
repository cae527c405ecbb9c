"""Times one large matmul, as the machine's reference FLOP rate."""

import torch

from benchmarks.job import Job, Result
from benchmarks.peers.device import CUDA, DEVICE, measure


def run(job: Job) -> Result:
    side = job.size * (4 if CUDA else 1)
    a, b = torch.rand(2, side, side, device=DEVICE, dtype=getattr(torch, job.precision))
    return measure(job, lambda _: a @ b)

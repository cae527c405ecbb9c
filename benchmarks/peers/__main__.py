import importlib
import json
import multiprocessing

import torch

from benchmarks.job import Job
from benchmarks.peers.device import CUDA, DEVICE

job = Job.from_argv()
multiprocessing.set_start_method("fork")  # The upstream datasets cannot be pickled.
torch.manual_seed(0)
torch.backends.cudnn.benchmark = True
if job.precision == "bfloat16":  # Upstream has no mixed precision, so it gets TF32.
    torch.set_float32_matmul_precision("high")
result = importlib.import_module(f"benchmarks.peers.{job.module}").run(job)
if CUDA:
    result["gigabytes"] = torch.cuda.max_memory_allocated() / 1e9
print(json.dumps(result | {"version": f"PyTorch {torch.__version__}, {DEVICE}"}))

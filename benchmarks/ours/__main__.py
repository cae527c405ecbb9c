import importlib
import json

import jax

from benchmarks.job import Job
from gan_core.runtime import jax_setup

job = Job.from_argv()
if job.kind == "train":  # Configure the process as the training command does.
    jax_setup.configure_process()
result = importlib.import_module(f"benchmarks.ours.{job.module}").run(job)
device = jax.local_devices()[0]
if statistics := device.memory_stats():
    result["gigabytes"] = statistics["peak_bytes_in_use"] / 1e9
print(json.dumps(result | {"version": f"JAX {jax.__version__}, {device.device_kind}"}))

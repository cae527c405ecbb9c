"""Times our metrics through their Python interface, with the peer's weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

import eval as metrics
from benchmarks.job import Job, Result, create_command_result, measure

PAIR_METRICS: dict[str, Callable[..., Any]] = {
    "ms_ssim": metrics.ms_ssim,
    "frechet": metrics.frechet_distance,
    "kid": metrics.kernel_distance,
}
SEGMENTERS: dict[str, Callable[[str], Any]] = {
    "deeplabv3": metrics.load_deeplabv3,
    "upernet": lambda weights: metrics.load_upernet(weights, five_sizes=False),
    "deeplabv2": metrics.load_deeplabv2,
}


def _create_mbs_workload(job: Job) -> Callable[[int], Any]:
    import giraffe_hd_jax
    from giraffe_hd_jax.evaluation import compute_mbs

    model = giraffe_hd_jax.load(job.checkpoint_file)
    segmenter = metrics.load_deeplabv3(job.weights_file)
    return lambda seed: compute_mbs(model, job.batch, seed, segmenter, 15)


def _create_workload(job: Job) -> Callable[[Any], Any]:
    if job.kind == "mbs":
        return _create_mbs_workload(job)
    if job.kind in PAIR_METRICS:
        return lambda pair: PAIR_METRICS[job.kind](*pair)
    if job.kind.startswith("lpips"):
        lpips = metrics.load_lpips(job.weights_file)
        if job.kind == "lpips":
            return lambda pair: lpips(*pair)
        return lambda grid: np.ravel(lpips.all_pairs(grid))
    if job.kind in SEGMENTERS:
        return SEGMENTERS[job.kind](job.weights_file).segment
    return getattr(metrics, f"load_{job.kind}")(job.weights_file)


def run(job: Job) -> Result:
    if job.kind == "evaluate_command":
        dataset_flags = [
            f"--real={job.get_image_directory('{seed}')}/0",
            f"--fake={job.get_image_directory('{seed}')}/1",
        ]
        return create_command_result(
            "evaluate", *dataset_flags, "--metrics=fid", f"--weights=inception={job.weights_file}"
        )
    workload, outputs = _create_workload(job), []
    result = measure(job, lambda inputs: outputs.append(workload(inputs)), job.sample_metric_inputs)
    actual, expected = outputs[0], np.load(job.peer_output_file)["output"]
    if job.kind in SEGMENTERS:  # The fraction of pixels whose class differs.
        result["difference"] = float(np.mean(actual != expected))
    elif job.kind != "mbs":  # For MBS, each side samples different scenes.
        result["difference"] = float(np.abs(actual - expected).max() / np.abs(expected).max())
    return result

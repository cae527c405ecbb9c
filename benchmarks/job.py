"""The job description and timer that both sides of the speed benchmark share, framework-free."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.turns import Turn

# Timing stops once the calls total MAX_SECONDS, or MIN_SECONDS after `Job.repeats` calls.
MIN_SECONDS = 2
MAX_SECONDS = 15
MAX_CALLS = 50
BATCHES_PER_CALL = 10  # more than a data loader prefetches
R1_INTERVAL = 16
LABEL_CLASS_COUNT = 151  # ADE20K's
GRID_SIZE = 5  # images per side, for the all-pairs means
# GIRAFFE HD's flags for FFHQ. GIRAFFE is timed on its config for cars.
GIRAFFE_HD_ARGS = {
    "z_dim": 256,
    "z_dim_bg": 256,
    "res_vol": 16,
    "feat_dim": 256,
    "fov": 10,
    "range_u": [0.0, 0.0],
    "range_v": [0.4167, 0.5],
    "scale_range_min": [0.21] * 3,
    "scale_range_max": [0.21] * 3,
    "translation_range_min": [0.0] * 3,
    "translation_range_max": [0.0] * 3,
    "rotation_range": [0.40278, 0.59722],
    "bg_translation_range_min": [-0.2, -0.2, 0.0],
    "bg_translation_range_max": [0.2, 0.2, 0.0],
    "bg_rotation_range": [0.0, 0.0],
    "mix_prob": 0.8,
    "pos_share": False,
    "fg_gen_mask": False,
    "grf_use_mlp": True,
    "grf_use_z_app": False,
    "use_viewdirs": False,
}
LOSS_WEIGHTS = {"bbox": 14, "cvg": 14, "bin": 4}


Result = dict[str, Any]


class Job(NamedTuple):
    """One timed workload. It is passed to each side's process as a JSON list."""

    module: str  # the name of a module in both `ours` and `peers`
    model: str  # the key of the checkout that it needs, if any
    kind: str
    size: int
    batch: int
    repeats: int = 3
    precision: str = "float32"  # of our side
    checkout: str = ""
    exchange_directory: str = ""  # where the peer saves its weights, an input and its output
    autocast: bool = False  # the peer runs under PyTorch's bfloat16 autocast
    takes_turns: bool = False  # each side waits for its turn before it is timed

    @property
    def name(self) -> str:
        model_name = self.model if self.module in ("scenes", "label_maps", "directions") else ""
        prefix = model_name if self.has_peer else "start-up:"
        name = f"{prefix} {self.kind.replace('_', ' ')}".strip()
        return f"{name} (autocast)" if self.autocast else name

    @property
    def has_peer(self) -> bool:
        return self.module != "start_up"

    @property
    def config_overrides(self) -> dict[str, Any]:
        return {"image_size": self.size, "batch_size": self.batch, "precision": self.precision}

    def get_command(self, python: str, package: str) -> list[str]:
        """Return the command line that runs this job's side in `package`, "ours" or "peers"."""
        return [python, "-W", "ignore", "-m", f"benchmarks.{package}", json.dumps(self)]

    def get_turn(self, package: str) -> Turn:
        return Turn(f"{self.exchange_directory}/{package}")

    @property
    def checkpoint_file(self) -> str:
        return f"{self.exchange_directory}/peer.pt"

    @property
    def weights_file(self) -> str:
        return f"{self.exchange_directory}/weights.pth"

    @property
    def peer_output_file(self) -> str:
        return f"{self.exchange_directory}/peer.npz"

    def sample_images(self, seed: int, *batch_shape: int) -> np.ndarray:
        """Return random uint8 images, [*batch_shape, size, size, 3], identical on both sides."""
        return np.random.default_rng(seed).integers(
            0, 256, (*batch_shape, self.size, self.size, 3), np.uint8
        )

    def sample_label_maps(self, seed: int) -> np.ndarray:
        """Return int32 [batch, size, size]: 16-pixel patches, with up to 12 classes per map."""
        rng, patch_count = np.random.default_rng(seed), self.size // 16
        patch_labels = [
            rng.choice(rng.choice(LABEL_CLASS_COUNT, 12), (patch_count, patch_count))
            for _ in range(self.batch)
        ]
        return np.array(patch_labels, np.int32).repeat(16, axis=1).repeat(16, axis=2)

    def sample_segmentation_batch(self, seed: int) -> dict[str, np.ndarray]:
        return {
            "image": self.sample_images(seed, self.batch),
            "labels": self.sample_label_maps(seed),
        }

    def sample_metric_inputs(self, seed: int) -> Any:
        """Return the input of the metric that `kind` names."""
        if self.kind in ("frechet", "kid"):
            a, b = np.random.default_rng(seed).random((2, self.batch, self.size), np.float32)
            return a, 1.2 * b
        if self.kind in ("lpips", "ms_ssim"):
            a, b = self.sample_images(seed, 2, self.batch)
            return a, a // 2 + b // 2
        batch_shape = (GRID_SIZE, GRID_SIZE) if self.kind == "lpips_grid" else (self.batch,)
        return seed if self.kind == "mbs" else self.sample_images(seed, *batch_shape)

    def compute_image_difference(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Return the maximum absolute error, or the mean in bfloat16.

        Rounding to bfloat16 causes large errors in a few pixels at steep gradients.
        """
        errors = np.abs(actual - expected)
        return float(errors.max() if self.precision == "float32" else errors.mean())

    def get_image_directory(self, seed: object) -> str:
        return f"{self.exchange_directory}/photos_{seed}"

    @property
    def image_file_size(self) -> int:
        """The size of the image files that it reads, or 0. Datasets such as FFHQ have 1024."""
        if self.module == "data":
            return 1024
        return self.size if self.kind in ("evaluate_command", "main_command") else 0

    def write_image_files(self, seed: int) -> None:
        """Write JPEG files into subdirectories "0" and "1": smooth with noise, like real images."""
        rng, size = np.random.default_rng(seed), self.image_file_size
        if Path(self.get_image_directory(seed)).exists():
            return
        noise = rng.integers(0, 12, (size, size, 3), np.uint8)
        for index in range(self.batch):
            directory = Path(self.get_image_directory(seed), str(index % 2))
            directory.mkdir(parents=True, exist_ok=True)
            coarse = Image.fromarray(rng.integers(0, 244, (24, 24, 3), np.uint8))
            smooth = np.asarray(coarse.resize((size, size), Image.Resampling.BILINEAR))
            Image.fromarray(smooth + noise).save(directory / f"{index:05d}.jpg", quality=95)

    @classmethod
    def from_argv(cls) -> "Job":
        return cls(*json.loads(sys.argv[1]))


def create_command_result(name: str, *flags: str) -> Result:
    """Return a result that has a `launch` command timed. "{seed}" becomes the call's index."""
    return {"command": [sys.executable, "-m", f"launch.{name}", *flags]}


def get_peak_gigabytes(usage: resource.struct_rusage) -> float:
    """Return the peak resident memory, which macOS reports in bytes and Linux in KiB."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure(
    job: Job, work: Callable[[Any], object], create_inputs: Callable[[int], Any] = int
) -> Result:
    """Time `work(create_inputs(index))` after one warm-up call. No index is repeated.

    For GIRAFFE HD's training, the R1 step is amortized over 16 steps. With `job.takes_turns`, our
    side waits for its turn after the warm-up call, which compiles.

    Returns:
        The median "seconds", the duration of the "first" call, and the peak memory in "gigabytes".
    """

    def time_call(index: int) -> float:
        inputs = create_inputs(index)
        start = time.perf_counter()
        work(inputs)
        return time.perf_counter() - start

    first_seconds = time_call(1)
    times: list[float] = []
    if job.takes_turns:
        job.get_turn("ours").wait()
    for index in (x for x in range(2, MAX_CALLS) if x % R1_INTERVAL):
        times.append(time_call(index))
        if sum(times) > (MAX_SECONDS if len(times) < job.repeats else MIN_SECONDS):
            break
    median_seconds = statistics.median(times)
    if (job.model, job.kind) == ("giraffe_hd", "train"):
        if job.precision == "bfloat16":
            time_call(0)  # On a GPU, the peer's first R1 update searches for cuDNN algorithms.
        median_seconds += (time_call(R1_INTERVAL) - median_seconds) / R1_INTERVAL
    peak = get_peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF))
    return {"seconds": median_seconds, "first": first_seconds, "gigabytes": peak}

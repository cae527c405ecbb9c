"""Measure the time and peak memory of `launch.data` on datasets of increasing size.

example:
  python -m benchmarks.preparation afhq_cats_64.zip --counts 10000 100000
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from benchmarks.job import get_peak_gigabytes
from gan_core.data.images.image_reader import open_source, resolve_dataset_path


def _measure_command(dataset_path: Path, directory: Path) -> tuple[float, float]:
    """Return the seconds and the peak gigabytes of `launch.data` on `dataset_path`."""
    command = [
        sys.executable,
        "-m",
        "launch.data",
        str(dataset_path),
        "--size=64",
        f"--out={directory}/a.png",
    ]
    environment, start = os.environ | {"GAN_CONTROLS_CACHE": f"{directory}/cache"}, time.monotonic()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("launch.data failed.")
    return time.monotonic() - start, get_peak_gigabytes(usage)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a dataset, whose images are repeated under new names")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    flags = parser.parse_args()
    entries = itertools.islice(open_source(resolve_dataset_path(flags.photos), 64).entries(), 1000)
    originals = [(Path(name).suffix, read()) for name, read in entries]
    print("| Photos | From | Seconds | Peak GB |\n|---|---|---|---|")
    for count in flags.counts:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            with zipfile.ZipFile(directory / "photos.zip", "w") as archive:
                for index, (suffix, data) in zip(range(count), itertools.cycle(originals)):
                    archive.writestr(f"{index // 1000:04d}/{index:07d}{suffix}", data)
            shutil.unpack_archive(directory / "photos.zip", directory / "photos")
            for kind, dataset_path in (("A zip", "photos.zip"), ("A folder", "photos")):
                seconds, gigabytes = _measure_command(directory / dataset_path, directory)
                print(f"| {count:,} | {kind} | {seconds:.1f} | {gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    main()

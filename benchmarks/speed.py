"""Time our code and each peer in turn, on the same work, and check that their outputs agree.

examples:
  python -m benchmarks.speed --peers checkouts/* --peer_python=torch-env/bin/python --mode=quick
  python -m benchmarks.speed --peers checkouts/* --peer_python=torch-env/bin/python --mode=gpu
  python -m benchmarks.speed --peers OASIS --peer_python=torch-env/bin/python --only="oasis train"

It needs no network. A job is skipped if its checkout is not in --peers.
"""

import argparse
import math
import sys
from pathlib import Path

from benchmarks.catalogue import CHECKOUTS, MATMUL, MODES
from benchmarks.comparison import compare

GPU_MINUTES = 9.5


def main(argv: list[str] | None = None) -> None:
    repositories = ", ".join(checkout.repository for checkout in CHECKOUTS.values())
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_flag = parser.add_argument
    add_flag("--peers", type=Path, nargs="*", default=[], help=f"checkouts of {repositories}")
    add_flag("--peer_python", type=Path, default=sys.executable, help="an interpreter with PyTorch")
    add_flag("--mode", choices=MODES, default="full")
    add_flag("--only", default="", help="comma-separated substrings of job names")
    add_flag(
        "--precision",
        choices=("float32", "bfloat16"),
        help="of our side (default: bfloat16 on gpu)",
    )
    add_flag(
        "--repeats", type=int, default=3, help="timed calls; long jobs get fewer, short ones more"
    )
    add_flag("--minutes", type=float, help=f"total timeout (default: {GPU_MINUTES} on gpu)")
    flags = parser.parse_args(argv)

    checkouts = {"": ""}
    for path in flags.peers:
        names = [
            name for name, checkout in CHECKOUTS.items() if (path / checkout.marker_path).exists()
        ]
        if not names:
            parser.error(f"{path} is not a checkout of {repositories}")
        checkouts[names[0]] = str(path.absolute())
    patterns = flags.only.split(",")
    selected_jobs = [
        job for job in MODES[flags.mode] if any(pattern in job.name for pattern in patterns)
    ]
    if not selected_jobs:
        parser.error(f"no job of --mode={flags.mode} has {flags.only!r} in its name")
    for name in dict.fromkeys(job.model for job in selected_jobs if job.model not in checkouts):
        print(f"Skipping the jobs that need {CHECKOUTS[name].repository}.", file=sys.stderr)
    on_gpu = flags.mode == "gpu"
    precision = flags.precision or ("bfloat16" if on_gpu else "float32")
    jobs = [job for job in selected_jobs if job.model in checkouts]
    if any(job.has_peer for job in jobs):
        jobs.insert(0, MATMUL)
    jobs = [
        job._replace(checkout=checkouts[job.model], repeats=flags.repeats, precision=precision)
        for job in jobs
    ]
    minutes = flags.minutes or (GPU_MINUTES if on_gpu else math.inf)
    if failures := compare(jobs, flags.peer_python.absolute(), 60 * minutes, concurrent=on_gpu):
        sys.exit("\n".join(["", *failures]))


if __name__ == "__main__":
    main()

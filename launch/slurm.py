"""Submit a run to Slurm. It saves a checkpoint before the time limit, and requeues itself.

examples:
  python -m launch.slurm --nodes=2 --gpus=8 --time=24:00:00 -- \\
      --config=configs/ffhq.py --config.data.path=/data/ffhq.zip --workdir=/scratch/ffhq
  python -m launch.slurm --print --module=evaluate -- --model=/scratch/ffhq --metrics=fid
  python -m launch.slurm --nodes=2 --gpus=8 --time=00:15:00 --module=check

The nodes use this Python and this directory, so both must be on a shared file system.
"""

import sys

from launch.cli import command, remote_command

WARNING_SECONDS = 300

# Slurm signals only the script. It requeues only after that signal, so scancel stays final.
_SCRIPT = """\
trap 'warned=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" {line} &
task=$!
wait $task
status=$?
if [ -n "$warned" ]; then
  wait $task
  status=$?
  [ $status -ne {saved} ] || scontrol requeue "$SLURM_JOB_ID"
fi
exit $status"""


def main(argv: list[str] | None = None) -> None:
    parser = command.Parser("slurm", __doc__)
    add_flag = parser.add_argument
    add_flag("--name", default="gan-controls", help="the job name")
    add_flag("--nodes", type=command.parse_positive_int, default=1)
    add_flag("--gpus", type=int, default=1, help="per node, with one process each; or 0")
    add_flag(
        "--cpus",
        type=command.parse_positive_int,
        default=8,
        help="per process (default: %(default)s)",
    )
    add_flag("--time", default="24:00:00", help="until the job requeues (default: %(default)s)")
    add_flag(
        "--sbatch", action="append", default=[], metavar="FLAG", help="as in --sbatch=--qos=long"
    )
    flags = remote_command.parse(parser, argv)
    if not flags.arguments and flags.module != "check":
        parser.error(f"give the flags of launch.{flags.module} after --")
    if flags.gpus < 0:
        parser.error(f"--gpus={flags.gpus} must be at least 0")
    for argument in flags.sbatch:
        if not argument.startswith("-"):
            parser.error(
                f"--sbatch={argument} must be one complete flag, as in --sbatch=--partition=gpu"
            )

    tasks_per_node = max(flags.gpus, 1)
    host_command = remote_command.build_host_command(
        sys.executable, flags, distributed=flags.nodes * tasks_per_node > 1
    )
    gpu_flags = [f"--gpus-per-node={flags.gpus}"] if flags.gpus > 0 else []
    remote_command.call(
        flags,
        "sbatch",
        f"--job-name={flags.name}",
        f"--nodes={flags.nodes}",
        f"--ntasks={flags.nodes * tasks_per_node}",
        f"--ntasks-per-node={tasks_per_node}",
        *gpu_flags,
        f"--cpus-per-task={flags.cpus}",
        f"--time={flags.time}",
        f"--signal=B:USR1@{WARNING_SECONDS}",
        "--requeue",
        "--open-mode=append",
        *flags.sbatch,
        f"--wrap={_SCRIPT.format(line=host_command, saved=command.INTERRUPTED)}",
    )


if __name__ == "__main__":
    command.run(main)

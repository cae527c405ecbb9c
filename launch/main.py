"""Train a model. Rerun the same command to resume the run.

examples:
  python -m launch.main --config=configs/demo.py
  python -m launch.main --config=configs/afhq_cat.py:small --config.data.path=afhq/train/cat
  python -m launch.main --config=configs/ffhq.py:1024 --config.data.path=ffhq.zip --dry_run
  python -m launch.main --config=configs/photos.py --config.data.path=dogs --config.start_from=a.pt
  python -m launch.main --config=configs/oasis.py:small --config.data.path=camvid.zip

--config.NAME=VALUE overrides a config key, as in --config.batch_size=32.
"""

import importlib
import sys

from launch.cli import command, model_flags


def main(argv: list[str] | None = None) -> None:
    parser = command.Parser("main", __doc__)
    parser.add_argument("--config", required=True, help="a preset, with an optional :variant")
    parser.add_argument("--workdir", help="the run directory (default: runs/<preset>)")
    parser.add_argument(
        "--dry_run", action="store_true", help="validate config and data, print sizes and memory"
    )
    parser.add_argument(
        "--allow_changed_data", action="store_true", help="continue a run on data that has changed"
    )
    parser.add_argument(
        "--profile", action="store_true", help="trace 16 steps into the run's profile/"
    )
    command.add_host_flags(parser)
    flags, overrides = parser.parse_known_args(argv)

    from gan_core.checkpoint.run_directory import RunDirectory
    from gan_core.config.schema import check_choice
    from gan_core.runtime import distributed, sharding
    from gan_core.storage.paths import as_path
    from launch.cli.config_flags import read_config

    preset_name, values = read_config(flags.config, overrides)
    model_name = str(values.get("model", "giraffe_hd"))
    check_choice("model", model_name, tuple(model_flags.PACKAGES))
    run = RunDirectory(as_path(flags.workdir or f"runs/{preset_name}"))
    run.check_directory(model_name)
    command.start_runtime(parser, flags)

    from gan_core.training import dry_run, loop
    from gan_core.training.job import TrainingRequest

    request = TrainingRequest(
        preset_name,
        lambda inherited: read_config(flags.config, overrides, inherited)[1],
        run,
        flags.dry_run,
    )
    job_module = importlib.import_module(f"{model_flags.PACKAGES[model_name]}.job")
    job = job_module.create_training_job(request)
    config, dataset = job.trainer.settings, job.dataset
    if dataset.corrupt_files:
        print(f"{len(dataset.corrupt_files):,} corrupt files are skipped. launch.data lists them.")
    if flags.dry_run:
        run.check_data(dataset, allow_changes=flags.allow_changed_data)
        mesh = sharding.create_training_mesh(config)
        dry_run.print_report(job.trainer, mesh)
        return
    final_step = loop.train(
        job.trainer,
        dataset,
        run,
        job.warm_start,
        job.evaluator,
        flags.profile,
        allow_changed_data=flags.allow_changed_data,
    )
    if final_step < config.total_steps:
        print(f"Stopped, and saved in {run.path}. The same command resumes.")
        sys.exit(command.INTERRUPTED)
    print(f"Done. {distributed.run_on_primary(job.finalize)}")


if __name__ == "__main__":
    command.run(main)

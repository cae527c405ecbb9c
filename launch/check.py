"""Check this machine's devices, offline: numerics, speed, memory and checkpoints.

examples:
  python -m launch.check
  python -m launch.check --out=check.json
  python -m launch.check --models=giraffe_hd,oasis
  python -m launch.check --distributed

It exits with a nonzero status and names the cause if a check fails.
"""

import argparse
import time

from launch.cli import command, model_flags


def _parse_model_names(text: str) -> list[str]:
    names = list(
        dict.fromkeys(command.normalize_name(name) for name in text.split(",") if name.strip())
    )
    if not names or not set(names) <= set(model_flags.PACKAGES):
        raise argparse.ArgumentTypeError(
            f"{text!r} must list some of {', '.join(model_flags.PACKAGES)}"
        )
    return names


def main(argv: list[str] | None = None) -> None:
    start_time = time.perf_counter()
    parser = command.Parser("check", __doc__)
    add_flag = parser.add_argument
    add_flag(
        "--models",
        type=_parse_model_names,
        default=list(model_flags.PACKAGES),
        help=f"comma-separated (default: {','.join(model_flags.PACKAGES)})",
    )
    add_flag("--out", help="a .json for the report, which is also written on failure")
    command.add_overwrite_flag(parser)
    command.add_host_flags(parser)
    flags = parser.parse_args(argv)

    from gan_core.errors import InputError, require
    from gan_core.outputs.output_files import check_output_file
    from gan_core.runtime import distributed
    from launch.self_check import environment, runner
    from launch.self_check.report import Report, format_summary

    output_path = None
    if flags.out is not None:
        output_path = check_output_file(flags.out, (".json",), overwrite=flags.overwrite)
    report = Report(environment.get_versions())
    try:
        environment.enable_cpu_backend()
        try:
            command.start_runtime(parser, flags)
        except RuntimeError as error:
            raise InputError(f"JAX did not start: {error}\n{environment.STARTUP_HINT}") from error
        runner.run_checks(report, flags.models)
    except BaseException as error:  # An interrupted check must not be recorded as passed.
        report.failures.append(f"{type(error).__name__}: {error}")
        raise
    finally:
        report.total_seconds = time.perf_counter() - start_time
        if output_path and distributed.is_primary():
            report.write(output_path)
            print(f"Wrote {output_path}")
    if report.memory:
        print(format_summary(report))
    require(not report.failures, "\n  ".join(["The check failed.", *report.failures]))
    print(f"All checks passed in {report.total_seconds:.0f} s.")


if __name__ == "__main__":
    command.run(main)

"""Flag parsing, runtime startup and error reporting for all commands."""

import argparse
import errno
import gc
import math
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from absl import logging

# Exit statuses.
INTERRUPTED = 130
OUT_OF_MEMORY = 3

BOOLEAN_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

# By module: the flags that lower a command's memory. A training step has its own advice.
_MEMORY_FLAGS = {
    "launch.main": "--config.batch_size or --config.image_size",
    "launch.data": "--size",
    "launch.render": "--count, --steps or --zoom",
    "launch.edit": "--size or --count",
    "launch.evaluate": "--count, --pairs or --codes",
    "launch.tables": "--config.batch_size, --count or --codes",
    "launch.invert": "--starts",
    "launch.mesh": "--resolution",
}


class Parser(argparse.ArgumentParser):
    """The argument parser of `python -m launch.NAME`, which reports an error in one line."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(
            prog=f"python -m launch.{name}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See {self.prog} --help.\n")


def parse_positive_int(text: str) -> int:
    """Parse a decimal integer that is at least 1, as an argparse `type`."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be an integer of at least 1")
    return int(text)


def parse_finite_float(text: str) -> float:
    """Parse a finite number, which may have a degree sign or a Unicode minus sign."""
    try:
        value = float(text.strip().removesuffix("°").replace("−", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} must be a number, as in -0.5")
    return value


def normalize_name(text: str) -> str:
    """Convert a name to snake case, such as Background-Rotation to background_rotation."""
    return text.strip().lower().replace("-", "_").replace(" ", "_")


def parse_size(text: str) -> tuple[int, int]:
    """Parse a square's side or WIDTHxHEIGHT, and return (height, width)."""
    sides = [
        parse_positive_int(side.strip()) for side in text.lower().replace("×", "x").split("x", 1)
    ]
    return sides[-1], sides[0]


def parse_bool(text: str) -> bool:
    """Parse one of `BOOLEAN_VALUES`, ignoring case."""
    word = normalize_name(text)
    if word not in BOOLEAN_VALUES:
        raise argparse.ArgumentTypeError(f"{text!r} must be true or false")
    return BOOLEAN_VALUES[word]


def get_explicit_flags(flags: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the flags in `names` that are not None, so that the callee's defaults apply."""
    return {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}


def add_host_flags(parser: Parser) -> None:
    """Add the multi-host flags that `start_runtime` reads."""
    add_flag = parser.add_argument_group(
        "multiple hosts, each of which runs this command"
    ).add_argument
    add_flag("--distributed", action="store_true", help="on a TPU pod, or under Slurm or Open MPI")
    add_flag("--coordinator", metavar="ADDRESS:PORT", help="otherwise: the primary host's address")
    add_flag("--hosts", type=parse_positive_int, help="with --coordinator: the number of hosts")
    add_flag("--host", type=int, help="with --coordinator: this host's index, from 0")


def start_runtime(parser: Parser, flags: argparse.Namespace) -> None:
    """Initialize the distributed runtime if `flags` request it, and configure JAX.

    Args:
        parser: Reports inconsistent multi-host flags, and exits with status 2.
        flags: The parsed flags, including those of `add_host_flags`.
    """
    from gan_core.runtime import distributed, jax_setup

    manual_options = (flags.coordinator, flags.hosts, flags.host)
    if manual_options.count(None) not in (0, 3):
        parser.error("--coordinator, --hosts and --host must be set together")
    if flags.coordinator is not None:
        if not (flags.coordinator.rpartition(":")[2].isdecimal() and ":" in flags.coordinator):
            parser.error(f"--coordinator={flags.coordinator} needs a port, as in 10.0.0.1:8476")
        if not 0 <= flags.host < flags.hosts:
            parser.error(f"--host={flags.host} must be between 0 and {flags.hosts - 1}")
    if flags.distributed or flags.coordinator:
        distributed.initialize(*manual_options)
    jax_setup.configure_process()


def add_overwrite_flag(parser: Parser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace any file of the given name; in a directory, only this command's own output",
    )


def get_input_files(flags: argparse.Namespace, *names: str) -> list[str]:
    """Return the existing files that the flags `names` refer to.

    A value that is a seed, a preset's name or a directory is skipped, and a scene's ":ROW" removed.
    """
    from gan_core.storage.paths import as_path

    values = get_explicit_flags(flags, *names).values()
    paths = (re.sub(r"(?i)(?<=\.json):\d+$", "", value.strip()) for value in values)
    return [path for path in paths if as_path(path).is_file()]


def compute_request_key(flags: argparse.Namespace, content_digest: str = "") -> str:
    """Return a key that is equal for equal flags, other than --out and --overwrite, and digest."""
    from gan_core.storage.paths import compute_cache_key

    values = {key: value for key, value in vars(flags).items() if key not in ("out", "overwrite")}
    return compute_cache_key((sorted(values.items()), content_digest))


def _handle_unraisable(event: Any) -> None:
    """Suppress the errors from reads that were still pending when a checkpoint failed to load."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _get_memory_advice(main: Callable[[], None]) -> str:
    """Return the out-of-memory advice for the command whose entry point is `main`."""
    # Under `python -m`, only the spec has the module's real name.
    spec = getattr(sys.modules.get(main.__module__), "__spec__", None)
    advice = "Stop other processes that use the memory, or use a machine with more."
    if spec and spec.name in _MEMORY_FLAGS:
        return f"Lower {_MEMORY_FLAGS[spec.name]}. {advice}"
    return advice


def run(main: Callable[[], None]) -> None:
    """Run a command's `main`, and convert expected errors to a message and an exit status.

    The status is `INTERRUPTED` after Ctrl-C, `OUT_OF_MEMORY` after a failed allocation, and 1 after
    an `InputError` or `OSError`. Any other exception propagates with its traceback.
    """
    # Library logs are noise for a command's user, and library errors are also raised.
    logging.set_verbosity(logging.FATAL)
    sys.unraisablehook = _handle_unraisable
    gc.set_threshold(100_000)  # Importing and tracing make many objects, and little garbage.
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        _report_error(error, _get_memory_advice(main))


def _report_error(error: Exception, memory_advice: str) -> NoReturn:
    """Report an expected error without a traceback, and raise any other again."""
    from gan_core.errors import InputError, OutOfMemoryError, translate_out_of_memory

    try:
        with translate_out_of_memory(memory_advice):
            raise error
    except OutOfMemoryError as memory_error:
        print(f"Error: {memory_error}", file=sys.stderr)
        from gan_core.runtime import distributed

        distributed.exit_process(OUT_OF_MEMORY)
    except (InputError, OSError):
        is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        hint = "\nFree disk space, then rerun the command." if is_disk_full else ""
        sys.exit(f"Error: {error}{hint}")

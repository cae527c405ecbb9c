"""Support for the TPU and Slurm launchers: the hosts' command line, and local subprocesses."""

import argparse
import shlex
import shutil
import subprocess
import sys

from launch.cli import command

MODULES = ("main", "evaluate", "tables", "check")


def parse(parser: command.Parser, argv: list[str] | None) -> argparse.Namespace:
    """Add --module and --print, and parse `argv`. Anything after -- is stored in `arguments`."""
    parser.add_argument(
        "--module", choices=MODULES, default="main", help="the command that the hosts run"
    )
    parser.add_argument(
        "--print", action="store_true", help="print the commands without running them"
    )
    arguments = sys.argv[1:] if argv is None else argv
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    flags = parser.parse_args(arguments[:separator_index])
    flags.arguments = arguments[separator_index + 1 :]
    return flags


def get_flag_value(flag: str, arguments: list[str]) -> str:
    """Return the value of `flag` as the remote command will parse it, or "" if it is absent."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", nargs="?")
    return parser.parse_known_args(arguments)[0].value or ""


def build_host_command(python: str, flags: argparse.Namespace, *, distributed: bool = True) -> str:
    """Return the shell command that each host runs, with every argument quoted."""
    host_flags = ["--distributed"] if distributed else []
    return shlex.join([python, "-m", f"launch.{flags.module}", *host_flags, *flags.arguments])


def call(flags: argparse.Namespace, *words: str, quiet: bool = False) -> str:
    """Run the command `words` without a shell, or only print it if --print is set.

    Returns:
        The captured standard output if `quiet` is true, and otherwise "".

    Raises:
        FileNotFoundError: If the program is not installed.
        ChildProcessError: If it exits with a nonzero status.
    """
    if flags.print:
        print(shlex.join(words))
        return ""
    if not shutil.which(words[0]):
        raise FileNotFoundError(f"{words[0]} is not installed here. --print shows the commands.")
    result = subprocess.run(
        words, stdout=subprocess.PIPE if quiet else None, text=True, check=False
    )
    if result.returncode:
        raise ChildProcessError(f"{' '.join(words[:5])} failed with status {result.returncode}.")
    return result.stdout or ""

"""Install the tested versions into .venv, then run one task. Only Python is required.

python3 quickstart.py studio
python3 quickstart.py demo
python3 quickstart.py test
python3 quickstart.py setup

Further arguments are passed to the task.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
# Colab has 3.13. No 3.15 yet: array-record, grain and others have no build for it.
VERSIONS = ((ROOT / ".python-version").read_text().strip(), "3.13")
TASKS = {
    "studio": ["-m", "launch.app"],
    "demo": ["-m", "launch.main", "--config=configs/demo.py"],
    "test": ["-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"],
    "setup": ["-c", "print('Ready. Run: source .venv/bin/activate')"],
}


def check_platform() -> None:
    """Exit with the reason on a platform for which a dependency has no wheel."""
    if platform.system() == "Windows":
        sys.exit(
            "gan-controls needs WSL on Windows, because array-record has no Windows build. "
            "Run `wsl --install`, then run this command in the Linux shell."
        )
    if platform.system() == "Darwin" and platform.machine() == "x86_64":
        sys.exit(
            "gan-controls cannot be installed on an Intel Mac, because JAX has no build for it. "
            "Use Linux or Colab. On Apple silicon, use an arm64 Python instead of this x86_64 one."
        )


def is_supported(python: str) -> bool:
    """Return whether the executable `python` exists and has one of `VERSIONS`."""
    if not shutil.which(python):
        return False
    version_output = subprocess.run([python, "--version"], capture_output=True, text=True).stdout
    return version_output.startswith(tuple(f"Python {version}." for version in VERSIONS))


def find_interpreter() -> str:
    """Return the interpreter of an existing .venv, else the running one, else one on the PATH."""
    requirement = f"gan-controls needs Python {' or '.join(VERSIONS)}"
    if Path(PYTHON).exists():
        if not is_supported(PYTHON):
            sys.exit(
                f"{requirement}, and {VENV} has another version. Delete that directory and retry."
            )
        return PYTHON
    for python in (sys.executable, *(f"python{version}" for version in VERSIONS)):
        if is_supported(python):
            return python
    sys.exit(
        f"{requirement}. Put one on the PATH, for example with: uv python install {VERSIONS[0]}"
    )


def install_requirements() -> None:
    """Create .venv and install the project, unless the requirements are unchanged."""
    requirements = b"".join(
        (ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")
    )
    marker_path = VENV / ("installed-" + hashlib.sha256(requirements).hexdigest()[:16])
    if marker_path.exists():
        return
    python = find_interpreter()
    print("Installing into .venv. The first time, this takes a few minutes.", flush=True)
    pip_command = [
        PYTHON,
        "-m",
        "pip",
        "install",
        "--quiet",
        "-c",
        "constraints.txt",
        "-e",
        ".[dev]",
    ]
    if not sys.dont_write_bytecode:
        pip_command.append("--no-compile")  # Few of the modules are ever imported.
    for command in ([python, "-m", "venv", str(VENV)], pip_command):
        if subprocess.call(command):
            sys.exit("The installation failed; the cause is above.")
    for old_marker in VENV.glob("installed-*"):
        old_marker.unlink()
    marker_path.touch()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    check_platform()
    os.chdir(ROOT)
    install_requirements()
    os.execv(PYTHON, [PYTHON, *TASKS[sys.argv[1]], *sys.argv[2:]])


if __name__ == "__main__":
    main()

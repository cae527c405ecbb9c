"""A barrier that lets benchmark processes start concurrently, and then be timed one at a time."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

POLL_SECONDS = 0.05


def wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(POLL_SECONDS)


class Turn:
    """One process's barrier, kept as two files that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._requested, self._granted = Path(f"{prefix}.requested"), Path(f"{prefix}.granted")

    def wait(self) -> None:
        """In the timed process: report that it is ready, and block until `grant` is called."""
        self._requested.touch()
        wait_until(lambda: self._granted.exists() or not self._requested.exists())
        if not self._granted.exists():
            sys.exit("The benchmark was interrupted, and its directory removed.")

    def is_requested(self) -> bool:
        return self._requested.exists()

    def grant(self) -> None:
        self._granted.touch()

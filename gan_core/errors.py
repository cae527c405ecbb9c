"""The errors that commands report without a traceback: invalid input, and out of memory."""

import contextlib
import difflib
import errno
import re
import textwrap
from collections.abc import Iterable, Iterator

_OUT_OF_MEMORY_PREFIX = "Out of memory: "
# XLA's status code does not identify these. A failed autotuning or an asynchronous dispatch is
# INTERNAL or UNKNOWN, and a failed transfer to a device can be a plain ValueError.
_ALLOCATION_FAILURE = re.compile(
    r"out.of.memory|CU(DNN|BLAS)_STATUS_\w*ALLOC\w*_FAILED|std::bad_alloc"
    r"|RESOURCE_EXHAUSTED.*(failed to|attempting to|error) (allocat|reserve)",
    re.IGNORECASE,
)
# Only from JAX: storage libraries report a full disk or a quota with the same status code.
_RESOURCE_EXHAUSTED = re.compile(r"RESOURCE_EXHAUSTED(?!: Shared memory)")


class InputError(ValueError):
    """Invalid input or config. The message states the cause and a fix."""


class OutOfMemoryError(InputError):
    """Host or device memory is insufficient. The message gives the cause, then the advice."""

    @classmethod
    def from_cause(cls, cause: str, advice: str) -> "OutOfMemoryError":
        """Return an error whose message has `cause` on its first line, followed by `advice`."""
        return cls(f"{_OUT_OF_MEMORY_PREFIX}{cause}\n{advice}")


def _get_allocation_failure(error: BaseException) -> str | None:
    """Return the part of `error`'s own message that reports a failed allocation, if any."""
    message = str(error)
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return message or "the host could not allocate memory"
    if isinstance(error, InputError) or not isinstance(error, RuntimeError | ValueError):
        return None
    patterns = [_ALLOCATION_FAILURE]
    if type(error).__name__ == "JaxRuntimeError":  # Importing JAX would slow down every --help.
        patterns.insert(0, _RESOURCE_EXHAUSTED)
    for pattern in patterns:
        if match := pattern.search(message):
            return message[match.start() :].partition("\n")[0]
    return None


def find_allocation_failure(error: BaseException) -> str | None:
    """Return a one-line cause if `error`, or an exception that it wraps, is a failed allocation."""
    visited: list[BaseException] = []
    current: BaseException | None = error
    while current is not None and current not in visited:
        if cause := _get_allocation_failure(current):
            return textwrap.shorten(cause, 300, placeholder=" …")
        visited.append(current)
        current = current.__cause__ or current.__context__
    return None


@contextlib.contextmanager
def translate_out_of_memory(advice: str) -> Iterator[None]:
    """Raise `OutOfMemoryError` with `advice` in place of any failed allocation.

    An `OutOfMemoryError` from an inner scope keeps its own, more specific advice.
    """
    try:
        yield
    except OutOfMemoryError:
        raise
    except Exception as error:
        is_input_error = isinstance(error, InputError)
        if is_input_error and str(error).startswith(_OUT_OF_MEMORY_PREFIX):
            # Another process raised it, and sent only the message.
            raise OutOfMemoryError(str(error)) from None
        if (cause := find_allocation_failure(error)) is None:
            raise
        if is_input_error:  # A reader wrapped it, and its message names the file.
            cause += f"\nIt caused this error: {error}"
        raise OutOfMemoryError.from_cause(cause, advice) from error


def require(condition: bool, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true."""
    if not condition:
        raise InputError(message)


@contextlib.contextmanager
def add_error_context(prefix: str, suffix: str = "") -> Iterator[None]:
    """Add context, such as a file name, to the message of an `InputError` from the block.

    An `OutOfMemoryError` propagates unchanged.

    Args:
        prefix: Text that precedes the message, separated from it by a space.
        suffix: Text that is appended to the message, without a separator.
    """
    try:
        yield
    except OutOfMemoryError:
        raise
    except InputError as error:
        raise InputError(f"{prefix} {error}{suffix}") from None


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the `choices` closest to `name`, or all if none is close."""
    choices = list(choices)
    if matches := difflib.get_close_matches(name.lower(), choices, n=3, cutoff=0.7):
        return f"Did you mean {' or '.join(matches)}?"
    return f"Choose from: {', '.join(choices)}."

"""Measure host-device transfers, and run an accelerator's transfer code on a CPU."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pytest

from gan_core.runtime import batched_apply


@dataclasses.dataclass
class TransferBytes:
    fetched: int = 0  # by `jax.device_get`
    uploaded: int = 0  # by `jax.device_put`


def _count_bytes(tree: Any, array_type: type) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, array_type))


@contextlib.contextmanager
def measure_transfers(*, separate_memory: bool = True) -> Iterator[TransferBytes]:
    """Count the bytes of explicit transfers. With `separate_memory`, no padding is fetched."""
    totals, device_get, device_put = TransferBytes(), jax.device_get, jax.device_put

    def fetch(tree: Any) -> Any:
        totals.fetched += _count_bytes(tree, jax.Array)
        return device_get(tree)

    def upload(tree: Any, *arguments: Any, **options: Any) -> Any:
        totals.uploaded += _count_bytes(tree, np.ndarray)
        return device_put(tree, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "device_get", fetch)
        patch.setattr(jax, "device_put", upload)
        patch.setattr(batched_apply, "has_separate_memory", lambda: separate_memory)
        patch.setattr(batched_apply, "MIN_TRIMMED_BYTES", 1)
        yield totals


@contextlib.contextmanager
def record_compilations(caplog: pytest.LogCaptureFixture) -> Iterator[list[str]]:
    """Yield a list that, on exit, has the log message of each program that was compiled."""
    messages: list[str] = []
    caplog.clear()
    with jax.log_compiles():
        yield messages
    messages += [message for message in caplog.messages if message.startswith("Compiling")]

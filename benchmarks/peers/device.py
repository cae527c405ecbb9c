"""The peers' device, and the timing and FLOP counting of their calls."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks import job as timing
from benchmarks.job import Job, Result

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"


class _FlopCounter(TorchDispatchMode):
    """Counts FLOPs. PyTorch's counter also tracks modules, which fails on a gradient penalty."""

    flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, formula = kwargs or {}, flop_registry.get(op._overloadpacket)
        if formula is None and op.namespace == "aten":
            with self:  # In inference mode, ops such as conv2d arrive undecomposed.
                if (out := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return out
        out = op(*args, **kwargs)
        self.flops += formula(*args, **kwargs, out_val=out) if formula else 0
        return out


def measure(
    job: Job, work: Callable[[Any], Any], create_inputs: Callable[[int], Any] = int
) -> Result:
    """Time `work` as `benchmarks.job.measure` does, and count the FLOPs of the warm-up call.

    A peer waits for its turn before that call, so that cuDNN selects algorithms on an idle GPU.
    """
    if job.takes_turns:
        job.get_turn("peers").wait()
    counters: list[_FlopCounter] = []

    def run_synchronously(inputs: Any) -> Any:
        if not counters:
            with _FlopCounter() as counter:
                counters.append(counter)
                return run_synchronously(inputs)
        output = work(inputs)
        if CUDA:
            torch.cuda.synchronize()
        return output

    result = timing.measure(job._replace(takes_turns=False), run_synchronously, create_inputs)
    return result | {"flops": counters[0].flops}


def create_peer_command_result(job: Job, kind: str) -> Result:
    """Return a result that has a whole process timed, which runs one job of `kind`."""
    return {"command": [*job._replace(kind=kind).get_command(sys.executable, "peers"), "{seed}"]}

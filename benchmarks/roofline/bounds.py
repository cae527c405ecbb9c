"""The kernels of a program compiled for a GPU, each with a lower bound on its time on an H100."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.roofline.hlo import Instruction, Module

BYTES_PER_SECOND = 3.0e12
BFLOAT16_FLOPS_PER_SECOND = 750e12  # TF32 has half of this rate.
LAUNCH_SECONDS = 2e-6

# A kernel has the first kind that lists one of its opcodes.
KINDS = {
    "Convolutions and matmuls": {"convolution", "dot", "custom-call"},
    "Gathers and scatters": {"gather", "scatter"},
    "Reductions": {"reduce", "reduce-window"},
    "Blurs, resampling, pads and slices": {"pad", "slice", "concatenate", "dynamic-slice"},
    "Transposes and copies": {"transpose", "copy"},
    "Elementwise": set(),
}
_FREE_OPCODES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}


class Kernel(NamedTuple):
    instruction: Instruction
    kind: str
    launch_count: float  # per step
    byte_count: int  # of one launch, as is `flops`
    flops: int
    scatter_update_count: int

    @property
    def arithmetic_seconds(self) -> float:
        """The time of one launch's FLOPs at the tensor cores' rate."""
        is_bfloat16 = any(shape.dtype == "bf16" for shape in self.instruction.operands)
        return self.flops / (BFLOAT16_FLOPS_PER_SECOND / (1 if is_bfloat16 else 2))

    @property
    def bound_seconds(self) -> float:
        """The lower bound on its time per step."""
        memory_seconds = self.byte_count / BYTES_PER_SECOND
        return self.launch_count * max(memory_seconds, self.arithmetic_seconds, LAUNCH_SECONDS)


def list_kernels(module: Module, branch_probability: float = 0.5) -> list[Kernel]:
    """Return one kernel for each top-level instruction, those in loops and branches included.

    Args:
        module: A scheduled GPU program.
        branch_probability: How often a conditional takes its last branch.
    """

    def visit(computation: str, launch_count: float) -> Iterator[Kernel]:
        for instruction in module.computations[computation]:
            if instruction.opcode == "conditional":
                untaken, taken = instruction.callees
                yield from visit(untaken, launch_count * (1 - branch_probability))
                yield from visit(taken, launch_count * branch_probability)
            elif instruction.opcode in ("while", "call"):
                trip_count = instruction.find_attribute(r'known_trip_count":\{"n":"(\d+)"')
                yield from visit(instruction.callees[0], launch_count * int(trip_count or 1))
            elif instruction.opcode not in _FREE_OPCODES:
                yield _create_kernel(module, instruction, launch_count)

    return list(visit(module.entry, 1))


def _create_kernel(module: Module, instruction: Instruction, launch_count: float) -> Kernel:
    fused = list(_expand_fusion(module, instruction))
    opcodes = {x.opcode for x in fused}
    kind = next(name for name, members in KINDS.items() if opcodes & members or not members)
    # A library call's last result is its workspace.
    results = instruction.results[:1] if "custom-call" in opcodes else instruction.results
    return Kernel(
        instruction,
        kind,
        launch_count,
        byte_count=sum(shape.byte_count for shape in (*instruction.operands, *results)),
        flops=sum(map(count_flops, fused)),
        scatter_update_count=sum(x.operands[-1].size for x in fused if x.opcode == "scatter"),
    )


def _expand_fusion(module: Module, instruction: Instruction) -> Iterator[Instruction]:
    if instruction.opcode != "fusion":
        yield instruction
        return
    for fused in module.computations[instruction.callees[0]]:
        yield from _expand_fusion(module, fused)


def count_flops(instruction: Instruction) -> int:
    """Return the FLOPs of a convolution or a matmul, and 0 for any other instruction."""
    target = instruction.find_attribute(r'custom_call_target="(.*?)"')
    if instruction.opcode == "convolution":
        return _count_convolution_flops(instruction)
    if target.startswith("__cudnn$conv"):
        return _count_cudnn_call_flops(instruction, target)
    if instruction.opcode == "dot" or target.startswith("__cublas"):
        axes = instruction.find_attribute(r'lhs_contracting_dim\w+(?:=\{|":\[)(.*?)[\]}]')
        lhs = instruction.operands[0].dimensions
        contracted = math.prod(lhs[int(axis)] for axis in re.findall(r"\d+", axes))
        return 2 * instruction.results[0].size * contracted
    return 0


def _count_convolution_flops(instruction: Instruction) -> int:
    """Products with the zeros that `lhs_dilate` inserts are not counted."""
    rhs_labels = instruction.find_attribute(r"dim_labels=\w+_(\w+)")
    rhs = instruction.operands[1]
    products = instruction.results[0].size * rhs.size // rhs.dimensions[rhs_labels.index("o")]
    dilations = instruction.find_attribute(r"lhs_dilate=([\dx]+)") or "1"
    return 2 * products // math.prod(map(int, dilations.split("x")))


def _count_cudnn_call_flops(instruction: Instruction, target: str) -> int:
    """A gradient has the FLOPs and the dimension labels of its forward convolution."""
    result, (first, second, *_) = instruction.results[0], instruction.operands
    output, kernel = {
        "__cudnn$convBackwardInput": (first, second),
        "__cudnn$convBackwardFilter": (second, result),
    }.get(target, (result, second))
    kernel_labels = instruction.find_attribute(r"dim_labels=\w+_(\w+)")
    return 2 * output.size * kernel.size // kernel.dimensions[kernel_labels.index("o")]

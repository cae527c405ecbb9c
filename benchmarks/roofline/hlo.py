"""A parser for the text of a compiled HLO module. JAX does not expose instructions' shapes."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?")
_SHAPE = re.compile(r"(\w+)\[([\d,]*)\]")
_REFERENCE = re.compile(r"%([\w.-]+)")


class Shape(NamedTuple):
    dtype: str  # XLA's name, such as bf16 or pred
    dimensions: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @property
    def byte_count(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dimensions))}]"


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[Shape]  # several if the result is a tuple
    operands: list[Shape]
    attributes: str

    def find_attribute(self, pattern: str) -> str:
        """Return the first group of `pattern` in the attributes, or "" if it does not match."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    @property
    def callees(self) -> list[str]:
        """The names of the computations that it runs, a conditional's in branch order."""
        keys = "calls body to_apply branch_computations false_computation true_computation"
        values = (self.find_attribute(rf"\b{key}=(\{{.*?\}}|\S+)") for key in keys.split())
        return _REFERENCE.findall(" ".join(values))


class Module(NamedTuple):
    entry: str
    computations: dict[str, list[Instruction]]


def parse_module(text: str) -> Module:
    """Parse the output of `jax.stages.Compiled.as_text`."""
    entry = ""
    computations: dict[str, list[Instruction]] = {}
    instructions: list[Instruction] = []
    shapes: dict[str, list[Shape]] = {}
    for line in text.splitlines():
        if header := _COMPUTATION.fullmatch(line):
            instructions = computations[header[2]] = []
            if header[1]:
                entry = header[2]
        elif match := _INSTRUCTION.fullmatch(line):
            name, result_type, opcode, arguments, attributes = match.groups("")
            shapes[name] = _parse_shapes(result_type)
            operands = [x for operand in _REFERENCE.findall(arguments) for x in shapes[operand]]
            instructions.append(Instruction(name, opcode, shapes[name], operands, attributes))
    return Module(entry, computations)


def _parse_shapes(text: str) -> list[Shape]:
    return [
        Shape(dtype, tuple(int(size) for size in sizes.split(",") if size))
        for dtype, sizes in _SHAPE.findall(text)
    ]

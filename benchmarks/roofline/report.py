"""Markdown tables of a step's kernels."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.roofline.bounds import KINDS, Kernel

type KernelSeconds = Mapping[str, float]  # measured per step, by instruction name


def format_kind_table(kernels: Sequence[Kernel], measured: KernelSeconds | None) -> str:
    """Return one row for each kind of kernel, and a total. Every figure is per step."""
    groups = {kind: [x for x in kernels if x.kind == kind] for kind in KINDS}
    rows = [
        [name, *_format_totals(group, measured)]
        for name, group in (groups | {"Total": list(kernels)}).items()
    ]
    return _format_table(["Kind"], rows, measured)


def format_slowest_table(
    kernels: Sequence[Kernel], measured: KernelSeconds | None, row_count: int
) -> str:
    """Return the slowest kernels, by their measured time or else by their bound."""

    def get_seconds(kernel: Kernel) -> float:
        if measured is None:
            return kernel.bound_seconds
        return measured.get(kernel.instruction.name, 0)

    rows = []
    for kernel in sorted(kernels, key=get_seconds, reverse=True)[:row_count]:
        source = kernel.instruction.find_attribute(r'op_name="jit\(\w+\)/(.*?)"')
        result = max(kernel.instruction.results, key=lambda shape: shape.size)
        rows.append([f"`{source}`", str(result), *_format_totals([kernel], measured)])
    return _format_table(["Source", "Largest result"], rows, measured)


def _format_totals(kernels: Sequence[Kernel], measured: KernelSeconds | None) -> list[str]:
    cells = [
        f"{sum(x.launch_count for x in kernels):,.0f}",
        f"{sum(x.launch_count * x.byte_count for x in kernels) / 1e9:.2f}",
        f"{sum(x.launch_count * x.flops for x in kernels) / 1e12:.2f}",
        f"{sum(x.bound_seconds for x in kernels) * 1e3:.2f}",
    ]
    if measured is not None:
        cells.append(f"{sum(measured.get(x.instruction.name, 0) for x in kernels) * 1e3:.2f}")
    return cells


def _format_table(
    labels: list[str], rows: Iterable[list[str]], measured: KernelSeconds | None
) -> str:
    headings = [*labels, "Kernels", "GB moved", "TFLOP", "Bound, ms"]
    if measured is not None:
        headings.append("Measured, ms")
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

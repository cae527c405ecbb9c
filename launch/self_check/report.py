"""The report of `launch.check`, as text and as a JSON file."""

import dataclasses
from pathlib import Path
from typing import Any

from gan_core.config.schema import PRECISIONS
from gan_core.outputs import output_files
from launch.self_check.results import CheckResult

REPORT_FORMAT = "gan-controls-check"
SPEED_NOTE = (
    "Images per second and step memory are of the check's small models in bfloat16. They compare "
    "machines, and do not predict a preset's speed or memory."
)


@dataclasses.dataclass
class Report:
    """The results so far. `failures` lists those of every check, and any that ended the command."""

    versions: dict[str, str]
    failures: list[str] = dataclasses.field(default_factory=list)
    devices: dict[str, Any] = dataclasses.field(default_factory=dict)
    memory: dict[str, int | None] = dataclasses.field(default_factory=dict)
    compile_seconds: float | None = None
    total_seconds: float | None = None
    ops: dict[str, CheckResult] = dataclasses.field(default_factory=dict)
    models: dict[str, CheckResult] = dataclasses.field(default_factory=dict)

    def write(self, path: Path) -> None:
        header = {"format": REPORT_FORMAT, "passed": not self.failures, "note": SPEED_NOTE}
        output_files.write_report(path, header | dataclasses.asdict(self))


def format_environment(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    devices = "{device_count} × {kind} ({runtime}) on {host_count} host(s)".format(**report.devices)
    return f"Versions: {versions}\nDevices: {devices}\nCompiling. This can take a few minutes."


def format_result(name: str, result: CheckResult) -> str:
    """Return one line with the status, the largest errors and the measurements."""
    parts = []
    for dtype in PRECISIONS:
        entries = [entry for key, entry in result.errors.items() if key.startswith(dtype)]
        if entries:
            max_error = max(entry["relative_error"] for entry in entries)
            parts.append(f"{dtype} error {max_error:.0e}")
    values = result.measurements
    if "images_per_second" in values:
        step_megabytes = values["step_bytes_per_device"] / 1e6
        parts.append(f"{values['images_per_second']:,.0f} images/s, {step_megabytes:,.0f} MB")
    if "resume_is_bit_identical" in values:
        parts.append(f"resume {'' if values['resume_is_bit_identical'] else 'not '}bit-identical")
    return f"{'FAIL' if result.failures else 'ok':<5}{name:<23}{'; '.join(parts)}"


def format_summary(report: Report) -> str:
    labels = {
        "device_limit_bytes": "available per device",
        "device_peak_bytes": "device peak",
        "host_peak_bytes": "host peak",
    }
    sizes = [f"{size / 1e9:,.2f} GB {labels[key]}" for key, size in report.memory.items() if size]
    return f"{SPEED_NOTE}\nMemory: {', '.join(sizes)}"

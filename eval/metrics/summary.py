"""Formats metric results for a terminal."""

from eval.metrics.report import MetricResults

SMALL_SAMPLE_COUNT = 2048  # Below this, the summary warns that a Fréchet distance is biased.


def format_summary(results: MetricResults) -> str:
    """Return one line per metric, followed by a per-class table and notes, if there are any."""
    lines = []
    notes: dict[str, None] = {}  # An ordered set.
    for name, (value, protocol, _) in results.items():
        if "fake" in protocol:
            real_count, fake_count = protocol["real"].get("count"), protocol["fake"]["count"]
            reference = f"{real_count:,} real" if real_count else "stored statistics"
            details = f"{fake_count:,} against {reference}"
            if name != "kid" and min(fake_count, real_count or fake_count) < SMALL_SAMPLE_COUNT:
                notes["Small sets bias a Fréchet distance upward. Compare only equal counts."] = (
                    None
                )
        elif "grids" in protocol:
            details = f"{protocol['grids']:,} grids, {protocol['distance']}"
        else:
            unit = "pairs" if protocol["pairs"] > 1 else "pair"
            details = f"{protocol['pairs']:,} {unit}"
        if "common_background" in protocol:
            details += f", {protocol['common_background']:.1%} common background"
        if "on_real_photos" in protocol:
            details += f", {protocol['on_real_photos']:.4g} on real images"
        if "network" in protocol:
            details += f"; {protocol['network']}"
        if protocol.get("weights_are_published") is False:
            notes[f"The weights of {protocol['network']} are not the upstream file."] = None
        formatted_value = "undefined" if value is None else f"{value:.5g}"
        lines.append(f"{name:<13}{formatted_value:>11}  {details}")
    return "\n".join([*lines, *_format_class_table(results), *(f"Note: {note}" for note in notes)])


def _format_class_table(results: MetricResults) -> list[str]:
    """Return a blank line, a header and one row per class, or nothing without per-class values."""
    rows: dict[tuple[int, str], dict[str, float]] = {}
    names = [
        name for name, result in results.items() if isinstance(result.protocol.get("classes"), list)
    ]
    for name in names:
        for entry in results[name].protocol["classes"]:
            rows.setdefault((entry["value"], entry["name"]), {})[name] = entry["score"]
    if not rows:
        return []
    lines = ["", "".join(f"{name:>11}" for name in names)]
    for (_, class_name), values in sorted(rows.items()):
        cells = (f"{values[name]:>11.4f}" if name in values else " " * 11 for name in names)
        lines.append(f"{''.join(cells)}  {class_name}")
    return lines

"""Helpers that load a preset's config, build a short run's flags and read a run's metrics."""

import dataclasses
import json
from pathlib import Path

from giraffe_hd_jax.loading.loader import parse_config
from launch.cli.config_flags import read_config

DEMO = ["--config=configs/demo.py", "--config.drawn_photos=16", "--config.every.log_steps=1"]


def create_flags(config, directory):
    """Write `config` to DIRECTORY.py, and return the flags that train it in `directory`."""
    Path(f"{directory}.py").write_text(
        "from ml_collections import ConfigDict\n"
        f"def get_config(): return ConfigDict({dataclasses.asdict(config)})"
    )
    return f"--config={directory}.py", f"--workdir={directory}"


def read_metrics(run):
    """Return the records of the run's metrics.jsonl, without the keys that depend on timing."""
    timing_keys = ("images_per_second", "loader_wait")
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [
        {key: value for key, value in record.items() if key not in timing_keys}
        for record in records
    ]


def load_preset_config(preset, *overrides):
    """Return the parsed GIRAFFE HD or GIRAFFE config of `preset`, with `overrides` applied."""
    return parse_config(read_config(preset, list(overrides))[1])

"""List the commands."""

import importlib

COMMANDS = (
    *("check", "app", "main", "data", "render", "invert", "mesh", "edit"),
    *("evaluate", "tables", "export", "tpu", "slurm"),
)

if __name__ == "__main__":
    for name in COMMANDS:
        summary = str(importlib.import_module(f"launch.{name}").__doc__).partition("\n")[0]
        print(f"python -m launch.{name:<9} {summary}")
    print("\nEach takes --help.")

"""Config presets. Each file's `get_config(variant)` overrides some of its model's defaults."""

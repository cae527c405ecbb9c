"""The config, scenes, their prior, and scene files."""

"""Image grids, videos and training previews."""

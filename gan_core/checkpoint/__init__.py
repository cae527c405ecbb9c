"""Run directories, checkpoints, exports and PyTorch files."""

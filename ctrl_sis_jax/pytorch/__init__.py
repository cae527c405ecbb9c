"""Import and export of the upstream PyTorch checkpoints."""

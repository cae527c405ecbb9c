"""Loading of either model from a run directory, an export or a PyTorch checkpoint."""

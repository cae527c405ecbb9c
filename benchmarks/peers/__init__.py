"""The PyTorch side of each job, through the public classes of a checkout or a package."""

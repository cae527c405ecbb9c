"""The training loop that all models share, with its logging, evaluation and health checks."""

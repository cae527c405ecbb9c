"""Training jobs and warm starts for both models."""

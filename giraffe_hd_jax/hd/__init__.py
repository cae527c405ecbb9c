"""The networks, inference model and trainer of GIRAFFE HD."""

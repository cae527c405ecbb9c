"""Ctrl-SIS: the search for latent directions that restyle one class, and its baselines."""

"""Scene factors, controls and inversion."""

"""Input label maps and the synthetic demo dataset."""

"""Prepared TFDS datasets, their cache, and the input pipeline."""

"""From image files to batches: sources, decoding, TFDS records and the grain pipeline."""

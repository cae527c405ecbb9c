"""Finding, selecting and decoding image files."""

"""Captions and tables."""

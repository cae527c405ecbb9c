"""Readers of class lists, one module for each structure."""

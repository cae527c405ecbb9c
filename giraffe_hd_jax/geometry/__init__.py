"""Depth maps and meshes."""

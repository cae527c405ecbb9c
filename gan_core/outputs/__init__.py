"""Writes the commands' outputs without replacing or deleting users' files."""

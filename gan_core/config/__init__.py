"""Config dataclasses, their validation, and class lists as values."""

"""Local and Cloud Storage paths, atomic writes, and the cache directory."""

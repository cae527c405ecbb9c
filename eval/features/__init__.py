"""Image sets, and the cache of their features."""

"""Image metrics, edit metrics and the paper's tables."""

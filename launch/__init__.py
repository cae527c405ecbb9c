"""Command-line entry points. Each imports JAX after parsing its flags, so --help is fast."""

"""Speed and quality benchmarks. They are run manually; the tests reuse only some helpers."""

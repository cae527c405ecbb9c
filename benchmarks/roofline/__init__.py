"""The roofline model of a compiled training step, for `benchmarks.kernels`."""

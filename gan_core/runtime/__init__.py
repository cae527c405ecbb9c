"""Processes, devices, sharding, threads and batched execution."""

"""Benchmarks of speed and memory, with their targets. See `python -m benchmarks --help`."""

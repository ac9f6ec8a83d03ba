"""Experiments that use the operations: calibration, benchmarks and their tables."""

"""Kernels that are written in Python, for Triton or numba-cuda, compiled with no GPU."""

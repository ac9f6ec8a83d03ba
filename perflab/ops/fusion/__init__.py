"""Elementwise NumPy functions, traced into graphs that each run as one loop."""

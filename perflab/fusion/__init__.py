"""Fusion: a NumPy function is traced to graphs, and each graph runs as one loop."""

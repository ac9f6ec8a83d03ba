"""Traces a NumPy function into a graph, and runs the graph as one loop."""

"""The CPU: vector types for Numba, a compile cache and a thread pool."""

"""Scripts that measure the figures in the manual. Run one as `python -m benchmarks.NAME`."""

"""The experiments behind the notebooks and `make gpu-check`. They draw nothing."""

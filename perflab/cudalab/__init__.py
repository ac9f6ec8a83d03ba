"""Launch bounds and resource reports, for anyone's CUDA."""

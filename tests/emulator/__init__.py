"""A GPU made of host memory and g++: `driver` stands in for CuPy's driver calls, and `kernels` runs what they launch."""

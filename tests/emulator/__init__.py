"""A GPU made of host memory and g++: `driver` stands in for CuPy's driver calls, and `kernels` runs the launches."""

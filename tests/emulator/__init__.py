"""A GPU made of host memory and g++: `driver` stands in for CuPy's driver calls, `torch_cuda` for torch's, and
`kernels` runs the launches."""

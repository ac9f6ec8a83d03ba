"""The resampling kernels for the CPU."""

from perflab.ops.upsample.cpu import argmax, plain, separable

FORWARD_KERNELS = (plain.FORWARD, *separable.FORWARD)
BACKWARD_KERNELS = (plain.BACKWARD, *separable.GATHER)
INTERPOLATE_KERNELS = (plain.NEAREST, *FORWARD_KERNELS)
# The gather of a doubled width is its transpose, which only the backward pass wants.
SPLINE_KERNELS = (*INTERPOLATE_KERNELS, *(kernel for kernel in separable.GATHER if not kernel.name.endswith("2x")))
ARGMAX_KERNELS = argmax.KERNELS

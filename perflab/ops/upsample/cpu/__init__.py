"""The resampling kernels for the CPU."""

from perflab.ops.upsample.cpu import plain, separable

FORWARD_KERNELS = (plain.FORWARD, *separable.FORWARD)
BACKWARD_KERNELS = (plain.BACKWARD, *separable.BACKWARD)

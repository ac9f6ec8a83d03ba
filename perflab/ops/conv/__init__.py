"""Two-dimensional convolution."""

from perflab.core.operation import Operation
from perflab.ops.conv import cpu, cuda
from perflab.ops.conv.reference import reference
from perflab.ops.conv.samples import sample_problem

CONV2D = Operation(
    "conv2d",
    cpu.KERNELS,
    cuda.KERNELS,
    lambda problem: (problem.input_shape, problem.weight_shape, problem.weight_shape[:1]),
    reference,
    sample_problem,
    calibration_samples=700,
)

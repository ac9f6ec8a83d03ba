"""Trilinear resampling of volumes, and its transpose."""

from functools import partial

from perflab.core.operation import Operation
from perflab.ops.upsample import cpu, cuda
from perflab.ops.upsample.reference import reference
from perflab.ops.upsample.samples import sample_problem

UPSAMPLE, UPSAMPLE_BACKWARD = (
    Operation(
        name,
        kernels,
        gpu_kernels,
        lambda problem: (problem.source_shape,),
        reference,
        partial(sample_problem, backward=backward),
        calibration_samples=120,
    )
    for name, kernels, gpu_kernels, backward in (
        ("upsample_trilinear", cpu.FORWARD_KERNELS, cuda.FORWARD_KERNELS, False),
        ("upsample_trilinear_backward", cpu.BACKWARD_KERNELS, cuda.BACKWARD_KERNELS, True),
    )
)

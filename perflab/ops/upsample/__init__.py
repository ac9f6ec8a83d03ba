"""Trilinear resampling of volumes, and its transpose."""

from functools import partial

from perflab.core.operation import Operation
from perflab.ops.upsample.cpu import BACKWARD_KERNELS, FORWARD_KERNELS
from perflab.ops.upsample.reference import reference
from perflab.ops.upsample.samples import sample_problem

UPSAMPLE, UPSAMPLE_BACKWARD = (
    Operation(
        name,
        kernels,
        lambda problem: (problem.source_shape,),
        reference,
        partial(sample_problem, backward=backward),
        calibration_samples=120,
    )
    for name, kernels, backward in (
        ("upsample_trilinear", FORWARD_KERNELS, False),
        ("upsample_trilinear_backward", BACKWARD_KERNELS, True),
    )
)

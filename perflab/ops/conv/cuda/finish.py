"""Plans finish.cu."""

import math

from perflab.backends.cuda import arrays
from perflab.backends.cuda.device import DeviceArray
from perflab.backends.cuda.launch import Launch
from perflab.core.layout import compute_type
from perflab.ops.conv.cuda.arguments import conv_of, source_for, threads_of
from perflab.ops.conv.problem import ConvProblem


def finishing(problem: ConvProblem, splits: int = 1) -> Launch:
    """It takes the sums, the bias, the residual and the output."""
    threads, source = (
        threads_of(*problem.output_shape),
        source_for("finish.cu", problem, splits * math.prod(problem.output_shape)),
    )
    return Launch.of(source, "finish", threads["count"], conv_of(problem), threads, splits)


def finish_in_place(problem: ConvProblem, result: DeviceArray) -> None:
    """The epilogue, for the result of a kernel that is not ours."""
    sums = arrays.empty_in(problem.layout, result.shape, compute_type(problem.dtype))
    arrays.copy(result, sums)
    finishing(problem.as_image() if problem.rank == 1 else problem)(sums, None, None, result)

"""From a problem to arrays, and to calls on them through the public interface."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from perflab.api.conv import Conv2d, conv2d
from perflab.api.upsample import upsample_trilinear, upsample_trilinear_backward
from perflab.backends.cpu.memory import check_fits
from perflab.core.kernel import Problem
from perflab.core.layout import compute_type, dense_strides
from perflab.ops import OPERATIONS
from perflab.ops.conv.problem import ConvProblem
from perflab.ops.upsample.problem import UpsampleProblem


def random_inputs(problem: Problem, seed: int = 0) -> list[np.ndarray]:
    rng, arrays = np.random.default_rng(seed), []
    for shape in OPERATIONS[problem.operation].input_shapes(problem):
        check_fits("an input", shape, compute_type(problem.dtype))
        values = (rng.random(math.prod(shape), compute_type(problem.dtype)) - 0.5).astype(problem.dtype, copy=False)
        steps = dense_strides(shape, problem.layout) if len(shape) > 1 else (1,)
        arrays.append(np.ndarray(shape, values.dtype, values, 0, [step * values.itemsize for step in steps]))
    return arrays


def public_call(problem: Problem, inputs: Sequence[np.ndarray]) -> Callable[..., Any]:
    """The call that a user would make, still open to `kernel=`."""
    if isinstance(problem, UpsampleProblem):
        options: dict[str, Any] = {"scale_factor": problem.scale_factor, "align_corners": problem.align_corners}
        if problem.backward:
            return partial(upsample_trilinear_backward, inputs[0], problem.input_shape, **options)
        return partial(upsample_trilinear, inputs[0], None if problem.scale_factor else problem.size, **options)
    assert isinstance(problem, ConvProblem)
    x, weight, bias = inputs
    geometry = problem.stride, problem.padding, problem.dilation, problem.groups
    if problem.prepared:
        return partial(Conv2d(weight, bias, *geometry), x)
    return partial(conv2d, x, weight, bias, *geometry)

"""No contender is timed before its answer is checked."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.host import host_target
from perflab.backends.cuda import device
from perflab.core.errors import WrongAnswerError
from perflab.core.operation import OPERATIONS, Operation
from perflab.core.problem import Problem
from perflab.measure.spoiling import FILLS, spoilt_memory
from perflab.runtime.arrays import is_on_gpu, on_host

# In relative norm. For the 16-bit types it is the rounding of the result.
TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-12}
# One element may be off by so many tolerances of its own size, plus so many of the typical one.
OWN_SLACK, TYPICAL_SLACK = 10, 30
# The typical size of a large result is taken from a sample, if that has enough different sizes in it.
SAMPLED_SIZES, ENOUGH_SIZES = 1 << 14, 100


def typical_size(sizes: np.ndarray) -> float:
    """The lower quartile of the different sizes other than zero. Outliers and a mask's fill do not move it."""
    sizes = sizes.ravel("K")
    is_large = sizes.size > SAMPLED_SIZES
    different = np.unique(np.random.default_rng(0).choice(sizes, SAMPLED_SIZES) if is_large else sizes)
    if is_large and len(different) < ENOUGH_SIZES:
        different = np.unique(sizes)
    different = different[different > 0]
    if len(different) < 4:
        # So few say nothing of the scale: they may all be fills, beside zeros.
        return float(different.min(initial=1))
    return float(different[len(different) // 4])


def check_answer(who: str, answer: Any, expected: np.ndarray, tolerance: float) -> float:
    """The error in relative norm. A norm hides one wrong element among millions, so each is looked at too."""
    got = np.asarray(on_host("the answer", answer) if is_on_gpu(answer) else answer, np.float64)
    if got.shape != expected.shape:
        raise WrongAnswerError(f"{who} gave shape {got.shape}, and the reference {expected.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.where((got == expected) | (np.isnan(got) & np.isnan(expected)), 0.0, np.abs(got - expected))
        sizes = np.nan_to_num(np.abs(expected), posinf=0.0)
        error = _norm(difference) / (_norm(sizes) or 1.0)
        each = difference / (OWN_SLACK * sizes + TYPICAL_SLACK * typical_size(sizes))
    if not (error <= tolerance and np.all(each <= tolerance)):
        worst = tuple(map(int, np.unravel_index(np.argmax(each), got.shape)))
        overall = f"by {error:.2g} in relative norm, and {tolerance:g} is allowed"
        raise WrongAnswerError(
            f"{who} is off {'in single elements' if error <= tolerance else overall}. "
            f"The worst element is {worst}: {got[worst]:.8g}, where the reference has {expected[worst]:.8g}"
        )
    return error


def check_repeatedly(
    who: str, call: Callable[[], Any], problem: Problem, expected: np.ndarray, tolerance: float, on_gpu: bool
) -> float:
    """The larger error of two calls, each into spoilt memory. The second shows any state that the first left."""
    errors = []
    for fill, name in zip(FILLS, (who, f"{who}, called again,"), strict=True):
        with spoilt_memory(fill, [spec.nbytes for spec in problem.outputs], on_gpu):
            answer = call()
        errors.append(check_answer(name, answer, expected, tolerance))
    return max(errors)


def check_kernel(kernel: str, problem: Problem) -> float:
    operation, inputs = OPERATIONS[problem.operation], problem.random_inputs()
    try:
        answer = operation.call(problem, inputs)(kernel=kernel)
    except Exception as error:
        error.add_note(f"while perflab checked {kernel} on {problem}")
        raise
    expected = operation.reference(problem, *problem.random_inputs())
    return check_answer(f"{kernel} on {problem}", answer, expected, TOLERANCES[problem.dtype.name])


class Check(NamedTuple):
    operation: str
    kernel: str
    passed: bool
    detail: str


def check_kernels(operation: Operation) -> Iterator[Check]:
    """Each kernel that this machine can run, on the first awkward problem that it takes."""
    for kernel in operation.kernels_on("cpu") if device.why_unavailable() else operation.kernels:
        target = host_target() if kernel.device == "cpu" else device.current().gpu
        if problem := next((each for each in operation.awkward() if not kernel.rejects(each, target)), None):
            try:
                error = check_kernel(kernel.name, problem)
            except Exception as failure:
                yield Check(operation.name, kernel.name, False, f"{type(failure).__name__}: {failure}")
            else:
                yield Check(operation.name, kernel.name, True, f"relative error {error:.1e}")


def _norm(array: np.ndarray) -> float:
    # Not BLAS, whose threads would still be spinning when the timing starts.
    return float(np.sqrt(np.square(array).sum()))

"""Runs every kernel once against its reference, on shapes that divide by nothing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.host import host_target
from perflab.backends.cuda import device
from perflab.bench.checking import TOLERANCES, check_answer
from perflab.core.kernel import Problem
from perflab.ops import OPERATIONS
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.studies.contenders import public_call, random_inputs


class Check(NamedTuple):
    operation: str
    kernel: str
    passed: bool
    detail: str


def awkward_problems() -> Iterator[Problem]:
    dtype = np.dtype(np.float32)
    for side, groups, width in ((3, 1, 19), (1, 1, 19), (3, 19, 1), (5, 19, 1), (7, 19, 1), (3, 19, 2)):
        options = ConvOptions.checked((groups * width, width, side, side), 1, side // 2, 1, groups)
        yield ConvProblem.of(options, (2, groups * width, 11, 13), dtype, "channels_last", prepared=False)
    options = ConvOptions.checked((19, 19, 3, 3), 2, 1, 1, 1)
    yield ConvProblem.of(options, (2, 19, 11, 13), dtype, "channels_last", prepared=False)
    for backward in (False, True):
        yield UpsampleProblem(backward, (2, 3, 5, 7, 19), (7, 5, 38), None, False, dtype, "channels_last")


def check_kernels() -> Iterator[Check]:
    for operation in OPERATIONS.values():
        problems = [problem for problem in awkward_problems() if problem.operation == operation.name]
        for kernel in operation.kernels if device.why_unavailable() else operation.all_kernels:
            target = host_target() if kernel.device == "cpu" else device.current().gpu
            problem = next((problem for problem in problems if not kernel.rejects(problem, target)), None)
            if problem is None:
                continue
            inputs = random_inputs(problem)
            try:
                answer = public_call(problem, inputs)(kernel=kernel.name)
                error = check_answer("it", answer, operation.reference(problem, *inputs), TOLERANCES["float32"])
            except Exception as failure:
                yield Check(operation.name, kernel.name, False, f"{type(failure).__name__}: {failure}")
            else:
                yield Check(operation.name, kernel.name, True, f"relative error {error:.1e}")

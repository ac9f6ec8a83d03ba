"""The conv kernels, put to a conv along one axis and to a transposed conv. Each keeps its name and its rates."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from perflab.backends.cpu.traffic import summed
from perflab.backends.cuda import arrays as gpu_arrays
from perflab.core.kernel import Executable, Kernel, Parameter, Work
from perflab.core.layout import dense_strides
from perflab.ops.conv.problem import ConvProblem
from perflab.ops.conv.transposed import Phase, TransposedProblem


def on_one_row(kernel: Kernel) -> Kernel:
    def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda problem, *rest, **chosen: function(problem.as_image(), *rest, **chosen)

    def build(problem: ConvProblem, target: Any, strides: Sequence[Any], **chosen: int) -> Executable:
        with_rows = [(*steps[:2], 0, steps[2]) if steps and len(steps) == 3 else steps for steps in strides]
        return kernel.build(problem.as_image(), target, with_rows, **chosen)

    changes = {name: lifted(getattr(kernel, name)) for name in ("work", "rejects", "parameters")}
    return replace(kernel, build=build, code=kernel.code or kernel.build, **changes)  # type: ignore[arg-type]


def phase_by_phase(kernel: Kernel) -> Kernel:
    """It must be able to run every phase."""

    def distinct(problem: TransposedProblem) -> Counter[ConvProblem]:
        return Counter(phase.problem for phase in problem.phases)

    def work(problem: TransposedProblem, target: Any, **chosen: int) -> Work:
        parts = ((kernel.work(each, target, **chosen), times) for each, times in distinct(problem).items())
        return summed(*({term: count * times for term, count in part.items()} for part, times in parts))

    def rejects(problem: TransposedProblem, target: Any, **chosen: int) -> str | None:
        reasons = ((each, kernel.rejects(each, target, **chosen)) for each in distinct(problem))
        return next((f"in a phase of {'x'.join(map(str, p.filter_size))}: {why}" for p, why in reasons if why), None)

    def parameters(problem: TransposedProblem, target: Any) -> Mapping[str, Parameter]:
        """A tile that fits the smallest phase fits them all."""
        smallest = min(distinct(problem), key=lambda each: math.prod(each.output_shape[2:]), default=None)
        return kernel.parameters(smallest, target) if smallest else {}

    def build(problem: TransposedProblem, target: Any, strides: Sequence[Any], **chosen: int) -> Executable:
        x, _, bias, out = strides or [spec.steps for spec in (*problem.inputs, *problem.outputs)]
        spaced = (*out[:2], *(step * stride for step, stride in zip(out[2:], problem.stride, strict=True)))

        @cache
        def built(each: ConvProblem) -> Executable:
            weight = dense_strides(each.weight_shape, "channels_last")
            return kernel.build(each, target, [x, weight, bias, spaced], **chosen)

        return _in_turn(problem, [built(phase.problem) for phase in problem.phases], kernel.device == "cuda")

    code = kernel.code or kernel.build
    return replace(kernel, work=work, rejects=rejects, parameters=parameters, build=build, code=code)


def _in_turn(problem: TransposedProblem, executables: list[Executable], on_gpu: bool) -> Executable:
    dense, needs_filling = gpu_arrays.dense if on_gpu else np.ascontiguousarray, problem.has_bare_outputs

    def run_phase(executable: Executable, phase: Phase, given: list[Any], out: Any) -> None:
        arrays = list(given)
        for place, packing in executable.packings.items():
            arrays[place] = packing.pack(arrays[place])
        if executable.run(*arrays, out[phase.outputs]) and executable.fallback:
            run_phase(executable.fallback(), phase, given, out)

    def run(x: Any, weight: Any, bias: Any, out: Any) -> None:
        if on_gpu:
            x, weight, bias = (gpu_arrays.upload(a) if isinstance(a, np.ndarray) else a for a in (x, weight, bias))
        if needs_filling:
            _fill(out, None if bias is None else bias.reshape(-1, *[1] * problem.rank))
        for executable, phase in zip(executables, problem.phases, strict=True):
            run_phase(executable, phase, [x[phase.inputs], phase.filters(weight, dense), bias], out)

    routines = {(r.name, on_gpu and r.source()): r for executable in executables for r in executable.routines}
    return Executable(run, list(routines.values()))


def _fill(out: Any, bias: Any) -> None:
    if isinstance(out, np.ndarray):
        out[...] = 0 if bias is None else bias
    else:
        gpu_arrays.copy(None if bias is None else sys.modules["cupy"].broadcast_to(bias, out.shape), out)

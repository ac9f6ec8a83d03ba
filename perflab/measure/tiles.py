"""The search over a kernel's parameters. A calibration runs it for the GPU's, which no rule gives good defaults."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np

from perflab.core.kernel import Kernel, Parameter, spelled
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Problem
from perflab.dispatch.rates import Tiles, tile_class
from perflab.measure.devices import Device
from perflab.measure.progress import progress_bar
from perflab.measure.timing import Effort, best, time_calls

PROBLEMS_PER_KERNEL, EFFORT = 4, Effort(2, 0.0002)
# A value must beat the kernel's own choice by more than noise.
LEAST_GAIN = 1.03
# A value for some of a kernel's parameters.
Setting = dict[str, int]


def best_setting(parameters: Mapping[str, Parameter], seconds_of: Callable[[list[Setting]], list[float]]) -> Setting:
    """Coordinate descent: one parameter after another, each with the best of those before it."""
    chosen: Setting = {}
    for name, parameter in parameters.items():
        settings = [chosen, *(chosen | {name: value} for value in parameter.values)]
        seconds = seconds_of(settings)
        if seconds[0] > LEAST_GAIN * min(seconds):
            chosen = settings[seconds.index(min(seconds))]
    return chosen


def spelled_out(kernel: Kernel, problem: Problem, target: Any, chosen: Mapping[str, int] | None = None) -> str:
    """With a value for every parameter, so that no earlier tuning fills one in."""
    values = {name: each.value for name, each in kernel.parameters(problem, target).items()}
    return spelled(kernel.name, {**values, **(chosen or {})})


def best_tiles(device: Device, progress: bool) -> Tiles:
    tiles: dict[str, dict[str, dict[str, int]]] = defaultdict(dict)
    subjects = tuning_problems(device)
    with progress_bar(f"Tuning tiles on the {device.target.name}", len(subjects), progress) as advance:
        for (name, kind), (kernel, problems) in subjects.items():
            parameters = kernel.parameters(problems[0], device.target)
            if chosen := best_setting(parameters, _timer_of(kernel, problems, device)):
                tiles[name][kind] = chosen
            advance()
    return dict(tiles)


def tuning_problems(device: Device) -> dict[tuple[str, str], tuple[Kernel, list[Problem]]]:
    """By kernel and class: its largest float32 samples, from the first operation that has any for it."""
    found: dict[tuple[str, str], tuple[Kernel, list[Problem]]] = {}
    for operation in OPERATIONS.values():
        kernels = [kernel for kernel in operation.kernels_on("cuda") if kernel.rates is None]
        samples = list(operation.samples(np.random.default_rng(2025), "cuda")) if kernels else []
        for problem in sorted((p for p in samples if p.dtype == np.float32), key=lambda p: -p.flops):
            for kernel in kernels:
                if not kernel.rejects(problem, device.target) and kernel.parameters(problem, device.target):
                    owner, problems = found.setdefault((kernel.name, tile_class(problem)), (kernel, []))
                    belongs = not problems or (owner is kernel and problems[0].operation == problem.operation)
                    if belongs and len(problems) < PROBLEMS_PER_KERNEL:
                        problems.append(problem)
    return found


def _timer_of(kernel: Kernel, problems: Sequence[Problem], device: Device) -> Callable[[list[Setting]], list[float]]:
    """A setting's time is the geometric mean over the problems."""
    calls = {p: OPERATIONS[p.operation].call(p, device.blank_inputs(p)) for p in problems}

    def seconds_of(settings: list[Setting]) -> list[float]:
        trials = {
            (number, problem): partial(call, kernel=spelled_out(kernel, problem, device.target, setting))
            for number, setting in enumerate(settings)
            for problem, call in calls.items()
        }
        for trial in trials.values():
            trial()
        samples = time_calls(trials, EFFORT, device.timer)
        return [geometric_mean(best(samples[number, p]) for p in problems) for number in range(len(settings))]

    return seconds_of

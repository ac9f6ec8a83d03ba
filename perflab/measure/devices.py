"""All that differs between measuring on the CPU and on a GPU."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.host import host_target
from perflab.backends.cpu.pool import current_target
from perflab.backends.cuda import arrays
from perflab.backends.cuda import device as cuda
from perflab.core.problem import Problem
from perflab.core.target import Gpu, Target
from perflab.measure import gpu, limits
from perflab.measure.records import describe_machine, library_versions
from perflab.measure.timing import Call, Timer, wall_seconds


class Device(NamedTuple):
    """`control(is_peer)` is fixed arithmetic, whose time says how fast the device is just now.

    `further_timers` each give another kind of time. `place` brings an input here. `limits` takes the sizes of
    the results in bytes.
    """

    name: str
    target: Target | Gpu
    timer: Timer
    further_timers: Mapping[str, Timer]
    place: Callable[[np.ndarray], Any]
    warm_up: Call
    control: Callable[[bool], Call]
    limits: Callable[[Iterable[int]], limits.Limits]
    machine: Mapping[str, Any]
    versions: Mapping[str, str]

    def inputs(self, problem: Problem) -> list[Any]:
        return [self.place(array) for array in problem.random_inputs()]

    def blank_inputs(self, problem: Problem) -> list[Any]:
        """For timing alone. A GPU's times do not depend on the values, and its problems are large."""
        if self.name == "cpu":
            return problem.random_inputs()
        return [arrays.empty(s.shape, s.dtype, s.steps) if s.shape else np.ones((), s.dtype) for s in problem.inputs]


def device_named(name: str | None) -> Device:
    cpu = current_target()
    if name != "cuda":
        return Device(
            name="cpu",
            target=cpu,
            timer=wall_seconds,
            further_timers={},
            place=lambda array: array,
            warm_up=lambda: None,
            # Our pool's spinning would slow a peer's next round, so a peer's control has one thread.
            control=lambda is_peer: limits.control(host_target() if is_peer else cpu),
            limits=partial(limits.measure_limits, cpu),
            machine=describe_machine(cpu),
            versions=library_versions(),
        )
    current = cuda.current()
    return Device(
        name="cuda",
        target=current.gpu,
        timer=gpu.device_seconds,
        further_timers={"cold": gpu.cold_seconds, "call": gpu.caller_seconds},
        place=lambda array: arrays.upload(array) if array.ndim else array,
        warm_up=gpu.warm_up,
        control=lambda is_peer: gpu.control(),
        limits=lambda results_bytes: gpu.measure_limits(current),
        machine=describe_machine(cpu) | {"name": current.gpu.name, "cpu": cpu.name},
        versions=library_versions() | {"cupy": current.cupy.__version__},
    )

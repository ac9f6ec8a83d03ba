"""Lays weights out for tiles whose lanes are filters: panel after panel, each `depth` x its width."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.job import Job
from perflab.backends.cpu.memory import aligned_empty
from perflab.backends.cpu.traffic import threads_for, traffic
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import lanes_of, transpose
from perflab.core.layout import arranged, ceil_divide, round_up
from perflab.ops.conv.cpu.setting import Packing, Setting


class Panels(NamedTuple):
    """`groups` sets of `filters` filters. The steps between them in the weights count elements."""

    groups: int
    filters: int
    depth: int
    panel: int
    group_step: int
    filter_step: int

    @staticmethod
    def of(setting: Setting, panel: int) -> "Panels":
        problem = setting.problem
        return Panels(
            problem.groups, problem.filters, problem.depth, panel, problem.filters * problem.depth, problem.depth
        )

    def elements(self, lanes: int) -> int:
        return self.groups * round_up(self.filters, lanes) * self.depth


def pack_panel(p: Panels, weight: Pointer, packed: Pointer, _: Pointer, index: int) -> int:
    lanes, panels = lanes_of(packed), -(-p.filters // p.panel)
    group, first = index // panels, index % panels * p.panel
    filters = min(p.panel, p.filters - first)
    width = (filters + lanes - 1) & -lanes
    weight += group * p.group_step + first * p.filter_step
    packed += (group * ((p.filters + lanes - 1) & -lanes) + first) * p.depth
    for lane in range(0, filters, lanes):
        for k in range(0, p.depth, lanes):
            source = weight + (lane * p.filter_step + k)
            transpose(source, p.filter_step, packed + (k * width + lane), width, filters - lane, p.depth - k)
    return 0


def packing_job(
    setting: Setting, task: Callable[..., int], parameters: tuple[Any, ...], tasks: int, elements: int, scratch: int = 0
) -> Callable[[np.ndarray], np.ndarray]:
    """A function that runs `task` from the weights into a new array of `elements`."""
    dtype = setting.dtype
    pointers = setting.stored, *[setting.computed] * 2
    job = Job(task, pointers, parameters, tasks, _threads(setting, elements), scratch * dtype.itemsize)

    def pack(weight: np.ndarray) -> np.ndarray:
        packed = aligned_empty((elements,), dtype, what="the packed weight")
        job.run(weight, packed)
        return packed

    return pack


def in_panels(setting: Setting, panels: Panels) -> Packing:
    tasks = panels.groups * ceil_divide(panels.filters, panels.panel)
    return Packing(panels, packing_job(setting, pack_panel, panels, tasks, panels.elements(setting.lanes)))


def in_place(setting: Setting) -> Packing:
    dtype, layout = setting.dtype, setting.strides.weight_layout
    return Packing("in place", lambda weight: weight if weight.dtype == dtype else arranged(weight, layout, dtype))


def packing_work(setting: Setting, elements: int) -> dict[str, float]:
    """Nothing, when packed weights are kept between calls."""
    if setting.problem.prepared:
        return {}
    threads = _threads(setting, elements)
    moved = traffic(2 * elements * setting.dtype.itemsize, threads, setting.target)
    return {
        "packings": 1,
        "packed vectors": elements / setting.lanes / threads,
        "packed bytes beyond L2": moved["bytes beyond L2"],
        "packed bytes beyond L3": moved["bytes beyond L3"],
    }


def _threads(setting: Setting, elements: int) -> int:
    return threads_for(0, 2 * elements * setting.dtype.itemsize, setting.target)

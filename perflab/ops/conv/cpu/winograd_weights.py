"""Transforms 3x3 weights for Winograd: panel after panel, each point after point, each channels x width."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from perflab.backends.cpu.boxes import Box, Copy, clear, copy_box
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import lanes_of
from perflab.core.layout import ceil_divide, round_up
from perflab.ops.conv.cpu.packing import packing_job
from perflab.ops.conv.cpu.setting import Packing, Setting
from perflab.ops.conv.cpu.winograd_transforms import Transforms

CHANNELS_AT_ONCE = 16


class Parameters(NamedTuple):
    """`read` copies (taps, filters, channels) into scratch, where `tap` and `channel` are the strides."""

    filters: int
    channels: int
    panel: int
    weight_channel: int
    read: Copy
    tap: int
    channel: int


@cache
def task_for(transforms: Transforms) -> Callable[..., int]:
    points, transform = transforms.side + 2, transforms.weights

    def winograd_weights(
        p: Parameters, weight: Pointer, _b: Pointer, _c: Pointer, packed: Pointer, scratch: Pointer, index: int
    ) -> int:
        lanes, panels = lanes_of(packed), -(-p.filters // p.panel)
        group, first = index // panels, index % panels * p.panel
        filters = min(p.panel, p.filters - first)
        width = (filters + lanes - 1) & -lanes
        point = p.channels * width
        weight += (group * p.filters + first) * p.channels * 9
        packed += (group * ((p.filters + lanes - 1) & -lanes) + first) * p.channels * points * points
        halfway = scratch + 9 * CHANNELS_AT_ONCE * p.panel
        clear(scratch, 9 * CHANNELS_AT_ONCE * p.panel)
        for start in range(0, p.channels, CHANNELS_AT_ONCE):
            channels = min(CHANNELS_AT_ONCE, p.channels - start)
            copy_box(p.read, weight + start * p.weight_channel, scratch, (9, filters, channels))
            for channel in range(channels):
                for lane in range(0, width, lanes):
                    taps, out = (scratch + (channel * p.channel + lane), packed + ((start + channel) * width + lane))
                    for j in range(3):
                        transform(taps + j * p.tap, 3 * p.tap, halfway + j * lanes, 3 * lanes)
                    for i in range(points):
                        transform(halfway + i * 3 * lanes, lanes, out + i * points * point, point)
        return 0

    return winograd_weights


def transformed_elements(setting: Setting, transforms: Transforms) -> int:
    problem = setting.problem
    return problem.groups * round_up(problem.filters, setting.lanes) * problem.channels * (transforms.side + 2) ** 2


def transformed(setting: Setting, transforms: Transforms, panel: int) -> Packing:
    problem = setting.problem
    if setting.strides.weight_layout == "channels_first":
        (weight_tap, weight_channel), (tap, channel) = (1, 9), (panel, 9 * panel)
    else:
        (weight_tap, weight_channel), (tap, channel) = ((problem.channels, 1), (CHANNELS_AT_ONCE * panel, panel))
    extents = 9, min(panel, problem.filters), min(CHANNELS_AT_ONCE, problem.channels)
    box = Box(extents, (weight_tap, problem.depth, weight_channel), (tap, 1, channel))
    read = box.compile(setting.stored, setting.computed)
    parameters = Parameters(problem.filters, problem.channels, panel, weight_channel, read, tap, channel)
    tasks = problem.groups * ceil_divide(problem.filters, panel)
    scratch = 9 * CHANNELS_AT_ONCE * panel + 3 * (transforms.side + 2) * setting.lanes
    elements = transformed_elements(setting, transforms)
    pack = packing_job(setting, task_for(transforms), parameters, tasks, elements, scratch)
    return Packing(("winograd", transforms.side, panel), pack)

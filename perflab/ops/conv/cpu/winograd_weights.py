"""Transforms weights for Winograd: panel after panel, each point after point, each channels x width."""

import math
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import Box, Copy, clear, copy_box
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import lanes_of, splat
from perflab.core.layout import Shape, ceil_divide, round_up
from perflab.ops.conv.cpu.packing import packing_job
from perflab.ops.conv.cpu.setting import Packing, Setting
from perflab.ops.conv.cpu.winograd_stages import largest_of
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
    group_step: int


@cache
def task_for(down: Transforms, across: Transforms) -> Callable[..., int]:
    tall, wide, taps_across, taps = down.points, across.points, across.taps, down.taps * across.taps
    transform_down, transform_across = down.weights, across.weights

    def winograd_weights(p: Parameters, weight: Pointer, packed: Pointer, scratch: Pointer, index: int) -> int:
        lanes, panels = lanes_of(packed), -(-p.filters // p.panel)
        group, first = index // panels, index % panels * p.panel
        filters = min(p.panel, p.filters - first)
        width = (filters + lanes - 1) & -lanes
        point = p.channels * width
        weight += (group * p.filters + first) * p.channels * taps
        gains = packed + (group * p.group_step + index % panels * p.channels)
        packed += group * p.group_step + ((panels * p.channels + 15) & -16) + first * p.channels * tall * wide
        halfway, line = scratch + taps * CHANNELS_AT_ONCE * p.panel, taps_across * lanes
        clear(scratch, taps * CHANNELS_AT_ONCE * p.panel)
        for start in range(0, p.channels, CHANNELS_AT_ONCE):
            channels = min(CHANNELS_AT_ONCE, p.channels - start)
            copy_box(p.read, weight + start * p.weight_channel, scratch, (taps, filters, channels))
            for channel in range(channels):
                largest = splat(packed, 0.0)
                for lane in range(0, width, lanes):
                    own, out = scratch + (channel * p.channel + lane), packed + ((start + channel) * width + lane)
                    for j in range(taps_across):
                        largest = max(largest, largest_of(own + j * p.tap, taps_across * p.tap, taps // taps_across))
                        transform_down(own + j * p.tap, taps_across * p.tap, halfway + j * lanes, line)
                    for i in range(tall):
                        transform_across(halfway + i * line, lanes, out + i * wide * point, point)
                gains[start + channel] = max(largest)
        return 0

    return winograd_weights


def in_pieces(weight: np.ndarray, piece: Shape) -> np.ndarray:
    """Each piece of the filter as a run of further channels."""
    filters, channels, rows, columns = weight.shape
    starts = list(product(range(0, rows, piece[0]), range(0, columns, piece[1])))
    pieces = np.zeros((filters, *piece, len(starts), channels), weight.dtype)
    for number, (top, left) in enumerate(starts):
        part = weight[:, :, top : top + piece[0], left : left + piece[1]]
        pieces[:, : part.shape[2], : part.shape[3], number] = part.transpose(0, 2, 3, 1)
    return pieces


def transformed_elements(setting: Setting, down: Transforms, across: Transforms) -> int:
    filters = setting.problem.groups * round_up(setting.problem.filters, setting.lanes)
    return filters * _channels(setting, down, across) * down.points * across.points


def group_elements(setting: Setting, down: Transforms, across: Transforms, panel: int) -> int:
    """A group starts with its gains: for each panel, the largest weight on each channel."""
    gains = ceil_divide(setting.problem.filters, panel) * _channels(setting, down, across)
    return round_up(gains, 16) + transformed_elements(setting, down, across) // setting.problem.groups


def transformed(setting: Setting, down: Transforms, across: Transforms, panel: int) -> Packing:
    problem, piece, channels = setting.problem, (down.taps, across.taps), _channels(setting, down, across)
    taps, is_cut = math.prod(piece), problem.filter_size != piece
    if setting.strides.weight_layout == "channels_first" and not is_cut:
        (weight_tap, weight_channel), (tap, channel) = (1, taps), (panel, taps * panel)
    else:
        (weight_tap, weight_channel), (tap, channel) = (channels, 1), (CHANNELS_AT_ONCE * panel, panel)
    extents = taps, min(panel, problem.filters), min(CHANNELS_AT_ONCE, channels)
    box = Box(extents, (weight_tap, taps * channels, weight_channel), (tap, 1, channel))
    read = box.compile(setting.stored, setting.computed)
    parameters = Parameters(
        problem.filters,
        channels,
        panel,
        weight_channel,
        read,
        tap,
        channel,
        group_elements(setting, down, across, panel),
    )
    tasks = problem.groups * ceil_divide(problem.filters, panel)
    scratch = taps * CHANNELS_AT_ONCE * panel + across.taps * down.points * setting.lanes
    elements = problem.groups * parameters.group_step
    pack = packing_job(setting, task_for(down, across), parameters, tasks, elements, scratch)
    key = "winograd", down.points, across.points, panel
    return Packing(key, (lambda weight: pack(in_pieces(weight, piece))) if is_cut else pack)


def _channels(setting: Setting, down: Transforms, across: Transforms) -> int:
    pieces = map(ceil_divide, setting.problem.filter_size, (down.taps, across.taps))
    return setting.problem.channels * math.prod(pieces)

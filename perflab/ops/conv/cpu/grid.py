"""The output as a grid of blocks, one for each task: a rectangle of pixels by a run of filters."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from perflab.backends.cpu.records import Record, compiled
from perflab.core.layout import Shape, ceil_divide, pieces


class Strides(NamedTuple):
    """Those of an array, in elements. A batch of images is one volume, and each image is a plane."""

    volume: int
    plane: int
    channel: int
    row: int
    column: int


class Coordinates(NamedTuple):
    """A number for each coordinate of an output: its position, or the steps that lead to it in an array."""

    volume: int = 0
    plane: int = 0
    group: int = 0
    row: int = 0
    column: int = 0
    filter: int = 0

    @property
    def within_block(self) -> Shape:
        return self.row, self.column, self.filter


class Block(NamedTuple):
    """`at` is the position of its first output. `front`, `top` and `left` place that output's window in the input."""

    at: Coordinates
    rows: int
    columns: int
    filters: int
    front: int
    top: int
    left: int


def offset(block: Block, steps: Coordinates) -> int:
    """Where a block starts in an array that has these steps."""
    at = block.at
    image = at.volume * steps.volume + at.plane * steps.plane
    return image + at.group * steps.group + at.row * steps.row + at.column * steps.column + at.filter * steps.filter


class BlockShape(NamedTuple):
    """A shape of block, and how many `times` the busiest thread meets it."""

    rows: int
    columns: int
    filters: int
    times: float


class Blocking(Record):
    """`whole` and `block` are (rows, columns, filters). There are `repeats` wholes: the groups, times the planes in
    bundles of `images`. The busiest thread runs `turns` tasks."""

    def __init__(self, whole: Shape, block: Shape, repeats: int, threads: int, images: int = 1) -> None:
        self.whole, self.block, self.repeats, self.threads, self.images = whole, block, repeats, threads, images
        self.counts = tuple(map(ceil_divide, whole, block))
        self.tasks = repeats * math.prod(self.counts)
        self.turns = ceil_divide(self.tasks, threads)

    def shapes(self) -> Iterator[BlockShape]:
        """Blocks are smaller at the edges."""
        share = self.repeats * self.turns / max(self.tasks, 1)
        for (rows, a), (columns, b), (filters, c) in product(*map(pieces, self.whole, self.block)):
            yield BlockShape(rows, columns, filters, a * b * c * share)


class Grid(NamedTuple):
    """Finds each task's block. A volume has so many `planes` of output, which make so many `bundles`.

    `stride` and `padding` are the conv's along (planes, rows, columns). If it `is_depthwise`, a block's filters are
    the channels, and the `groups` are the channel multiplier.
    """

    blocking: Blocking
    groups: int
    planes: int
    bundles: int
    stride: Shape
    padding: Shape
    is_depthwise: bool

    def steps_of(self, array: Strides) -> Coordinates:
        """For an array that has the output's shape."""
        if self.is_depthwise:
            next_group, next_filter = array.channel, array.channel * self.groups
        else:
            next_group, next_filter = array.channel * self.blocking.whole[2], array.channel
        return Coordinates(array.volume, array.plane, next_group, array.row, array.column, next_filter)

    @compiled
    def locate(self, index: int, image: int) -> Block:
        """The block of a task, in one `image` of its bundle. Neighbouring tasks share their weights."""
        height, width, total = self.blocking.whole
        rows, columns, filters = self.blocking.block
        down, across, deep = self.blocking.counts
        rest, column = index // across, index % across * columns
        rest, row = rest // down, rest % down * rows
        rest, first = rest // deep, rest % deep * filters
        rest, group = rest // self.groups, rest % self.groups
        volume, plane = rest // self.bundles, rest % self.bundles * self.blocking.images + image
        at = Coordinates(volume, plane, group, row, column, first)
        front = plane * self.stride[0] - self.padding[0]
        top = row * self.stride[1] - self.padding[1]
        left = column * self.stride[2] - self.padding[2]
        rows, columns, filters = min(rows, height - row), min(columns, width - column), min(filters, total - first)
        return Block(at, rows, columns, filters, front, top, left)

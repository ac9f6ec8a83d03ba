"""The tasks of the separable kernels. Each makes a strip of rows in a run of output planes.

The pass along the width is the costly one, because its neighbours share a vector. So both directions run
it where the volume is smallest when growing: first going forward, and last going backward.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from perflab.backends.cpu.boxes import Copy, clear, copy_box
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import fma, lanes_of, load, store
from perflab.core.layout import Shape
from perflab.ops.upsample.cpu.lines import blend, collect


class Across(NamedTuple):
    """The pass along the width: `enter` copies rows into the order that it wants, and `leave` copies them out.

    If `transposed`, one call takes all rows at once, as lanes. If not, each row takes a call.
    """

    enter: Copy
    leave: Copy
    transposed: int
    step: int
    entered_at: int
    entered_row: int
    resized_at: int
    resized_row: int


class Parameters(NamedTuple):
    """`channels` are those that a task takes together. `block` is (planes, rows).

    Three areas of `area` elements start the scratch. A row in them is `row` elements long. `staging` copies
    between them and the resized volume, unless that is contiguous, when its address is 0.
    """

    depth: Any
    height: Any
    width: Any
    across: Across
    staging: Copy
    source_shape: Shape
    shape: Shape
    source: Shape
    out: Shape
    channels: int
    block: Shape
    row: int
    area: int


class Strip(NamedTuple):
    source: int
    out: int
    planes: range
    top: int
    rows: int


def _locate(p: Parameters, index: int) -> Strip:
    strips, runs, volumes = (-(-p.shape[3] // p.block[1]), -(-p.shape[2] // p.block[0]), p.shape[1] // p.channels)
    rest, top = index // strips, index % strips * p.block[1]
    rest, plane = rest // runs, rest % runs * p.block[0]
    image, channel = rest // volumes, rest % volumes
    return Strip(
        image * p.source[0] + channel * p.source[1],
        image * p.out[0] + channel * p.out[1] + top * p.out[3],
        range(plane, min(plane + p.block[0], p.shape[2])),
        top,
        min(p.block[1], p.shape[3] - top),
    )


def _width_pass(resize: Callable[..., None]) -> Callable[..., None]:
    def along_width(p: Parameters, source: Pointer, target: Pointer, scratch: Pointer, rows: int) -> None:
        across, inputs, outputs = p.across, p.source_shape[4], p.shape[4]
        entered, resized = scratch + across.entered_at, scratch + across.resized_at
        copy_box(across.enter, source, entered, (rows, inputs, p.channels))
        calls, length = (1, rows) if across.transposed else (rows, p.channels)
        for row in range(calls):
            line, out = entered + row * across.entered_row, resized + row * across.resized_row
            resize(line, out, p.width, inputs, outputs, across.step, length)
        copy_box(across.leave, resized, target, (rows, outputs, p.channels))

    return along_width


@cache
def forward_task(resize: Callable[..., None]) -> Callable[..., int]:
    along_width = _width_pass(resize)

    def separable(p: Parameters, x: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strip, height, widened = _locate(p, index), p.height, scratch + 2 * p.area
        first = height.low[strip.top]
        source_rows = height.high[strip.top + strip.rows - 1] + 1 - first
        x += strip.source + first * p.source[3]
        # Input planes, resized in width and height, are kept while outputs need them: even ones in the
        # first area and odd ones in the second. Later outputs never need earlier planes.
        newest = -1
        for d in strip.planes:
            near, far = p.depth.low[d], p.depth.high[d]
            for plane in range(max(near, newest + 1), far + 1):
                along_width(p, x + plane * p.source[2], widened, scratch, source_rows)
                for row in range(strip.rows):
                    h, kept = strip.top + row, scratch + ((plane & 1) * p.area + row * p.row)
                    above, below = (
                        widened + (height.low[h] - first) * p.row,
                        widened + (height.high[h] - first) * p.row,
                    )
                    blend(above, below, height, h, kept, p.row)
            newest = far
            low, high, target = (
                scratch + (near & 1) * p.area,
                scratch + (far & 1) * p.area,
                out + (strip.out + d * p.out[2]),
            )
            if p.staging.address:
                blend(low, high, p.depth, d, widened, strip.rows * p.row)
                copy_box(p.staging, widened, target, (strip.rows, p.shape[4], p.channels))
            else:
                blend(low, high, p.depth, d, target, strip.rows * p.row)
        return 0

    return separable


@cache
def backward_task(resize: Callable[..., None]) -> Callable[..., int]:
    along_width = _width_pass(resize)

    def gather(p: Parameters, grad: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strip, depth, height = _locate(p, index), p.depth, p.height
        flattened, shortened, staged = scratch, scratch + p.area, scratch + 2 * p.area
        first, last = height.first[strip.top], strip.top + strip.rows - 1
        source_rows = height.first[last] + height.start[last + 1] - height.start[last] - first
        grad += strip.source + first * p.source[3]
        length = source_rows * p.row
        for d in strip.planes:
            planes = grad + depth.first[d] * p.source[2]
            if p.staging.address:
                clear(flattened, length)
                for k in range(depth.start[d + 1] - depth.start[d]):
                    copy_box(p.staging, planes + k * p.source[2], staged, (source_rows, p.source_shape[4], p.channels))
                    weight = depth.weight[depth.start[d] + k]
                    for at in range(0, length, lanes_of(scratch)):
                        store(flattened, at, fma(weight, load(staged, at, length - at), load(flattened, at)))
            else:
                collect(planes, p.source[2], depth, d, flattened, length)
            for row in range(strip.rows):
                h = strip.top + row
                collect(flattened + (height.first[h] - first) * p.row, p.row, height, h, shortened + row * p.row, p.row)
            along_width(p, shortened, out + (strip.out + d * p.out[2]), scratch, strip.rows)
        return 0

    return gather

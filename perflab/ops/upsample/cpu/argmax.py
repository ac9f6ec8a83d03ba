"""Linear resampling and then an argmax over the channels, with no resized logits in memory.

A task takes a strip of a short run of planes. It resizes one class after another as the separable kernel does, but
the pass along the depth ends in a comparison with the best value so far. So scratch holds a value and a label for each
output of the task, however many classes there are. Each class gets the same arithmetic, so equal logits stay tied.
"""

import math

from llvmlite import ir

from perflab.backends.cpu.maths.primitives import where
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Emitter, Pointer, primitive
from perflab.backends.cpu.vectors import fma, lanes_of, load, splat, store
from perflab.core.kernel import Work
from perflab.core.layout import ceil_divide
from perflab.ops.upsample.cpu.passes import Method, resize_doubled
from perflab.ops.upsample.cpu.separable import Forward

# Each run resizes again an input plane that its neighbour did. In runs this long that no longer matters.
MOST_PLANES = 16


@primitive(lambda value, pointer: value)
def as_if_stored(e: Emitter, value: ir.Value, pointer: ir.Value) -> ir.Value:
    """Resized float16 logits would be float16 too, and that rounding makes ties."""
    if e.types[1].element != "float16":
        return value
    return e.convert(e.convert(value, e.types[1].stored), value.type.element)


class Argmax(Forward):
    # From `plan`. Each plane of a run has an area from `best_at` on for its values, and one for its labels.
    classes: int
    best_at: int

    def plan(self, method: Method) -> None:
        super().plan(method)
        self.classes = self.volumes.channels
        self.best_at = self.reserve(2 * self.strips.planes * self.lines.area)

    def least_operations(self) -> float:
        return math.prod(self.volumes.resized_shape) / self.lanes

    def run_planes(self, strip_channels: int, strip_rows: int, threads: int) -> int:
        depth, height, width = self.volumes.axes
        if depth.is_kept:
            return 1
        fitting = self.in_l2(1 / 2) // (2 * max(strip_rows, int(strip_rows * height.step)) * width.outputs)
        planes = min(max(fitting, 4), MOST_PLANES, super().run_planes(strip_channels, strip_rows, threads))
        return ceil_divide(depth.outputs, ceil_divide(depth.outputs, planes))

    def work(self) -> Work:
        strips = self.strips
        planes = ceil_divide(strips.tasks, strips.threads) * strips.shape[2] / strips.counts[1]
        return {**super().work(), "comparisons": planes * self.classes * strips.rows * self.lines.row / self.lanes}

    @compiled
    def compare(self, x: Pointer, scratch: Pointer, d: int, label: int, best: Pointer, length: int) -> None:
        """As in torch, the first of equal values wins, and a NaN is larger than any number."""
        depth, labels, own_label = self.tables.depth, best + self.lines.area, splat(scratch, label)
        low, high = self.area_of(depth.low[d], scratch), self.area_of(depth.high[d], scratch)
        low_weight, high_weight = depth.low_weight[d], depth.high_weight[d]
        for at in range(0, length, lanes_of(scratch)):
            value = as_if_stored(fma(low_weight, load(low, at), load(high, at) * high_weight), x)
            if label == 0:
                store(best, at, value)
                store(labels, at, own_label)
            else:
                so_far = load(best, at)
                stays = (value <= so_far) | (so_far != so_far)
                store(best, at, where(stays, so_far, value))
                store(labels, at, where(stays, load(labels, at), own_label))

    @compiled
    def task(self, x: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strips, strip, lines = self.strips, self.strips.locate(index), self.lines
        for label in range(self.classes):
            logits, best, held = x + (strip.source + label * strips.source[1]), scratch + self.best_at, (-1, -1)
            for d in strip.planes:
                held = self.hold_planes(logits, scratch, strip, d, held)
                self.compare(x, scratch, d, label, best, strip.rows * lines.row)
                best += 2 * lines.area
        labels = scratch + (self.best_at + lines.area)
        for d in strip.planes:
            lines.staging.copy(labels, out + (strip.out + d * strips.out[2]), (strip.rows, lines.row, 1), scratch)
            labels += 2 * lines.area
        return 0


class ArgmaxDoubled(Argmax):
    resize = resize_doubled


KERNELS = (
    Argmax.kernel("argmax_separable", "one class at a time, the width on transposed strips", "transposed"),
    ArgmaxDoubled.kernel("argmax_separable_2x", "one class at a time, an exactly doubled width by shuffles", "doubled"),
)

"""The formula as written, one element at a time.

Forward reads eight neighbours for each output, or the nearest. It touches only the inputs that it needs, so it wins
when a volume shrinks a lot. Backward gathers each input's share of the gradient, so no two threads add to one
element. Nothing is kept between outputs, so there is no scratch. A task makes about 4,096 elements of one plane.
"""

import math

from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import threads_for, traffic
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Work
from perflab.ops.upsample.cpu.conversions import converted
from perflab.ops.upsample.cpu.resampling import STRIP_SIZES, Resampling

# An output takes about so many times as long if each of its inputs must be converted, as integers are.
CONVERTING_EFFORT = 2.5


class Plain(Resampling):
    def plan(self) -> None:
        self.check_taps()
        rows, columns = self.volumes.output_shape[3:]
        threads = threads_for(8 * sum(self.counts().values()), self.problem.least_bytes, self.target)
        rows = self.parameter("rows", min(4096 // columns or 1, rows), STRIP_SIZES, "rows in a strip")
        self.strips = self.cut(channels=1, planes=1, rows=rows, threads=threads)

    def counts(self) -> Work:
        """The work of all the threads together."""
        volumes = self.volumes
        outputs = math.prod(volumes.output_shape)
        effort = CONVERTING_EFFORT if self.stored.vector != self.computed.vector else 1
        counts: dict[str, float] = {"elements": effort * outputs, "rows": outputs // volumes.output_shape[4]}
        if volumes.backward:
            depth, height, width = volumes.axes
            gathered = volumes.batch * volumes.channels * depth.outputs * height.outputs
            counts["gathered rows"] = 4 * gathered * width.inputs
            counts["gathered taps"] = 8 * math.prod(volumes.resized_shape)
        # Where the width is not the fastest axis of an array, each element takes up to a cache line.
        spacing = max(abs(strides[4]) for strides in self.strides)
        counts["scattered elements"] = outputs * min(spacing / 16, 1) if spacing > 1 else 0
        return counts

    def work(self) -> Work:
        own = {term: count / self.strips.threads for term, count in self.counts().items()}
        return traffic(self.problem.least_bytes, self.strips.threads, self.target) | own


class OneTap(Plain):
    def check_taps(self) -> None:
        if not self.volumes.copies:
            raise Rejected("only copies the nearest input, in its own type")

    @compiled
    def task(self, x: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strips, strip = self.strips, self.strips.locate(index)
        depth, height, width = self.tables.depth, self.tables.height, self.tables.width
        _, _, plane, row, column = strips.source
        for d in strip.planes:
            line = out + (strip.out + d * strips.out[2])
            for h in range(strip.top, strip.top + strip.rows):
                source = x + (strip.source + depth.low[d] * plane + height.low[h] * row)
                for w in range(strips.shape[4]):
                    line[w * strips.out[4]] = source[width.low[w] * column]
                line += strips.out[3]
        if self.margin.is_there:
            self.margin.fill(out, strips, strip, 1)
        return 0


class EightTap(Plain):
    def check_taps(self) -> None:
        super().check_taps()
        if self.volumes.order == 0:
            raise Rejected("blends, and each output here has one input")

    @compiled
    def task(self, x: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strips, strip = self.strips, self.strips.locate(index)
        depth, height, width = self.tables.depth, self.tables.height, self.tables.width
        _, _, plane, row, column = strips.source
        for d in strip.planes:
            near, far = x + (strip.source + depth.low[d] * plane), x + (strip.source + depth.high[d] * plane)
            line = out + (strip.out + d * strips.out[2])
            for h in range(strip.top, strip.top + strip.rows):
                top, bottom = height.low[h] * row, height.high[h] * row
                a, b = depth.low_weight[d] * height.low_weight[h], depth.low_weight[d] * height.high_weight[h]
                c, e = depth.high_weight[d] * height.low_weight[h], depth.high_weight[d] * height.high_weight[h]
                for w in range(strips.shape[4]):
                    i, j = width.low[w] * column, width.high[w] * column
                    left = a * near[top + i] + b * near[bottom + i] + (c * far[top + i] + e * far[bottom + i])
                    right = a * near[top + j] + b * near[bottom + j] + (c * far[top + j] + e * far[bottom + j])
                    line[w * strips.out[4]] = converted(width.low_weight[w] * left + width.high_weight[w] * right, out)
                line += strips.out[3]
        if self.margin.is_there:
            self.margin.fill(out, strips, strip, 1)
        return 0


class GatherTaps(Plain):
    gathers = True

    @compiled
    def task(self, grad: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strips, strip = self.strips, self.strips.locate(index)
        depth, height, width = self.tables.depth, self.tables.height, self.tables.width
        _, _, plane, row, column = strips.source
        for d in strip.planes:
            line = out + (strip.out + d * strips.out[2])
            depth_weights, planes = depth.taps_of(d)
            for h in range(strip.top, strip.top + strip.rows):
                corner = grad + (strip.source + depth.first[d] * plane + height.first[h] * row)
                height_weights, rows = height.taps_of(h)
                for w in range(strips.shape[4]):
                    width_weights, columns = width.taps_of(w)
                    total = 0.0  # float64: one input may gather millions of terms
                    for i in range(planes):
                        for j in range(rows):
                            taps, part = corner + (i * plane + j * row + width.first[w] * column), 0.0
                            for k in range(columns):
                                part += width_weights[k] * taps[k * column]
                            total += part * depth_weights[i] * height_weights[j]
                    line[w * strips.out[4]] = total
                line += strips.out[3]
        return 0


NEAREST = OneTap.kernel("one_tap", "the nearest input for each output")
FORWARD = EightTap.kernel("eight_tap", "eight neighbours for each output")
BACKWARD = GatherTaps.kernel("gather_taps", "each input gathers its own taps")

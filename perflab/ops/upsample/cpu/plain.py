"""The formula as written, one element at a time.

Forward reads eight neighbours for each output. It touches only the inputs that it needs, so it wins when a
volume shrinks a lot. Backward gathers each input's share of the gradient, so no two threads add to one element.
Nothing is kept between outputs, so there is no scratch. A task makes about 4,096 elements of one plane.
"""

import math

from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import threads_for, traffic
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Work
from perflab.ops.upsample.cpu.lines import taps_of
from perflab.ops.upsample.cpu.resampling import STRIP_SIZES, Resampling


class EightTap(Resampling):
    def plan(self) -> None:
        rows, columns = self.problem.output_shape[3:]
        threads = threads_for(8 * sum(self.counts().values()), self.problem.least_bytes, self.target)
        rows = self.parameter("rows", min(4096 // columns or 1, rows), STRIP_SIZES, "rows in a strip")
        self.strips = self.cut(channels=1, planes=1, rows=rows, threads=threads)

    def counts(self) -> Work:
        """The work of all the threads together."""
        problem = self.problem
        outputs = math.prod(problem.output_shape)
        counts: dict[str, float] = {"elements": outputs, "rows": outputs // problem.output_shape[4]}
        if problem.backward:
            volumes = math.prod(problem.input_shape[:2])
            depth, height, width = problem.axes
            counts["gathered rows"] = volumes * 4 * depth.outputs * height.outputs * width.inputs
            counts["gathered taps"] = volumes * 8 * math.prod(problem.size)
        is_scattered = problem.layout == "channels_last"
        counts["scattered elements"] = outputs * min(problem.input_shape[1] / 16, 1) if is_scattered else 0
        return counts

    def work(self) -> Work:
        own = {term: count / self.strips.threads for term, count in self.counts().items()}
        return traffic(self.problem.least_bytes, self.strips.threads, self.target) | own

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
                    line[w * strips.out[4]] = width.low_weight[w] * left + width.high_weight[w] * right
                line += strips.out[3]
        return 0


class GatherTaps(EightTap):
    @compiled
    def task(self, grad: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strips, strip = self.strips, self.strips.locate(index)
        depth, height, width = self.tables.depth, self.tables.height, self.tables.width
        _, _, plane, row, column = strips.source
        for d in strip.planes:
            line = out + (strip.out + d * strips.out[2])
            depth_weights, planes = taps_of(depth, d)
            for h in range(strip.top, strip.top + strip.rows):
                corner = grad + (strip.source + depth.first[d] * plane + height.first[h] * row)
                height_weights, rows = taps_of(height, h)
                for w in range(strips.shape[4]):
                    width_weights, columns = taps_of(width, w)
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


FORWARD = EightTap.kernel("eight_tap", "eight neighbours for each output")
BACKWARD = GatherTaps.kernel("gather_taps", "each input gathers its own taps")

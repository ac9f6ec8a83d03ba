"""The formula as written, one element at a time.

Forward reads eight neighbours for each output. It touches only the inputs that it needs, so it wins when a
volume shrinks a lot. Backward gathers each input's share of the gradient, so no two threads add to one element.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from perflab.backends.cpu.traffic import threads_for, traffic
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable, Kernel, Work
from perflab.core.layout import Shape
from perflab.core.target import Target
from perflab.ops.upsample.cpu.setting import Setting, Strides
from perflab.ops.upsample.problem import UpsampleProblem


class Parameters(NamedTuple):
    """A task is one plane of the output, or `rows` rows of it."""

    depth: Any
    height: Any
    width: Any
    shape: Shape
    source: Shape
    out: Shape
    rows: int


def _locate(p: Parameters, index: int) -> tuple[int, int, int, range]:
    """The offsets of the source volume and of the output plane, the plane's number, and the task's rows."""
    strips = -(-p.shape[3] // p.rows)
    rest, row = index // strips, index % strips * p.rows
    rest, d = rest // p.shape[2], rest % p.shape[2]
    image, channel = rest // p.shape[1], rest % p.shape[1]
    source = image * p.source[0] + channel * p.source[1]
    return (source, image * p.out[0] + channel * p.out[1] + d * p.out[2], d, range(row, min(row + p.rows, p.shape[3])))


def eight_tap(p: Parameters, x: Pointer, out: Pointer, _: Pointer, index: int) -> int:
    volume, plane, d, rows = _locate(p, index)
    depth, height, width = p.depth, p.height, p.width
    near, far = x + (volume + depth.low[d] * p.source[2]), x + (volume + depth.high[d] * p.source[2])
    for h in rows:
        top, bottom = height.low[h] * p.source[3], height.high[h] * p.source[3]
        a, b = depth.low_weight[d] * height.low_weight[h], depth.low_weight[d] * height.high_weight[h]
        c, e = depth.high_weight[d] * height.low_weight[h], depth.high_weight[d] * height.high_weight[h]
        for w in range(p.shape[4]):
            i, j = width.low[w] * p.source[4], width.high[w] * p.source[4]
            left = a * near[top + i] + b * near[bottom + i] + (c * far[top + i] + e * far[bottom + i])
            right = a * near[top + j] + b * near[bottom + j] + (c * far[top + j] + e * far[bottom + j])
            out[plane + h * p.out[3] + w * p.out[4]] = width.low_weight[w] * left + width.high_weight[w] * right
    return 0


def gather_taps(p: Parameters, grad: Pointer, out: Pointer, _: Pointer, index: int) -> int:
    volume, plane, d, rows = _locate(p, index)
    depth, height, width = p.depth, p.height, p.width
    for h in rows:
        for w in range(p.shape[4]):
            corner = (
                volume + depth.first[d] * p.source[2] + height.first[h] * p.source[3] + width.first[w] * p.source[4]
            )
            total = 0.0  # float64: one input may gather millions of terms
            for i in range(depth.start[d + 1] - depth.start[d]):
                for j in range(height.start[h + 1] - height.start[h]):
                    row, line = grad + (corner + i * p.source[2] + j * p.source[3]), 0.0
                    for k in range(width.start[w + 1] - width.start[w]):
                        line += width.weight[width.start[w] + k] * row[k * p.source[4]]
                    total += line * depth.weight[depth.start[d] + i] * height.weight[height.start[h] + j]
            out[plane + h * p.out[3] + w * p.out[4]] = total
    return 0


def _counts(problem: UpsampleProblem) -> dict[str, float]:
    outputs = math.prod(problem.output_shape)
    counts: dict[str, float] = {"elements": outputs, "rows": outputs // problem.output_shape[4]}
    if problem.backward:
        volumes, (depth, height, width) = math.prod(problem.input_shape[:2]), problem.axes
        counts["gathered rows"] = volumes * 4 * depth.outputs * height.outputs * width.inputs
        counts["gathered taps"] = volumes * 8 * math.prod(problem.size)
    if problem.layout == "channels_last":
        counts["scattered elements"] = outputs * min(problem.input_shape[1] / 16, 1)
    return counts


def _threads(problem: UpsampleProblem, target: Target) -> int:
    return threads_for(8 * sum(_counts(problem).values()), problem.least_bytes, target)


def _work(problem: UpsampleProblem, target: Target) -> Work:
    threads = _threads(problem, target)
    return traffic(problem.least_bytes, threads, target) | {term: n / threads for term, n in _counts(problem).items()}


def _build(problem: UpsampleProblem, target: Target, strides: Sequence[Shape]) -> Executable:
    setting, shape = Setting(problem, target, Strides(*strides)), problem.output_shape
    rows = min(max(4096 // shape[4], 1), shape[3])
    depth, height, width = setting.tables()
    parameters = Parameters(depth, height, width, shape, *setting.strides, rows)
    tasks = math.prod(shape[:3]) * -(-shape[3] // rows)
    return setting.job(gather_taps if problem.backward else eight_tap, parameters, tasks, _threads(problem, target), 0)


FORWARD = Kernel("eight_tap", "eight neighbours for each output", _work, _build)
BACKWARD = Kernel("gather_taps", "each input gathers its own taps", _work, _build)

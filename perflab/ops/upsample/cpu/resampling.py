"""What every resampling kernel shares. A task makes a strip: some rows of a run of planes of the result."""

from typing import Any, NamedTuple

from perflab.backends.cpu.design import Design
from perflab.backends.cpu.records import compiled
from perflab.core.kernel import Executable
from perflab.core.layout import ceil_divide
from perflab.ops.upsample.problem import UpsampleProblem

# The counts of rows and of planes that are worth trying.
STRIP_SIZES = 1, 2, 4, 8, 16, 32, 64, 128


class Strip(NamedTuple):
    """`source` is the offset of its volume, and `out` that of its first row in the volume's first plane."""

    source: int
    out: int
    planes: range
    top: int
    rows: int


class Resampling(Design):
    """A `plan` sets the `threads`, and calls `cut`. The `task` finds a table for each axis in `depth`, `height` and
    `width`, and the arrays' strides in `source` and `out`."""

    problem: UpsampleProblem
    threads: int
    depth: Any
    height: Any
    width: Any

    def cut(self, channels: int, planes: int, rows: int) -> None:
        """A task takes one channel, or all of them."""
        self.shape, (self.source, self.out) = self.problem.output_shape, self.strides
        self.channels, self.planes, self.rows = channels, planes, rows
        self.counts = self.shape[1] // channels, ceil_divide(self.shape[2], planes), ceil_divide(self.shape[3], rows)
        self.tasks = self.shape[0] * self.counts[0] * self.counts[1] * self.counts[2]

    @compiled
    def locate(self, index: int) -> Strip:
        volumes, runs, strips = self.counts
        rest, top = index // strips, index % strips * self.rows
        rest, plane = rest // runs, rest % runs * self.planes
        image, channel = rest // volumes, rest % volumes
        source = image * self.source[0] + channel * self.source[1]
        out = image * self.out[0] + channel * self.out[1] + top * self.out[3]
        planes = range(plane, min(plane + self.planes, self.shape[2]))
        return Strip(source, out, planes, top, min(self.rows, self.shape[3] - top))

    def build(self) -> Executable:
        problem, pointers = self.problem, (self.stored, self.stored, self.computed)
        problem.check_tables_fit()
        self.depth, self.height, self.width = (
            axis.contributors(self.dtype) if problem.backward else axis.neighbours(self.dtype) for axis in problem.axes
        )
        job = self.job(pointers, self.tasks, self.threads)
        return Executable(job.run, job.routines)

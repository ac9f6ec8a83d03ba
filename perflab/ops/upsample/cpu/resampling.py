"""What every resampling kernel shares. A task makes a strip: some rows of a run of planes of the result."""

import math
from typing import Any, NamedTuple

from perflab.backends.cpu.design import Design
from perflab.backends.cpu.records import compiled
from perflab.core.kernel import Executable
from perflab.core.layout import Shape, ceil_divide
from perflab.ops.upsample.coordinates import Axis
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


class Strips(NamedTuple):
    """The result, of `shape`, as so many `tasks`. `source` and `out` are the strides of the two arrays.

    A strip has at most so many `planes` and `rows`. An image has `counts` volumes, runs of planes, and runs of rows.
    """

    shape: Shape
    source: Shape
    out: Shape
    planes: int
    rows: int
    counts: Shape
    tasks: int
    threads: int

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


class Tables(NamedTuple):
    """For each axis, its `Neighbours` going forward and its `Contributors` going backward."""

    depth: Any
    height: Any
    width: Any


class Resampling(Design):
    """A kernel's `plan` assigns the `strips`, from `cut`."""

    problem: UpsampleProblem
    strips: Strips
    # From `build`.
    tables: Tables

    def cut(self, channels: int, planes: int, rows: int, threads: int) -> Strips:
        """A task takes one channel, or all of them."""
        shape = self.problem.output_shape
        source, out = self.strides
        counts = shape[1] // channels, ceil_divide(shape[2], planes), ceil_divide(shape[3], rows)
        return Strips(shape, source, out, planes, rows, counts, shape[0] * math.prod(counts), threads)

    def build(self) -> Executable:
        problem = self.problem
        problem.check_tables_fit()
        table_of = Axis.contributors if problem.backward else Axis.neighbours
        self.tables = Tables(*(table_of(axis, self.dtype) for axis in problem.axes))
        job = self.job((self.stored, self.stored, self.computed), self.strips.tasks, self.strips.threads)
        return Executable(job.run, job.routines)

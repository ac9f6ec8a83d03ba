"""An operation that the package has never seen gets all that its own operations get."""

from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import numpy as np

import perflab
from perflab.core.arguments import frozen
from perflab.core.kernel import Executable, Kernel, Parameter
from perflab.core.operation import OPERATIONS, Operation
from perflab.core.problem import Problem, Spec
from perflab.dispatch.rates import Calibration, calibration_path
from perflab.figures import result_figures
from perflab.measure.checking import check_kernels
from perflab.runtime.call import call
from perflab.workloads.workload import Layer, Workload
from tests.helpers import randn


# Emptied, so that the calibration has only the toy to measure.
@patch.dict(OPERATIONS, clear=True)
def test_a_toy_operation_is_planned_checked_calibrated_benchmarked_compared_and_drawn(cache, tmp_path):
    @dataclass(frozen=True)
    class RowSums(Problem):
        rows: int
        columns: int
        dtype: np.dtype = np.dtype("float32")  # noqa: RUF009
        operation = "row_sums"
        inputs = property(lambda self: (Spec.dense((self.rows, self.columns), self.dtype),))
        outputs = property(lambda self: (Spec.dense((self.rows, 1), self.dtype),))
        flops = property(lambda self: self.rows * self.columns)

    def row_sums(x, *, out=None, kernel=None, device=None):
        return call(toy, (x,), frozen(), out, kernel, device)

    def at_once(problem, target, strides):
        def run(x, out):
            np.sum(x, 1, out=out, keepdims=True)

        return Executable(run)

    def in_blocks(problem, target, strides, block=1):
        def run(x, out):
            for row in range(0, problem.rows, block):
                out[row : row + block, 0] = x[row : row + block].sum(1)

        return Executable(run)

    toy = Operation(
        function=row_sums,
        arrays=("x",),
        problem=lambda x: RowSums(*x.shape, x.dtype),
        kernels=(
            Kernel(
                "in_blocks",
                "a few rows at a time",
                lambda problem, target, block=1: {"calls": problem.rows / block, "elements": problem.flops},
                in_blocks,
                parameters=lambda problem, target: {"block": Parameter(1, (1, 8), "rows in a block")},
            ),
            Kernel("at_once", "one call", lambda problem, target: {"calls": 1, "elements": problem.flops}, at_once),
        ),
        reference=lambda problem, x: x.astype(np.float64).sum(1, keepdims=True),
        samples=lambda rng, device: [RowSums(*map(int, rng.integers(100, 400, 2))) for _ in range(8)],
        awkward=lambda: [RowSums(5, 7)],
        call=lambda problem, inputs: partial(row_sums, *inputs),
    )

    x = randn(300, 20)
    assert [c.reason()[:10] for c in perflab.explain(row_sums, x).candidates] == ["not priced"] * 2
    np.testing.assert_allclose(row_sums(x, kernel="in_blocks[block=8]")[:, 0], x.sum(1), atol=1e-5)
    assert [(check.kernel, check.passed) for check in check_kernels(toy)] == [("in_blocks", True), ("at_once", True)]

    perflab.calibrate(device="cpu", progress=False)
    assert set(Calibration.read(calibration_path()).rates[2]) == {"in_blocks", "at_once"}
    plan = perflab.explain(row_sums, x, kernel="in_blocks[block=8]")
    assert plan["in_blocks[block=8]"].terms.get("calls") == plan["in_blocks"].terms["calls"] / 8
    assert all(np.isfinite(candidate.seconds) for candidate in plan.candidates)

    workload = Workload("toy", (Layer("tall", 1, RowSums(300, 4)), Layer("wide", 2, RowSums(4, 300))))
    table = perflab.benchmark(workload, out=tmp_path / "toy.jsonl", effort="quick", progress=False)
    assert table.groupby("rows").size().to_dict() == {4: 2, 300: 2}
    assert list(table[table.contender == "in_blocks"].parameters) == [{"block": 1}] * 2

    comparison = perflab.compare(tmp_path / "toy.jsonl", tmp_path / "toy.jsonl")
    assert (comparison.verdict, list(comparison.table.layer[:2])) == ("no regression", ["tall", "wide"])

    drawn = {trace.name for trace in result_figures.predicted_against_measured(table).data}
    assert {"in_blocks", "at_once", "chosen"} <= drawn
    assert set(result_figures.plan_bars(plan).data[0].y) == {"in_blocks", "in_blocks[block=8]", "at_once"}
    assert len(result_figures.roofline(table).data) >= 3

"""An operation that the package has never seen gets all that its own get, through public names alone."""

import numpy as np
import pytest

import perflab
import perflab.lab

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("error::perflab.TuningWarning")]


def matrix(rows, count):
    return None if rows == count else (np.random.default_rng(0).standard_normal((rows, count), np.float32),)


@pytest.fixture
def row_sums():
    @perflab.operation(inputs=matrix, sizes={"rows": [4, 300], "count": [4, 20]})
    def row_sums(x):
        return np.array([sum(row) for row in x], x.dtype)

    @row_sums.kernel(params={"block": [1, 8]}, rejects=lambda x, block: block > len(x) and "too few rows")
    def in_blocks(x, block):
        """A few rows at a time."""
        return np.concatenate([x[row : row + block].sum(1) for row in range(0, len(x), block)])

    perflab.register(lambda x: x.sum(1), operation=row_sums, name="at_once")
    return row_sums


def test_a_toy_operation_is_planned_tuned_benchmarked_compared_and_drawn(row_sums, tmp_path):
    (x,), results = matrix(300, 20), tmp_path / "toy.jsonl"
    assert [c.reason()[:10] for c in perflab.explain(row_sums, x).candidates] == ["not priced"] * 4
    np.testing.assert_allclose(row_sums(x, kernel="in_blocks[block=8]"), x.sum(1), atol=1e-5)

    tuning = row_sums.tune(600, progress=False)
    plan = perflab.explain(row_sums, x)
    assert not tuning.failures and all(np.isfinite(candidate.seconds) for candidate in plan.candidates)
    assert plan["in_blocks[block=8]"].reason() == "A few rows at a time."
    assert {trace.name for trace in tuning.times().data} == {candidate.name for candidate in plan.candidates}

    table = perflab.benchmark(row_sums, out=results, effort="quick", progress=False)
    assert table.groupby(["rows", "count"]).size().to_dict() == {(4, 20): 3, (300, 4): 4, (300, 20): 4}
    assert list(table[table.chosen & (table.rows == 300) & (table["count"] == 20)].contender) == [plan.chosen]
    assert set(table.block.dropna()) == {1, 8} and table.predicted_seconds.notna().all()
    assert list(perflab.load_results(results).seconds) == list(table.seconds)

    comparison = perflab.compare(results, results)
    assert (comparison.verdict, list(comparison.table.layer[:3])) == ("no regression", list(table.layer.unique()))
    drawn = perflab.lab.CompareRuns(old=results, new=results).times()
    assert f"{plan.chosen}, new" in [trace.name for trace in drawn.data]


def test_a_benchmark_needs_no_tuning_takes_any_sizes_and_times_nothing_that_is_wrong(row_sums):
    table = perflab.benchmark(row_sums, sizes={"rows": [9, 1000]}, effort="quick", progress=False)
    assert list(table.layer.unique()) == ["rows=9, count=20", "rows=1000, count=20"]
    assert list(table[table.chosen].contender) == ["reference"] * 2
    row_sums.kernel(lambda x: x[:, 1:].sum(1), name="skips")
    with pytest.raises(perflab.WrongAnswerError, match="skips on 'rows=4, count=20' is off"):
        perflab.benchmark(row_sums, progress=False)
    row_sums.remove("skips")
    assert "skips" not in repr(row_sums)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda op: perflab.benchmark(op, sizes={"n": [1]}), "'n' is not a size of row_sums"),
        (lambda op: perflab.benchmark(op, sizes={"rows": [20]}), "returned None for every size"),
        (lambda op: perflab.benchmark(op, device="cuda"), "device is for a workload"),
        (lambda op: perflab.benchmark("resnet18", sizes={"rows": [1]}), "sizes is for an operation"),
        (lambda op: op.tune(workload="resnet18"), "tuned over its sizes"),
        (lambda op: op.remove("reference"), "not a candidate added to row_sums"),
    ],
    ids=range(6),
)
def test_bad_arguments(row_sums, misuse, message):
    with pytest.raises(perflab.InputError, match=message):
        misuse(row_sums)

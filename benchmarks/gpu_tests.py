"""`python -m benchmarks.gpu_tests RESULTS SCRATCH`: one of the GPU check's test processes, which share one queue.

Each takes the next test that none has claimed. It ends at its first failure, which may have spoilt CUDA or left a
stream capturing, and the check starts another in its place.
"""

import ast
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

TESTS = Path(__file__).parents[1] / "tests"
# A test that takes one of these runs on hardware.
GPU_FIXTURES = {"gpu", "cuda_torch", "transfers"}
# It has the code that the stand-in can say least about.
FIRST_FILE = TESTS / "backends" / "test_gpu_program.py"
OUTCOMES = "tests.txt"
WAITING, STARTED = "not run", "did not finish"


def gpu_test_files() -> list[Path]:
    """They are found by their text, since importing the other files would need packages that the host lacks."""

    def has_gpu_tests(path: Path) -> bool:
        functions = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef))
        return any(argument.arg in GPU_FIXTURES for function in functions for argument in function.args.args)

    return sorted(filter(has_gpu_tests, TESTS.rglob("test_*.py")), key=lambda path: (path != FIRST_FILE, path))


def outcomes(results: Path) -> dict[str, str]:
    """The last word on each test."""
    found: dict[str, str] = {}
    for line in (results / OUTCOMES).read_text().splitlines() if (results / OUTCOMES).exists() else ():
        outcome, _, test = line.partition("\t")
        # Another process may have run a test before the list was written.
        if outcome != WAITING or test not in found:
            found[test] = outcome
    return found


def are_some_waiting(results: Path) -> bool:
    return WAITING in outcomes(results).values()


class Queue:
    """A pytest plugin. It prints each failure at once, since its process may be stopped before pytest's report."""

    def __init__(self, results: Path, scratch: Path) -> None:
        self._results, self._claims = results, scratch / "claims"
        self._claims.mkdir(exist_ok=True)
        self._outcome = ""

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            print(report.longreprtext, file=sys.__stdout__)
            self._note(report.outcome, [report.nodeid])

    def pytest_runtestloop(self, session: Any) -> bool:
        failed_before = session.testsfailed
        if self._claim("list"):
            self._note(WAITING, [item.nodeid for item in session.items])
        for number, item in enumerate(session.items):
            if self._claim(str(number)):
                self._note(STARTED, [item.nodeid])
                self._outcome = "passed"
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
                self._note(self._outcome, [item.nodeid])
                if session.testsfailed > failed_before:
                    break
        return True

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}\n{report.capstderr}", file=sys.__stdout__)
        if not report.passed and self._outcome != "failed":
            self._outcome = report.outcome

    def _claim(self, name: str) -> bool:
        try:
            (self._claims / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _note(self, outcome: str, tests: Iterable[str]) -> None:
        """In one write, so that the processes' lines do not mingle."""
        with (self._results / OUTCOMES).open("ab", buffering=0) as file:
            file.write("".join(f"{outcome}\t{test}\n" for test in tests).encode())


def main(arguments: Sequence[str], marker: str = "gpu", plugins: Sequence[object] = ()) -> int:
    import pytest

    results, scratch = map(Path, arguments)
    # Without a GPU the tests would skip, and so seem to pass. The host's own plugins are unknown to us.
    os.environ.update(PERFLAB_TEST_GPU="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    options = ["-v", "--tb=short", "--no-summary", "-m", marker, "-p", "hypothesispytest", "-p", "no:cacheprovider"]
    options.append(f"--basetemp={scratch / str(os.getpid())}")
    return pytest.main([*options, *map(str, gpu_test_files())], [Queue(results, scratch), *plugins])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Times two trees side by side. Both are alive at once and take turns, so the host's moods reach them equally.

A process has luck of its own, in where its code and arrays lie. So both are restarted until the verdict is clear.
"""

from __future__ import annotations

import os
import random
import site
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from perflab.core.arguments import positive
from perflab.core.errors import InputError
from perflab.core.files import locked, write_atomically
from perflab.measure.comparison import (
    DEFAULT_THRESHOLD,
    ONLY_NEW,
    Comparison,
    check_threshold,
    compare_measurements,
    no_comparison,
    unjudged_notes,
)
from perflab.measure.paired import MIN_RESTARTS, paired_change
from perflab.measure.progress import progress_bar
from perflab.measure.records import Measurement, as_lines, new_run, provenance
from perflab.measure.timing import in_rounds
from perflab.measure.worker import Worker, WorkerError
from perflab.workloads.workload import load_workload

SIDES = "old", "new"
SUMMARY = "summary.md"
ROUND_SECONDS = 0.002
# Of one pair of processes. They get fewer rounds if the time runs short.
MIN_ROUNDS, MAX_ROUNDS = 3, 30
# The verdict is first looked at after so many restarts. Fewer say too little of how processes differ.
USUAL_RESTARTS = 8
_SCRIPT = Path(__file__).with_name("gate_side.py")


def gate(
    target: str | os.PathLike[str],
    *,
    old: str | os.PathLike[str],
    new: str | os.PathLike[str],
    threshold: float = DEFAULT_THRESHOLD,
    seconds: float = 50.0,
    timeout: float = 60.0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Comparison:
    """Time two trees of code side by side, and say whether the new one is slower.

    Args:
        target: A Python file whose `bench_*` functions each set up and return a call to time, or a workload.
        old: The folder that the old side imports from.
        new: The folder that the new side imports from.
        threshold: The least slowdown that counts: 0.1 is 10%.
        seconds: When to give up on a verdict that is not yet clear.
        timeout: The most seconds that an import, a set-up or a call may take.
        out: A folder for old.jsonl, new.jsonl and summary.md. It is refused while another gate is writing to it.
        progress: Whether to show progress on standard error.

    Returns:
        A comparison, with `.verdict`, `.notes`, `.table` and `.markdown()`.

    Example:
        >>> comparison = perflab.gate("benchmarks/speed.py", old="../base", new=".")
        >>> comparison.verdict
        'no regression'
    """
    check_threshold(threshold)
    seconds, trees = positive("seconds", seconds), {"old": Path(old).resolve(), "new": Path(new).resolve()}
    for side, given in zip(SIDES, (old, new), strict=True):
        if not trees[side].is_dir():
            raise InputError(f"{side} must be a folder, and there is none named {os.fspath(given)!r}")
    run = _Run(_benchmarks_in(target), trees, positive("timeout", timeout))
    with ExitStack() as cleanup:
        if out is not None:
            Path(out).mkdir(parents=True, exist_ok=True)
            refusal = f"another gate is writing to {os.fspath(out)}. Wait for it, or give this one another folder"
            cleanup.enter_context(locked(Path(out, SUMMARY), refusal))
        with progress_bar(f"Timing {Path(target).name}, in seconds", round(seconds), progress) as advance:
            for elapsed in run.measure(threshold, seconds):
                advance(elapsed)
        runs = [run.measurements(side, Path(target).stem, threshold) for side in SIDES]
        if runs[0]:
            comparison = compare_measurements(*runs, threshold=threshold)
        else:
            comparison = no_comparison(threshold, *run.failures, *unjudged_notes(run.labels(threshold)))
        if out is not None:
            for side, measurements in zip(SIDES, runs, strict=True):
                write_atomically(Path(out, f"{side}.jsonl"), as_lines(measurements))
            write_atomically(Path(out, SUMMARY), comparison.markdown().encode())
    return comparison


def _benchmarks_in(target: str | os.PathLike[str]) -> Path | dict[str, Any]:
    """A Python file, or a workload's layers as data that any version of perflab can take."""
    if Path(target).suffix != ".py":
        return {
            layer.name: (p.operation, [(s.shape, s.strides, s.dtype.name) for s in p.inputs], p.options, p.constants)
            for layer in load_workload(target).layers
            for p in [layer.problem]
        }
    if not Path(target).is_file():
        raise InputError(f"there is no benchmark file named {os.fspath(target)!r}")
    return Path(target).resolve()


class _Incomparable(Exception):
    """No benchmark can be trusted."""


class _Run:
    def __init__(self, target: Path | Mapping[str, Any], trees: Mapping[str, Path], timeout: float) -> None:
        self.target, self.trees, self.timeout = target, trees, timeout
        self.roots = {side: [tree, tree / "src"] for side, tree in trees.items()}
        # Modules beside the benchmark file are part of it, unless that folder is the very thing that is compared.
        beside = [target.parent] if isinstance(target, Path) else []
        self.helpers = [folder for folder in beside if not any(folder in roots for roots in self.roots.values())]
        self.began, self.failures = new_run(), list[str]()
        # All the benchmarks, and those of them that have not raised.
        self.found: list[str] = []
        self.names: list[str] = []
        # Those that only the new tree can run, each with what the old one lacks.
        self.only_new: list[str] = []
        self.rounds: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
        self.restarts: dict[str, list[int]] = defaultdict(list)

    def measure(self, threshold: float, seconds: float) -> Iterator[float]:
        """Yields the seconds spent, after each restart. The first set-up, which may compile, does not count."""
        restart, start, longest = 0, 0.0, 0.0
        try:
            while restart < MIN_RESTARTS or time.monotonic() + longest < start + seconds:
                if restart and not self._undecided(threshold, restart):
                    break
                began = time.monotonic()
                with self._workers(restart) as workers:
                    start = start or time.monotonic()
                    self._take_turns(workers, self._undecided(threshold, restart), restart, seconds / 15)
                restart, longest = restart + 1, max(longest, time.monotonic() - max(began, start))
                yield time.monotonic() - start
        except _Incomparable as reason:
            self.failures.append(str(reason))
            self.rounds.clear()

    def measurements(self, side: str, workload: str, threshold: float) -> list[Measurement]:
        names = [name for name in self.names if self.rounds[side, name]]
        return [
            Measurement(
                run=self.began,
                workload=workload,
                layers=len(names),
                layer=name,
                operation="gate",
                problem=name,
                contenders=1,
                contender="call",
                chosen=True,
                rounds=self.rounds[side, name],
                side=side,
                restarts=self.restarts[name],
                failures=self.failures,
                labels=self.labels(threshold),
                **provenance(),
            )
            for name in names
        ]

    def labels(self, threshold: float) -> dict[str, Any]:
        return {"threshold": threshold} | ({ONLY_NEW: "; ".join(self.only_new)} if self.only_new else {})

    def _undecided(self, threshold: float, restarts: int) -> list[str]:
        def is_clear(name: str) -> bool:
            change = paired_change(
                self.rounds["old", name], self.rounds["new", name], self.restarts[name], len(self.names)
            )
            return change.high < threshold or change.low > threshold

        return [name for name in self.names if restarts < USUAL_RESTARTS or not is_clear(name)]

    @contextmanager
    def _workers(self, restart: int) -> Iterator[dict[str, Worker]]:
        with ExitStack() as cleanup:
            workers = {}
            # The new side goes first at the start, so a benchmark is known to work there before the old is excused.
            for side in SIDES[:: 1 if restart % 2 else -1]:
                workers[side] = Worker.started([str(_SCRIPT)], {}, self.trees[side])
                cleanup.callback(workers[side].close)
            for side, worker in workers.items():
                self._load(side, worker)
                for name in list(self.names):
                    self._ask(workers, side, "set_up", name)
                worker.process.suspend()
            if not restart and self.names:
                self._check_imports({side: self._in_turn(workers[side], "imported") for side in SIDES})
            yield workers

    def _load(self, side: str, worker: Worker) -> None:
        folders = ([str(folder) for folder in each] for each in (self.roots[side], self.helpers))
        try:
            names = worker.ask("load", *folders, self.target, side == "old", timeout=self.timeout)
        except WorkerError as error:
            raise _Incomparable(f"The {side} side could not import the benchmarks: it {error}.") from None
        if not self.found:
            self.names, self.found = list(names), names
        if not self.found:
            raise _Incomparable(f"{self.target} has no function whose name starts with bench_.")
        if unmatched := sorted({*names} - {*self.found}):
            raise _Incomparable(f"Only the {side} side has {', '.join(unmatched)}.")

    def _check_imports(self, modules: Mapping[str, Mapping[str, str]]) -> None:
        """An installed copy, found in place of a tree's, would be compared with itself and never look slower."""
        own = {
            side: {name for name, file in modules[side].items() if self._home_of(name, Path(file)) == tree}
            for side, tree in self.trees.items()
        }
        for side, other in (SIDES, SIDES[::-1]):
            if strays := sorted((own[other] - own[side]) & set(modules[side])):
                file = modules[side][strays[0]]
                raise _Incomparable(f"The {side} side imported {strays[0]} from {file}, which is not in its tree.")
            if not own[side]:
                raise _Incomparable(f"The {side} side imported nothing from its tree, {self.trees[side]}.")

    def _home_of(self, module: str, file: Path) -> Path | None:
        """The nearest folder above it that modules come from. One may lie in another, as a virtual environment does."""
        top = module.partition(".")[0]
        helpers = [folder / name for folder in self.helpers for name in (top, f"{top}.py")]
        homes = {*self.trees.values(), *helpers, *map(Path, site.getsitepackages()), Path(os.__file__).parent}
        return next((folder for folder in (file, *file.parents) if folder in homes), None)

    def _take_turns(self, workers: Mapping[str, Worker], names: Sequence[str], restart: int, seconds: float) -> None:
        """Each benchmark has its own share of the `seconds`, so that a slow one takes no rounds from the others."""
        left = dict.fromkeys(names, seconds / max(len(names), 1))
        for number, name in in_rounds(names, MAX_ROUNDS, lambda name: ""):
            if number >= MIN_ROUNDS and left[name] < 0:
                continue
            start, order = time.monotonic(), random.SystemRandom().sample(SIDES, 2)
            samples = {side: self._ask(workers, side, "sample", name, ROUND_SECONDS) for side in order}
            left[name] -= time.monotonic() - start
            if all(samples.values()):
                self.restarts[name].append(restart)
                for side in SIDES:
                    self.rounds[side, name].append(samples[side])

    def _ask(self, workers: Mapping[str, Worker], side: str, method: str, name: str, *arguments: Any) -> Any:
        """A benchmark that raises is left out, and the others go on."""
        if name not in self.names:
            return None
        try:
            return self._in_turn(workers[side], method, name, *arguments)
        except WorkerError as error:
            reason = f"On the {side} side, {name} {error}."
            if not workers[side].is_alive:
                raise _Incomparable(reason) from None
            if error.kind == "NotInTree" and side == "old":
                self.only_new.append(f"{name} ({error.detail})")
            else:
                self.failures.append(reason)
            self.names.remove(name)
            return None

    def _in_turn(self, worker: Worker, method: str, *arguments: Any) -> Any:
        """Out of its turn a process is stopped, or its pools would spin on the cores that the other is using."""
        worker.process.resume()
        try:
            return worker.ask(method, *arguments, timeout=self.timeout)
        finally:
            if worker.is_alive:
                worker.process.suspend()

"""The script that one side of the gate runs. The tree that it times may be another perflab, so it imports none."""

import ast
import contextlib
import copy
import importlib.util
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

# A shorter call is repeated within each sample, so that reading the clock does not count.
MIN_SAMPLE_SECONDS = 50e-6
# More than the shortest call needs. It matters only if the benchmark has stopped the clock.
MAX_REPEATS = 1 << 13
# The first call may take another path than the later ones, as when it fills a cache.
SET_UP_CALLS = 2


class NotInTree(Exception):
    """A benchmark asks for something that the old tree does not have."""


def loaded(name: str, path: Path, lacking: Callable[[], Any] | None = None) -> Any:
    """With `lacking`, each name that the file imports at its top level is imported within that context."""
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if lacking is None:
        spec.loader.exec_module(module)
        return module
    tree = ast.parse(path.read_bytes(), path)
    tree.body = [part for statement in tree.body for part in _with_separate_imports(statement)]
    vars(module)["__lacking__"] = lacking
    exec(compile(ast.fix_missing_locations(tree), path, "exec"), vars(module))
    return module


def _with_separate_imports(statement: ast.stmt) -> Iterator[ast.stmt]:
    if not isinstance(statement, ast.Import | ast.ImportFrom) or getattr(statement, "module", "") == "__future__":
        yield statement
        return
    context = ast.withitem(ast.Call(ast.Name("__lacking__", ast.Load()), [], []))
    for alias in statement.names:
        single = copy.copy(statement)
        single.names = [alias]
        yield ast.copy_location(ast.With([context], [single]), statement)


class Side:
    def __init__(self) -> None:
        self.timing = loaded("perflab_timing", Path(__file__).with_name("timing.py"))
        self.deferred = loaded("perflab_deferred", Path(__file__).with_name("deferred.py"))
        self.makers: dict[str, Callable[[], Any]] = {}
        self.calls: dict[str, Callable[[], Any]] = {}
        self.repeats: dict[str, int] = {}
        self.is_old = False
        # The files of the benchmarks' own code.
        self.own = [Path(__file__)]

    def load(
        self, roots: list[str], helpers: list[str], target: Path | Mapping[str, Sequence[Any]], is_old: bool
    ) -> list[str]:
        """The names of the benchmarks: a file's functions, or a workload's layers."""
        sys.path[:], self.is_old = [*roots, *sys.path, *helpers], is_old
        if isinstance(target, Path):
            self.own += [target, *(file for folder in helpers for file in Path(folder).glob("*.py"))]
            module = loaded("perflab_benchmarks", target, self._leaving_undefined if is_old else None)
            members = vars(module).items()
            self.makers = {name: value for name, value in members if name.startswith("bench_") and callable(value)}
        else:
            self.makers = {name: partial(layer_call, *layer) for name, layer in target.items()}
        return list(self.makers)

    def set_up(self, name: str) -> None:
        if name not in self.makers:
            raise NotInTree("it is not defined")
        with self._naming_what_lacks():
            call = self.makers[name]()
        if not callable(call):
            raise TypeError(f"it must return a function to time, and returned {type(call).__name__}")
        for _ in range(SET_UP_CALLS):
            with self._naming_what_lacks():
                result = call()
            if lazy := self.deferred.deferred_part(result):
                raise TypeError(
                    f"its call returns a lazy {lazy.__name__}, whose work would not be timed. Finish that work in the "
                    "call, as list, asyncio.run or a future's result does. If none is left, return None"
                )
        self.calls[name], self.repeats[name] = call, 1

    def sample(self, name: str, seconds: float) -> list[float]:
        """Seconds for each call. A call speeds up as it warms, so the repeats grow whenever a sample is too short."""
        while True:
            repeats = self.repeats[name]
            samples = self.timing.take_samples(partial(repeated, self.calls[name], repeats), seconds)
            if min(samples) >= MIN_SAMPLE_SECONDS or repeats >= MAX_REPEATS:
                return [sample / repeats for sample in samples]
            self.repeats[name] *= 2

    def imported(self) -> dict[str, str]:
        """The file of each module."""
        files = {name: inspect.getattr_static(module, "__file__", None) for name, module in list(sys.modules.items())}
        ours = "__main__", "__mp_main__", "perflab_benchmarks", "perflab_timing", "perflab_deferred", "perflab_serving"
        return {name: os.path.abspath(f) for name, f in files.items() if isinstance(f, str) and name not in ours}

    @contextlib.contextmanager
    def _naming_what_lacks(self) -> Iterator[None]:
        """A module, a name or an argument is lacking if the benchmark's own line fails to find it.

        An error from within the tree's code, such as an extension that was not built, is a fault of that tree.
        """
        try:
            yield
        except (ImportError, AttributeError, NameError, TypeError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            files = [f.filename for f in frames if f.name != "__getattr__" and "<frozen importlib" not in f.filename]
            if self.is_old and Path(files[-1]) in self.own:
                raise NotInTree(str(error)) from None
            raise

    @contextlib.contextmanager
    def _leaving_undefined(self) -> Iterator[None]:
        """Only the benchmarks that use the name then fail."""
        with contextlib.suppress(NotInTree), self._naming_what_lacks():
            yield


def repeated(call: Callable[[], Any], times: int) -> None:
    for _ in repeat(None, times):
        call()


def layer_call(operation: str, inputs: Sequence[Any], options: Sequence[Any], constants: int) -> Callable[[], Any]:
    """Through the public interface, which every version has. A class keeps the inputs that are constant."""
    import numpy as np

    perflab, rng, arrays = importlib.import_module("perflab"), np.random.default_rng(0), []
    for shape, strides, dtype in inputs:
        arrays.append(np.ndarray(shape, dtype, (rng.random(math.prod(shape)) - 0.5).astype(dtype), 0, strides))
    if constants:
        return partial(getattr(perflab, operation.capitalize())(*arrays[-constants:], *options), *arrays[:-constants])
    return partial(getattr(perflab, operation), *arrays, *options)


if __name__ == "__main__":
    serving = loaded("perflab_serving", Path(__file__).with_name("serving.py"))
    serving.serve(Side(), *serving.standard_pipes())

"""The script that one side of the gate runs. The tree that it times may be another perflab, so it imports none."""

import importlib.util
import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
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


def loaded(name: str, path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Side:
    def __init__(self) -> None:
        self.timing = loaded("perflab_timing", Path(__file__).with_name("timing.py"))
        self.deferred = loaded("perflab_deferred", Path(__file__).with_name("deferred.py"))
        self.makers: dict[str, Callable[[], Any]] = {}
        self.calls: dict[str, Callable[[], Any]] = {}
        self.repeats: dict[str, int] = {}

    def load(self, roots: list[str], helpers: list[str], target: Path | Mapping[str, Sequence[Any]]) -> list[str]:
        """The names of the benchmarks: a file's functions, or a workload's layers."""
        sys.path[:] = [*roots, *sys.path, *helpers]
        if isinstance(target, Path):
            members = vars(loaded("perflab_benchmarks", target)).items()
            self.makers = {name: value for name, value in members if name.startswith("bench_") and callable(value)}
        else:
            self.makers = {name: partial(layer_call, *layer) for name, layer in target.items()}
        return list(self.makers)

    def set_up(self, name: str) -> None:
        call = self.makers[name]()
        if not callable(call):
            raise TypeError(f"it must return a function to time, and returned {type(call).__name__}")
        for _ in range(SET_UP_CALLS):
            if lazy := self.deferred.deferred_part(call()):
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

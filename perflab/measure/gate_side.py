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


def loaded(name: str, path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Side:
    def __init__(self) -> None:
        self.timing = loaded("perflab_timing", Path(__file__).with_name("timing.py"))
        self.makers: dict[str, Callable[[], Any]] = {}
        self.calls: dict[str, tuple[Callable[[], Any], int]] = {}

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
        if not callable(call) or inspect.iscoroutinefunction(call):
            raise TypeError(f"it must return a plain function to time, and returned {type(call).__name__}")
        call()
        repeats = math.ceil(MIN_SAMPLE_SECONDS / max(self.timing.wall_seconds(call), 1e-7))
        self.calls[name] = partial(repeated, call, repeats), repeats

    def sample(self, name: str, seconds: float) -> list[float]:
        call, repeats = self.calls[name]
        return [sample / repeats for sample in self.timing.take_samples(call, seconds)]

    def imported(self) -> dict[str, str]:
        """The file of each module."""
        files = {name: inspect.getattr_static(module, "__file__", None) for name, module in list(sys.modules.items())}
        ours = "__main__", "__mp_main__", "perflab_benchmarks", "perflab_timing", "perflab_serving"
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

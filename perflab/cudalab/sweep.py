"""Compiles a CUDA kernel under several launch bounds, and reports what each does to it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from perflab.backends.cuda import device
from perflab.backends.cuda.foreign_source import ForeignSource
from perflab.backends.cuda.launch import MAX_THREADS
from perflab.backends.cuda.occupancy import ARCHITECTURES, occupancy
from perflab.backends.cuda.resources import disassembled, local_traffic_in_loop, resources_in
from perflab.backends.cuda.rtc import nvrtc
from perflab.core.arguments import integer, is_sequence
from perflab.core.errors import InputError
from perflab.cudalab.records import BoundRecord, bounds_table, write_bound_records
from perflab.measure.checking import TOLERANCES, check_answer
from perflab.measure.gpu import device_seconds, warm_up
from perflab.measure.timing import EFFORTS, Call, time_calls
from perflab.runtime.arrays import is_on_gpu, on_host

if TYPE_CHECKING:
    import pandas as pd

# From a variant's record, its machine code and its symbol, to a call that runs it and returns its output.
Runner = Callable[[BoundRecord, bytes, str], Call]


def launch_bounds(
    source: str | os.PathLike[str],
    kernel: str | None = None,
    *,
    architectures: Any = "sm_80",
    bounds: Any = (1024, 512, 256),
    min_blocks: Any = None,
    defines: Mapping[str, Any] | None = None,
    include: Any = (),
    dynamic_shared_bytes: int = 0,
    run: Callable[[Any, int], Any] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """A row for each way to compile `kernel` in the file `source`. No GPU is needed, and the file is not changed.

    `architectures`, `bounds`, `min_blocks` and each value in `defines` take one value or a list, and every
    combination is compiled. With no `kernel`, each one in the file is reported. On a GPU, `run(kernel, threads)`
    launches a CuPy kernel and returns its output, and the variants are then checked against each other and timed.
    `out` is a file to record the sweep in, for `load_bounds`.
    """
    runner = None if run is None else partial(_users_call, run)
    records = sweep(
        Path(source), kernel, architectures, bounds, min_blocks, defines or {}, include, dynamic_shared_bytes, runner
    )
    if out is not None:
        write_bound_records(Path(out), records)
    return bounds_table(records)


def sweep(
    path: Path, kernel: str | None, architectures: Any, bounds: Any, min_blocks: Any = None,
    defines: Mapping[str, Any] | None = None, include: Any = (), dynamic_shared_bytes: int = 0,
    runner: Runner | None = None,
) -> list[BoundRecord]:  # fmt: skip
    targets = [_checked_architecture(name) for name in _listed("architectures", architectures)]
    limits = [_checked_bound(bound) for bound in _listed("bounds", bounds)]
    leasts = [None if n is None else integer("min_blocks", n, 1) for n in _listed("min_blocks", min_blocks)]
    settings = list(product(*(_settings(name, values) for name, values in (defines or {}).items())))
    dynamic_shared_bytes = integer("dynamic_shared_bytes", dynamic_shared_bytes, 0)
    here = device.current().gpu.architecture if runner else None
    if runner and here not in targets:
        raise InputError(f"run needs this GPU's architecture, {here}, among architectures={targets}")
    source = ForeignSource(path, [Path(folder) for folder in (include if is_sequence(include) else [include])])

    records, calls = [], {}
    for target, setting, bound, least in product(targets, settings, limits, leasts):
        compiled, names = source.compile(target, [bound, least] if least else [bound], setting, kernel)
        used, assembly = resources_in(compiled.log), disassembled(compiled.binary)
        for symbol, name in names.items():
            own = used[symbol]
            fit = occupancy(target, bound, own.registers, own.shared_bytes + dynamic_shared_bytes)
            loads, stores = local_traffic_in_loop(assembly, symbol) if assembly else (None, None)
            overloaded = list(names.values()).count(name) > 1
            record = BoundRecord(
                path.name, symbol if overloaded else name, target, " ".join(setting), bound, least, *own,
                dynamic_shared_bytes, fit.blocks, fit.share, " and ".join(fit.limits), loads, stores, nvrtc().version,
            )  # fmt: skip
            records.append(record)
            if runner and target == here and fit.blocks:
                calls[record] = runner(record, compiled.binary, symbol)
    times = _timed(calls) if calls else {}
    return [replace(r, rounds=times[r], gpu=device.current().gpu.name) if r in times else r for r in records]


def supported_architectures() -> list[str]:
    return [name for name in ARCHITECTURES if int(name.removeprefix("sm_")) in nvrtc().capabilities()]


def _checked_architecture(name: object) -> str:
    if name not in (supported := supported_architectures()):
        raise InputError(
            f"architecture {name!r} is not supported. With {nvrtc().version} these are: {', '.join(supported)}"
        )
    return str(name)


def _checked_bound(bound: object) -> int:
    if (threads := integer("bounds", bound, 1)) > MAX_THREADS:
        raise InputError(f"bounds count the threads of a block, which has at most {MAX_THREADS}; got {bound!r}")
    return threads


def _listed(name: str, values: Any) -> list[Any]:
    listed = list(dict.fromkeys(values)) if is_sequence(values) or isinstance(values, range) else [values]
    if not listed:
        raise InputError(f"{name} is empty")
    return listed


def _settings(name: str, values: Any) -> list[str]:
    if not re.fullmatch(r"[A-Za-z_]\w*", str(name)):
        raise InputError(f"defines has {name!r}, which is not a macro's name")
    return [name if v is None else f"{name}={int(v) if isinstance(v, bool) else v}" for v in _listed(name, values)]


def _users_call(run: Callable[[Any, int], Any], record: BoundRecord, binary: bytes, symbol: str) -> Call:
    return partial(run, device.current().load_binary(binary, symbol), record.bound)


def _timed(calls: Mapping[BoundRecord, Call]) -> dict[BoundRecord, tuple[tuple[float, ...], ...]]:
    """Defines may change the answer, so a variant is checked against the first that has the same ones."""
    firsts: dict[tuple[str, str], Sequence[np.ndarray]] = {}
    for record, call in calls.items():
        outputs = _outputs(call())
        for got, expected in zip(outputs, firsts.setdefault((record.kernel, record.defines), outputs), strict=True):
            tolerance = TOLERANCES.get(got.dtype.name, 0.0)
            check_answer(f"{record.kernel} at a bound of {record.bound}", got, expected.astype(np.float64), tolerance)
    warm_up()
    samples = time_calls(calls, EFFORTS["standard"], device_seconds)
    return {record: tuple(map(tuple, rounds)) for record, rounds in samples.items()}


def _outputs(result: Any) -> list[np.ndarray]:
    results: Iterable[Any] = result if isinstance(result, tuple | list) else [result]
    if not all(map(is_on_gpu, results)):
        raise TypeError(f"run must return the kernel's output, as one or more arrays on the GPU; got {result!r}")
    return [on_host("the output", each) for each in results]

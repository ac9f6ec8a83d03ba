"""On a GPU, checks a kernel's variants against each other and times them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from perflab.backends.cuda import device
from perflab.cudalab.records import BoundRecord
from perflab.measure.checking import TOLERANCES, check_answer
from perflab.measure.gpu import device_seconds, warm_up
from perflab.measure.timing import EFFORTS, Call, time_calls
from perflab.runtime.arrays import is_on_gpu, on_host

# From a variant's record, its machine code and its symbol, to a call that runs it and returns its output.
Runner = Callable[[BoundRecord, bytes, str], Call]


def users_call(run: Callable[[Any, int], Any], record: BoundRecord, binary: bytes, symbol: str) -> Call:
    return partial(run, device.current().load_binary(binary, symbol), record.threads)


def timed(calls: Mapping[BoundRecord, Call]) -> dict[BoundRecord, BoundRecord]:
    """Each with its times. Defines may change the answer, so a variant is checked against the first with the same."""
    firsts: dict[tuple[str, ...], Sequence[np.ndarray]] = {}
    for record, call in calls.items():
        outputs = _outputs(call())
        name = f"{record.kernel} {'as written' if record.as_written else f'at a bound of {record.bound}'}"
        for got, expected in zip(outputs, firsts.setdefault(record.group, outputs), strict=True):
            check_answer(name, got, expected.astype(np.float64), TOLERANCES.get(got.dtype.name, 0.0))
    warm_up()
    samples, gpu = time_calls(calls, EFFORTS["standard"], device_seconds), device.current().gpu.name
    return {record: replace(record, rounds=tuple(map(tuple, rounds)), gpu=gpu) for record, rounds in samples.items()}


def _outputs(result: Any) -> list[np.ndarray]:
    results: Iterable[Any] = result if isinstance(result, tuple | list) else [result]
    if not all(map(is_on_gpu, results)):
        raise TypeError(f"run must return the kernel's output, as one or more arrays on the GPU; got {result!r}")
    return [on_host("the output", each) for each in results]

"""On a GPU, checks a kernel's variants against each other and times them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from perflab.backends.cuda import arrays, device
from perflab.cudalab.records import BoundRecord
from perflab.measure.checking import TOLERANCES, check_answer
from perflab.measure.gpu import device_seconds, warm_up
from perflab.measure.spoiling import FILLS
from perflab.measure.timing import EFFORTS, Call, time_calls
from perflab.runtime.arrays import beside, is_on_gpu, on_host, view_of

# From a variant's record, its machine code and its symbol, to a call that runs it and returns its output.
Runner = Callable[[BoundRecord, bytes, str], Call]


def users_call(run: Callable[[Any, int], Any], record: BoundRecord, binary: bytes, symbol: str) -> Call:
    return partial(run, device.current().load_binary(binary, symbol), record.threads)


def timed(calls: Mapping[BoundRecord, Call]) -> dict[BoundRecord, BoundRecord]:
    """Each with its times. Defines may change the answer, so a variant is checked against the first with the same."""
    firsts: dict[tuple[str, ...], tuple[list[np.ndarray], list[np.ndarray]]] = {}
    for record, call in calls.items():
        name = f"{record.kernel} {'as written' if record.as_written else f'at a bound of {record.bound}'}"
        with device.current().filling(FILLS[0]):
            once = _downloaded(_outputs(call))
        with device.current().filling(FILLS[1]):
            outputs = _outputs(call)
        again, over_rubbish = _downloaded(outputs), _over_rubbish(call, outputs)
        expected, expected_over_rubbish = firsts.setdefault(record.group, (once, over_rubbish))
        _compare(name, once, expected)
        _compare(f"{name}, called again,", again, expected)
        _compare(f"{name}, with rubbish in its output beforehand,", over_rubbish, expected_over_rubbish)
    warm_up()
    samples, gpu = time_calls(calls, EFFORTS["standard"], device_seconds), device.current().gpu.name
    return {record: replace(record, rounds=tuple(map(tuple, rounds)), gpu=gpu) for record, rounds in samples.items()}


def _compare(who: str, outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    for got, wanted in zip(outputs, expected, strict=True):
        check_answer(who, got, wanted.astype(np.float64), TOLERANCES.get(got.dtype.name, 0.0))


def _over_rubbish(call: Call, outputs: Sequence[Any]) -> list[np.ndarray]:
    """An output that all variants share still holds the last one's answer, which would hide what this one leaves
    unwritten. Its values are put back afterwards, because a kernel may also read it."""
    before = _downloaded(outputs)
    _upload([np.full(each.nbytes, FILLS[1], np.uint8).view(each.dtype).reshape(each.shape) for each in before], outputs)
    try:
        return _downloaded(_outputs(call))
    finally:
        _upload(before, outputs)


def _outputs(call: Call) -> Sequence[Any]:
    result = call()
    outputs = result if isinstance(result, tuple | list) else [result]
    if not all(map(is_on_gpu, outputs)):
        raise TypeError(f"run must return the kernel's output, as one or more arrays on the GPU; got {result!r}")
    return outputs


def _downloaded(outputs: Sequence[Any]) -> list[np.ndarray]:
    return [on_host("the output", each) for each in outputs]


def _upload(values: Sequence[np.ndarray], outputs: Sequence[Any]) -> None:
    for each, output in zip(values, outputs, strict=True):
        with beside(output):
            arrays.transfer(each, view_of("the output", output, True))
            device.current().synchronize()

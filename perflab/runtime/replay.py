"""The short path on a GPU. A call like an earlier one allocates, and repeats that one's launches at new addresses."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from perflab.backends.cuda import arrays, device
from perflab.backends.cuda.arrays import ALIGNMENT, is_device_array
from perflab.backends.cuda.recording import RECORDING, Recording
from perflab.core.arguments import items_of
from perflab.runtime.arrays import beside, is_on_gpu, view_of
from perflab.runtime.state import State
from perflab.runtime.tensors import is_tensor, mark_written, stream_of_torch, torch_allocator


def repeated(key: list[Any], values: Sequence[Any], out: Any) -> Any:
    """The call's result, or None if it has no replay. `key` has all that matters apart from `values` and `out`."""
    try:
        addresses = _described(key, values, out)
        replay = addresses and State.cache.get(tuple(key))
    except (TypeError, RuntimeError):  # an unhashable option, or a tensor with no strides
        return None
    return replay(addresses, out) if replay else None


def recorded(key: list[Any], values: Sequence[Any], out: Any, run: Callable[[], Any], if_cublas: Any = None) -> Any:
    """The result of `run`, which is made beside the first array on a GPU, and kept for `repeated` if it can be.

    `if_cublas` readies what must stand in for cuBLAS, should the call later be captured in a graph.
    """
    leader = next(filter(is_on_gpu, values))
    with beside(leader):
        cache, gpu, token = State.cache, device.current(), RECORDING.set(recording := Recording())
        try:
            result = run()
        finally:
            RECORDING.reset(token)
        results = items_of(result) if out is None else []
        if gpu.is_capturing():
            _hold_for_graph(gpu, recording, [*values, *items_of(out), *results], is_tensor(leader))
            return result
        if recording.uses_cublas and if_cublas:
            if_cublas()
        given = [*filter(is_on_gpu, (*values, out))]
        if recording.is_whole and _is_replayable(recording, given, results) and _described(key, values, out):
            container = type(result) if type(result) in (tuple, list) else None
            if container or len(results) <= 1:
                cache.keep(tuple(key), Replay(gpu, recording, given, results, container))
        return result


def _described(key: list[Any], values: Sequence[Any], out: Any) -> list[int] | None:
    """Adds the arguments to `key`, and gives the arrays' addresses. None if one is not of a kind that a key fixes."""
    cupy, torch, addresses = sys.modules.get("cupy"), sys.modules.get("torch"), []
    for value in (*values, out):
        kind = type(value)
        if value is None:
            key.append(None)
        elif cupy and kind is cupy.ndarray:
            data = value.data
            addresses.append(address := data.ptr)
            key += value.shape, value.strides, value.dtype, data.device_id, address % ALIGNMENT
        elif torch and isinstance(value, torch.Tensor):
            if not value.is_cuda or value.is_neg() or (value.requires_grad and torch.is_grad_enabled()):
                return None
            addresses.append(address := value.data_ptr())
            key += kind, value.shape, value.stride(), value.dtype, value.get_device(), address % ALIGNMENT
        elif kind in (bool, int, float, str):
            key += kind, repr(value)
        elif isinstance(value, np.number | np.bool_):
            key += kind, value.tobytes()
        else:
            return None
    return addresses


def _span(value: Any) -> range:
    return arrays.span(view_of("an array", value, True))


def _spans_of(recording: Recording) -> list[range]:
    return [range(pointer.ptr, pointer.ptr + size) for pointer, size in recording.allocations]


def _place_of(address: int, spans: Sequence[range]) -> int | None:
    return next((place for place, span in enumerate(spans) if address in span), None)


def _is_replayable(recording: Recording, given: Sequence[Any], results: Sequence[Any]) -> bool:
    """Each address must belong to one array alone, and each result must be a whole allocation."""
    if not all(map(is_on_gpu, results)) or len({is_tensor(each) for each in (*given, *results)}) > 1:
        return False
    spans, new = [*map(_span, given)], [*map(_span, results)]
    are_apart = not any(a.start < b.stop and b.start < a.stop for a, b in combinations((*spans, *new), 2))
    are_whole = all(
        span in _spans_of(recording) and _address(each) == span.start for each, span in zip(results, new, strict=True)
    )
    return are_apart and are_whole and all((*spans, *new))


def _address(value: Any) -> int:
    return value.data_ptr() if is_tensor(value) else value.data.ptr


def _hold_for_graph(gpu: device.Device, recording: Recording, callers: Sequence[Any], by_torch: bool) -> None:
    """A graph goes on using our tables and our scratch. torch keeps what it allocates for one, and CuPy does not."""
    if not recording.commands:
        return
    theirs = [*map(_span, filter(is_on_gpu, callers)), *_spans_of(recording) * by_torch]
    for _, arguments in recording.commands:
        for array in filter(is_device_array, arguments):
            if _place_of(array.data.ptr, theirs) is None:
                gpu.captured[array.data.ptr] = array


class Replay:
    """Addresses are numbered: first those of the `given` arrays, and then those of the recording's allocations."""

    def __init__(
        self, gpu: device.Device, recording: Recording, given: Sequence[Any], results: Sequence[Any], container: Any
    ) -> None:
        self._gpu, self._container, self._uses_cublas = gpu, container, recording.uses_cublas
        self._by_torch, spans = is_tensor(given[0]), [*map(_span, given), *_spans_of(recording)]
        starts = [*map(_address, given), *(span.start for span in spans[len(given) :])]
        self._reaches = [
            (span.start - start, span.stop - start) for span, start in zip(spans[: len(given)], starts, strict=False)
        ]
        results_at = {_address(result): result for result in results}
        self._allocators = [
            self._allocator(results_at.get(span.start), len(span), given[0]) for span in spans[len(given) :]
        ]
        self._results = [starts.index(start) - len(given) for start in results_at]
        self._constants: dict[int, Any] = {}
        self._commands = []
        for command, arguments in recording.commands:
            values, moves = list(arguments), []
            for position, array in enumerate(arguments):
                if is_device_array(array):
                    values[position] = address = array.data.ptr
                    if (place := _place_of(address, spans)) is None:
                        self._constants[address] = array
                    else:
                        moves.append((position, place, address - starts[place]))
            self._commands.append((command, values, moves))
        self._has_scratch = len(self._allocators) > len(results) and not self._by_torch
        self._minds_capture = self._uses_cublas or self._has_scratch or bool(self._constants)
        self._stream = stream_of_torch(gpu) if self._by_torch else gpu.stream

    def _allocator(self, result: Any, size: int, leader: Any) -> Callable[[], Any]:
        if self._by_torch:
            like = () if result is None else (result.shape, result.stride(), result.dtype)
            return torch_allocator(leader.device, *like or ((size,), (1,), sys.modules["torch"].uint8))
        shape, dtype, strides = (
            ((size,), np.uint8, None) if result is None else (result.shape, result.dtype, result.strides)
        )
        return partial(_cupy_array, self._gpu.cupy, shape, dtype, size, strides)

    def __call__(self, addresses: list[int], out: Any) -> Any:
        gpu = self._gpu
        if gpu.runtime.getDevice() != gpu.number:
            with gpu.selected():
                return self(addresses, out)
        stream = self._stream()
        if (out is not None and self._overwrites_input(addresses)) or not all(addresses):
            return None
        if is_captured := self._minds_capture and gpu.is_capturing(stream):
            if self._uses_cublas:
                return None
            gpu.captured |= self._constants
        made = [allocate() for allocate in self._allocators]
        for array in made:
            addresses.append(array.data_ptr() if self._by_torch else array.data.ptr)
        for command, template, moves in self._commands:
            values = template.copy()
            for position, place, offset in moves:
                values[position] = addresses[place] + offset
            command(values, stream)
        if is_captured and self._has_scratch:
            gpu.captured |= {each.data.ptr: each for place, each in enumerate(made) if place not in self._results}
        if out is not None:
            mark_written(out)
            return out
        return self._container([made[at] for at in self._results]) if self._container else made[self._results[0]]

    def _overwrites_input(self, addresses: Sequence[int]) -> bool:
        low, high = addresses[-1] + self._reaches[-1][0], addresses[-1] + self._reaches[-1][1]
        for address, (before, after) in zip(addresses[:-1], self._reaches, strict=False):
            if address + before < high and low < address + after:
                return True
        return False


def _cupy_array(cupy: Any, shape: Any, dtype: Any, size: int, strides: Any) -> Any:
    return cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)

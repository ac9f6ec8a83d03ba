"""A function and its arguments, on their way to a worker. Each array keeps its strides, alignment and overlaps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from perflab.diagnosis.numba_ir.builds import Dispatcher, reduced
from perflab.measure import sending
from perflab.measure.timeit.arguments import Arguments, reduced_container
from perflab.measure.timeit.memory import PAGE_BYTES


class Subject(NamedTuple):
    """`threads` is how many Numba may use."""

    name: str
    function: Callable[..., Any]
    arguments: Sequence[object]
    effort: str
    threads: int

    def pickled(self) -> bytes:
        copy = Arguments(self.arguments)
        views = {id(array) for array in copy.arrays if isinstance(array, np.ndarray)}
        blocks: dict[int, _Block] = {}

        class Pickler(sending.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if id(value) in views:
                    block = blocks.setdefault(id(value.base), _Block(value.base))
                    layout = value.shape, value.dtype, value.ctypes.data - value.base.ctypes.data, value.strides
                    return _view, (block, *layout, value.flags.writeable)
                if isinstance(value, Dispatcher):
                    return reduced(value)
                container = reduced_container(value)
                return super().reducer_override(value) if container is NotImplemented else container

        return sending.pickled(self._replace(arguments=copy.values), [self.function], Pickler)


class _Block:
    """The memory under some arrays."""

    def __init__(self, memory: np.ndarray) -> None:
        self._memory = memory

    def __reduce__(self) -> tuple[Any, ...]:
        return _placed, (self._memory, self._memory.ctypes.data % PAGE_BYTES)


def _placed(memory: np.ndarray, offset: int) -> np.ndarray:
    room = np.empty(memory.size + PAGE_BYTES, np.uint8)
    placed = room[(offset - room.ctypes.data) % PAGE_BYTES :][: memory.size]
    placed[:] = memory
    return placed


def _view(
    block: np.ndarray, shape: Sequence[int], dtype: np.dtype, offset: int, strides: Sequence[int], writeable: bool
) -> np.ndarray:
    view = np.ndarray(tuple(shape), dtype, block, offset, strides)
    view.flags.writeable = writeable
    return view

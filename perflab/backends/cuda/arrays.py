"""Makes and moves CuPy arrays with our own kernel and the device's copies, so that the emulator can run it all."""

import math
import sys
from functools import lru_cache
from typing import Any

import numpy as np

from perflab.backends.cuda import device
from perflab.backends.cuda.device import DeviceArray
from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.source import C_TYPES, HEADERS, Source, held_type, offset_type
from perflab.core.layout import Layout, Shape, dense_strides

_COPY = HEADERS / "copy.cu"
# Of the widest vector.
ALIGNMENT = 16


def is_device_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def empty(shape: Shape, dtype: np.dtype, steps: Shape | None = None, kept: bool = False) -> DeviceArray:
    """`steps` are strides in elements, with no gaps. A `kept` array outlives its call, and may serve any stream."""
    size = check_fits(shape, dtype)
    strides = None if steps is None or not size else tuple(step * dtype.itemsize for step in steps)
    return sys.modules["cupy"].ndarray(shape, dtype, device.current().allocate(size, kept), strides)


def check_fits(shape: Shape, dtype: np.dtype) -> int:
    """The size in bytes."""
    size, most = math.prod(shape) * dtype.itemsize, device.current().gpu.memory_bytes
    if size > most:
        raise MemoryError(f"an array of shape {shape} needs {size >> 20:,} MiB, and the GPU has {most >> 20:,} MiB")
    return size


def empty_in(layout: Layout, shape: Shape, dtype: np.dtype) -> DeviceArray:
    return empty(shape, dtype, dense_strides(shape, layout))


def is_dense(array: DeviceArray, layout: Layout = "channels_first") -> bool:
    ordered = array if layout == "channels_first" else array.transpose(0, *range(2, array.ndim), 1)
    return bool(ordered.flags.c_contiguous) and array.data.ptr % ALIGNMENT == 0


def dense(array: DeviceArray, layout: Layout = "channels_first") -> DeviceArray:
    """Aligned and with no gaps, copied only if need be."""
    return array if is_dense(array, layout) else duplicate(array, layout)


def duplicate(array: DeviceArray, layout: Layout = "channels_first") -> DeviceArray:
    result = empty_in(layout, array.shape, array.dtype)
    copy(array, result)
    return result


def copy(source: DeviceArray | None, target: DeviceArray) -> None:
    """Between views of one shape that do not overlap. With no source, it writes zeros."""
    if target.dtype.name not in C_TYPES:
        # A user's kernel may work on a type that ours do not have, such as a complex one.
        target[...] = 0 if source is None else source
    elif target.size:
        like = target if source is None else source
        _copier(target.shape, like.strides, like.dtype, target.strides, target.dtype)(source, target)


def upload(array: np.ndarray, kept: bool = False) -> DeviceArray:
    """Keeps the order of the axes in memory."""
    if not _has_no_gaps(array) or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="K")
    result = empty(array.shape, array.dtype, tuple(abs(step) // array.itemsize for step in array.strides), kept)
    if array.size:
        device.current().write(result, array.ctypes.data, kept)
    return result


def download(array: DeviceArray, out: np.ndarray | None = None) -> np.ndarray:
    """Waits for the stream. A new array keeps the order of the axes in memory."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    source = dense(array.transpose(order))
    direct = out is not None and out.dtype == array.dtype and out.transpose(order).flags.c_contiguous
    landing = out.transpose(order) if out is not None and direct else np.empty(source.shape, source.dtype)
    if source.size:
        device.current().read(source, landing.ctypes.data)
    result = landing.transpose(np.argsort(order))
    if out is not None and not direct:
        out[...] = result
    return result if out is None else out


def transfer(source: Any, target: Any) -> None:
    """Between arrays of one shape that do not overlap, wherever each is."""
    if is_device_array(target):
        copy(source if is_device_array(source) else upload(source), target)
    elif is_device_array(source):
        download(source, target)
    else:
        target[...] = source


def span(array: DeviceArray) -> range:
    """The addresses from its lowest byte to its highest."""
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    start = array.data.ptr + sum(reach for reach in reaches if reach < 0)
    return range(start, start + (sum(map(abs, reaches)) + array.itemsize if array.size else 0))


def may_overlap(a: DeviceArray, b: DeviceArray) -> bool:
    first, second = span(a), span(b)
    return max(first.start, second.start) < min(first.stop, second.stop)


def _has_no_gaps(array: np.ndarray) -> bool:
    return array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis])).flags.c_contiguous


@lru_cache(512)
def _copier(shape: Shape, source: Shape, source_type: np.dtype, target: Shape, target_type: np.dtype) -> Launch:
    # Neighbouring threads write neighbouring elements.
    axes = sorted((axis for axis, length in enumerate(shape) if length > 1), key=lambda axis: abs(target[axis]))
    lengths = [shape[axis] for axis in axes] or [1]
    steps = [
        [strides[axis] // dtype.itemsize for axis in axes] or [0]
        for strides, dtype in ((source, source_type), (target, target_type))
    ]
    reach = max(sum(length * abs(step) for length, step in zip(lengths, each, strict=True)) for each in steps)
    views: dict[str, Any] = {"lengths": lengths, "source_steps": steps[0], "target_steps": steps[1]}
    text = Source.read(
        _COPY,
        source=C_TYPES[source_type.name],
        target=C_TYPES[target_type.name],
        sum=held_type(source_type),
        offset=offset_type(max(reach, math.prod(shape))),
        axes=len(lengths),
    )
    return Launch.of(text, "copy_view", math.prod(shape), views | {"elements": math.prod(shape)})

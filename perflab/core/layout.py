"""Memory orders and element types. Shapes always list batch, channels, then the spatial axes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

Layout = Literal["channels_first", "channels_last"]
LAYOUTS: tuple[Layout, ...] = ("channels_first", "channels_last")
FLOAT_TYPES = ("float16", "float32", "float64")
Shape = tuple[int, ...]


def compute_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if np.dtype(dtype).name == "bfloat16" else np.promote_types(dtype, np.float32)


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> Layout:
    """Channels-last when the channel axis moves through memory fastest."""
    spatial = [abs(step) for length, step in zip(shape[2:], strides[2:], strict=True) if length > 1]
    if not spatial or strides[1] == 0:
        return "channels_first"
    # With one channel both orders hold the same bytes, and only that axis's unused stride tells them apart.
    fastest = abs(strides[1]) <= min(spatial) if shape[1] == 1 else abs(strides[1]) < min(spatial)
    return "channels_last" if fastest else "channels_first"


def dense_strides(shape: Sequence[int], layout: Layout) -> Shape:
    """Strides, in elements, of an array with no gaps."""
    outer, spatial = list(range(len(shape))[:2]), list(range(2, len(shape)))
    strides, step = [0] * len(shape), 1
    for axis in reversed(outer + spatial if layout == "channels_first" else outer[:1] + spatial + outer[1:]):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def settled_layout(shape: Sequence[int], layout: Layout) -> Layout:
    """What `layout_of` reads from an array in `layout`. With a single pixel, the two orders are one."""
    return layout_of(shape, dense_strides(shape, layout))


def arranged(array: np.ndarray, layout: Layout, dtype: np.dtype | None = None) -> np.ndarray:
    """The same values with no gaps in `layout`, copied only if need be."""
    if layout == "channels_first":
        return np.ascontiguousarray(array, dtype)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1), dtype), -1, 1)


def ceil_divide(numerator: int, divisor: int) -> int:
    return -(-numerator // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_divide(value, multiple) * multiple


def pieces(length: int, piece: int) -> list[tuple[int, int]]:
    """(size, how many) for the whole pieces and for the remainder."""
    whole, remainder = divmod(length, piece)
    return [(piece, whole)] * (whole > 0) + [(remainder, 1)] * (remainder > 0)

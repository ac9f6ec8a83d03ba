"""Batched matrix products through cuBLAS, on views."""

import numpy as np

from perflab.backends.cuda import device
from perflab.backends.cuda.device import DeviceArray

# cudaDataType, and cublasComputeType_t. The float32 one forbids TF32.
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
COMPUTE_TYPES = {"float32": 68, "float64": 70}
_DEFAULT_ALGORITHM = -1
# cuBLAS may add a row's products one by one, and a longer sum would lose more than float32 is allowed to.
DEPTH_PER_CALL = 1024
# Some of its kernels put the batch on a grid axis that stops here.
MAX_BATCH = 65535
# Zero and one, which cuBLAS reads from the host on each call.
_FACTORS = {name: np.array([0, 1], name) for name in COMPUTE_TYPES}


def multiply(a: DeviceArray, b: DeviceArray, c: DeviceArray) -> None:
    """`c = a @ b`, on stacks of matrices. Each lies in rows or in columns, and `c` in rows."""
    for first in range(0, len(c), MAX_BATCH):
        some = slice(first, first + MAX_BATCH)
        for start in range(0, a.shape[2], DEPTH_PER_CALL):
            part = slice(start, start + DEPTH_PER_CALL)
            _gemm(a[some, :, part], b[some, part], c[some], accumulate=start > 0)


def _gemm(a: DeviceArray, b: DeviceArray, c: DeviceArray, accumulate: bool) -> None:
    """cuBLAS reads columns, and so sees each matrix transposed. It is asked for cᵀ = bᵀ aᵀ."""
    (a_turned, *a_view), (b_turned, *b_view), (_, *c_view) = _described(a), _described(b), _described(c)
    alpha, beta = (_FACTORS[c.dtype.name].ctypes.data + c.itemsize * factor for factor in (1, accumulate))
    device.current().gemm(
        b_turned,
        a_turned,
        c.shape[2],
        c.shape[1],
        a.shape[2],
        alpha,
        *b_view,
        *a_view,
        beta,
        *c_view,
        len(c),
        COMPUTE_TYPES[c.dtype.name],
        _DEFAULT_ALGORITHM,
    )


def _described(stack: DeviceArray) -> tuple[int, DeviceArray, int, int, int]:
    """Whether it lies in columns; then itself, its type, leading dimension and batch stride."""
    _, rows, columns = stack.shape
    batch_step, row_step, column_step = (step // stack.itemsize for step in stack.strides)
    in_columns = columns > 1 and column_step != 1
    leading = max(column_step, rows) if in_columns else row_step if rows > 1 else columns
    return int(in_columns), stack, DATA_TYPES[stack.dtype.name], leading, batch_step

"""The way from any public spelling of resampling to the call path, or to torch's operator for it."""

import sys
from typing import Any

import numpy as np

from perflab.core.arguments import frozen
from perflab.core.operation import Operation
from perflab.runtime.call import call
from perflab.runtime.tensors import DYNAMO, is_watched


def resampled(operation: Operation, source: Any, options: tuple[Any, ...], out: Any, kernel: Any, device: Any) -> Any:
    if (type(source) is not np.ndarray or DYNAMO in sys.modules) and is_watched(source):
        from perflab.ops.upsample.torch_operator import through_operator

        return through_operator(operation.name, source, options, out, kernel, device)
    return call(operation, (source,), frozen(*options), out, kernel, device)

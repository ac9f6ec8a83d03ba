"""A user's function as a kernel."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda.executable import on_dense_arrays
from perflab.core.errors import WrongAnswerError
from perflab.core.kernel import Executable, Kernel, Work
from perflab.core.problem import Problem, Spec
from perflab.core.target import Gpu, Target

# The summary that tells these kernels from ours.
REGISTERED = "a registered function"


class _Function(NamedTuple):
    function: Callable[..., Any]
    name: str

    def source(self) -> str:
        return inspect.getsource(inspect.unwrap(self.function))

    def machine_code(self) -> str:
        """Numba keeps it, for the types that the function has been called with."""
        return "\n".join(self.function.inspect_asm().values()) if hasattr(self.function, "inspect_asm") else ""


def foreign_kernel(
    name: str,
    function: Callable[..., Any],
    rejects: Callable[[Any], str | None] | None,
    dtypes: Sequence[str],
    device: str,
) -> Kernel:
    """It has no rates yet."""

    def reason(problem: Problem, target: Target | Gpu) -> str | None:
        if problem.dtype.name not in dtypes:
            return f"registered for {', '.join(dtypes)} only"
        refusal = rejects(problem) if rejects else None
        return str(refusal) if refusal else None

    def work(problem: Problem, target: Target | Gpu) -> Work:
        outputs = math.prod(problem.outputs[0].shape)
        return {"calls": 1, "flops": problem.flops, "bytes": problem.least_bytes, "outputs": outputs}

    def build(problem: Problem, target: Target | Gpu, strides: object) -> Executable:
        def run(*given: Any) -> None:
            *inputs, out = given
            result = function(*map(_as_promised, inputs, problem.inputs, [device] * len(inputs)), *problem.options)
            if (shape := getattr(result, "shape", None) or np.shape(result)) != problem.outputs[0].shape:
                raise WrongAnswerError(f"the kernel gave shape {shape}, where {problem} has {problem.outputs[0].shape}")
            if device == "cpu":
                out[...] = np.reshape(result, out.shape)
                problem.finish(out)
            elif arrays.is_device_array(result):
                arrays.copy(result, out)
            else:
                raise WrongAnswerError(
                    f"a kernel for device='cuda' must return a CuPy array, got {type(result).__name__}"
                )

        executable = on_dense_arrays(problem, target, run) if isinstance(target, Gpu) else Executable(run)
        return executable._replace(routines=[_Function(function, name)])

    return Kernel(name, REGISTERED, work, build, reason, device=device, rates={}, code=function)


def _as_promised(array: Any, spec: Spec, device: str) -> Any:
    """With all its axes, zeros if it was left out, and on the host read-only."""
    if array is None:
        array = np.zeros(spec.shape, spec.dtype)
    if device == "cuda":
        return array if arrays.is_device_array(array) else arrays.upload(array)
    view = array.reshape(spec.shape)
    view.flags.writeable = False
    return view

"""A user's function as kernels, one for each setting of its parameters: for an operation of ours, or of the user's."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda.executable import on_dense_arrays
from perflab.backends.cuda.recording import spoil_recording
from perflab.core.errors import InputError, WrongAnswerError
from perflab.core.kernel import Executable, Kernel, Parameter, Work, spelled
from perflab.core.problem import Problem, Spec
from perflab.core.target import Gpu, Target
from perflab.dispatch.choice import as_counts, ask

# The summary that tells these kernels from ours.
REGISTERED = "a registered function"
MAX_VARIANTS = 256


def label(value: Any) -> Any:
    """A size's or a parameter's value, as it stands in names and results."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | str | None) else getattr(value, "__name__", None) or str(value)


def listed(what: str, values: Any) -> dict[Any, Any]:
    """By their labels."""
    if not isinstance(values, list | tuple | range | np.ndarray) or not 0 < len(values) <= 100_000:
        raise InputError(f"{what} must be a list of 1 to 100,000 values, got {values!r}")
    labelled = {label(value): value for value in (values.tolist() if isinstance(values, np.ndarray) else values)}
    if len(labelled) < len(values) or any(isinstance(each, float) and not math.isfinite(each) for each in labelled):
        raise InputError(f"{what} must have values that are finite and have different names, got {values!r}")
    return labelled


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A compiled function may have none, and is then taken to accept anything."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.signature(lambda *arguments, **keywords: None)


class Variant(NamedTuple):
    """A function with a value for each of its parameters. It is its own routine."""

    name: str
    function: Callable[..., Any]
    parameters: Mapping[str, Any]
    rejects: Callable[..., Any] | None
    work: Callable[..., Any] | None
    device: str

    def source(self) -> str:
        return inspect.getsource(inspect.unwrap(self.function))

    def machine_code(self) -> str:
        """Numba keeps it, for the types that the function has been called with."""
        return "\n".join(self.function.inspect_asm().values()) if hasattr(self.function, "inspect_asm") else ""

    def kernel(
        self,
        build: Callable[..., Executable],
        obstacle: Callable[[Any], str | None],
        counts: Callable[[Any], Work] = lambda problem: {},
    ) -> Kernel:
        """It has no rates yet. `obstacle` and `counts` are the operation's part of `rejects` and `work`."""

        def rejects(problem: Problem, target: object) -> str | None:
            refusal = obstacle(problem) or (self.rejects and ask(self.rejects, problem.arguments, self.parameters))
            return (refusal if isinstance(refusal, str) else "its `rejects` says so") if refusal else None

        def work(problem: Problem, target: object) -> Work:
            own = as_counts(ask(self.work, problem.arguments, self.parameters)) if self.work else {}
            return {**counts(problem), **own}

        def parameters(problem: Problem, target: object) -> dict[str, Parameter]:
            values = {name: label(value) for name, value in self.parameters.items()}
            return {name: Parameter(value, (value,), "set by its name") for name, value in values.items()}

        return Kernel(self.name, REGISTERED, work, build, rejects, parameters, self.device, rates={}, code=tuple(self))


def variants(
    function: Callable[..., Any],
    name: str | None,
    params: Mapping[str, Sequence[Any]] | None,
    rejects: Callable[..., Any] | None,
    work: Callable[..., Any] | None,
    device: str,
) -> list[Variant]:
    """Named as in "blocked[block=64]"."""
    for what, value in {"a candidate": function, "rejects": rejects or id, "work": work or id}.items():
        if not callable(value):
            raise TypeError(f"{what} must be a function, got {value!r}")
    name = getattr(function, "__name__", "") if name is None else name
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w .+-]*", name)):
        raise InputError(f"name={name!r} must be a word, such as 'blocked'. A lambda needs one to be given")
    if device not in ("cpu", "cuda"):
        raise InputError(f"device must be 'cpu' or 'cuda', got {device!r}")
    if not isinstance(params, Mapping | None):
        raise InputError(f"params must map each parameter's name to a list of values, got {params!r}")
    choices = {key: listed(f"params[{key!r}]", values) for key, values in (params or {}).items()}
    if (count := math.prod(map(len, choices.values()))) > MAX_VARIANTS:
        raise InputError(f"params give {name} {count:,} settings, and the limit is {MAX_VARIANTS}")
    try:
        signature_of(function).bind_partial(**choices)
    except TypeError as error:
        raise InputError(f"params do not fit {name}: it {error}") from None
    result = []
    for labels in product(*choices.values()):
        setting = dict(zip(choices, labels, strict=True))
        parameters = {key: choices[key][value] for key, value in setting.items()}
        result.append(Variant(spelled(name, setting), function, parameters, rejects, work, device))
    return result


def foreign_kernel(variant: Variant, dtypes: Sequence[str]) -> Kernel:
    """For an operation of ours, whose call path hands a kernel the array to write."""
    function, device = partial(variant.function, **variant.parameters), variant.device

    def obstacle(problem: Problem) -> str | None:
        return None if problem.dtype.name in dtypes else f"registered for {', '.join(dtypes)} only"

    def counts(problem: Problem) -> Work:
        outputs = math.prod(problem.outputs[0].shape)
        return {"calls": 1, "flops": problem.flops, "bytes": problem.least_bytes, "outputs": outputs}

    def build(problem: Problem, target: Target | Gpu, strides: object) -> Executable:
        def run(*given: Any) -> None:
            *inputs, out = given
            spoil_recording()
            result = function(*map(_as_promised, inputs, problem.inputs, [device] * len(inputs)), *problem.options)
            if (shape := getattr(result, "shape", None) or np.shape(result)) != problem.outputs[0].shape:
                raise WrongAnswerError(f"the kernel gave shape {shape}, where {problem} has {problem.outputs[0].shape}")
            if device == "cpu":
                out[...] = np.reshape(result, out.shape)
            elif arrays.is_device_array(result):
                arrays.copy(result, out)
            else:
                raise WrongAnswerError(
                    f"a kernel for device='cuda' must return a CuPy array, got {type(result).__name__}"
                )
            problem.finish(out)

        executable = on_dense_arrays(problem, target, run) if isinstance(target, Gpu) else Executable(run)
        return executable._replace(routines=[variant])

    return variant.kernel(build, obstacle, counts)


def _as_promised(array: Any, spec: Spec, device: str) -> Any:
    """With all its axes, zeros if it was left out, and on the host read-only."""
    if array is None:
        array = np.zeros(spec.shape, spec.dtype)
    if device == "cuda":
        return array if arrays.is_device_array(array) else arrays.upload(array)
    view = array.reshape(spec.shape)
    view.flags.writeable = False
    return view

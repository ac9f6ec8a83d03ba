"""A call of a user's operation as a problem, and a user's function as a kernel that takes it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda import device as cuda
from perflab.core.errors import InputError
from perflab.core.example import REFERENCE
from perflab.core.kernel import Executable, Kernel
from perflab.core.problem import Facts, Problem
from perflab.dispatch.choice import describe, flattened
from perflab.dispatch.coverage import details
from perflab.runtime.arrays import beside, is_on_gpu, on_host, view_of
from perflab.runtime.foreign import Variant, signature_of
from perflab.runtime.tensors import cuda_tensor, is_tensor, like, mark_written

DOES_NOT_FIT = "it does not take these arguments"


@dataclass(eq=False)
class UserProblem(Problem):
    """Unlike ours, it keeps the arguments, for a candidate's `rejects` and `work` to look at."""

    name: str
    signature: inspect.Signature
    writes: tuple[str, ...]
    args: tuple[Any, ...]
    keywords: Mapping[str, Any]
    bound: inspect.BoundArguments = field(init=False)

    def __post_init__(self) -> None:
        try:
            self.bound = self.signature.bind(*self.args, **self.keywords)
        except TypeError as error:
            raise TypeError(f"{self.name}{self.signature}: {error}") from None

    @cached_property
    def arguments(self) -> Mapping[str, Any]:
        everything = self.signature.bind(*self.bound.args, **self.bound.kwargs)
        everything.apply_defaults()
        return everything.arguments

    @property
    def operation(self) -> str:
        return self.name

    @property
    def inputs(self) -> tuple[()]:
        """A user's kernel is built for no particular strides."""
        return ()

    outputs = inputs

    @property
    def arrays(self) -> dict[str, Any]:
        return {name: value for name, value in flattened(self.arguments) if is_array(value)}

    @property
    def written(self) -> list[str]:
        """The names of those `arrays` that are results. An argument such as `out` may be None."""
        given = dict(flattened({name: self.arguments[name] for name in self.writes}))
        if others := [name for name, value in given.items() if not (value is None or is_array(value))]:
            raise InputError(f"{others[0]} is in writes, so it must be an array, got {given[others[0]]!r:.60}")
        return [name for name, value in given.items() if value is not None]

    def facts(self, target: object) -> Facts:
        return Facts(*describe(self.arguments), details(self.arguments, self.writes))

    def __str__(self) -> str:
        shown = (
            f"{v.dtype}{list(v.shape)}" if is_array(v) else f"{name}={v!r:.40}" for name, v in flattened(self.arguments)
        )
        return f"{self.name}({', '.join(shown)})"


@dataclass(frozen=True)
class AtSizes(Problem):
    """A user's operation at some sizes. Its arguments are made only when it is measured."""

    name: str
    values: Mapping[str, Any] = field(repr=False)
    labels: Mapping[str, Any]

    @property
    def operation(self) -> str:
        return self.name

    def to_dict(self) -> dict[str, Any]:
        return dict(self.labels)


class Converting(NamedTuple):
    """Whichever library `function` uses, the caller gets arrays of the kind that it gave. Some types are `ready`."""

    function: Callable[..., Any]
    ready: frozenset[type]
    convert: Callable[[Any], Any]

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.convert(self.function(*args, **keywords))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value) or arrays.is_device_array(value)


def user_kernel(variant: Variant) -> Kernel:
    """Its executable is called as the operation was, and returns the result."""

    def obstacle(problem: UserProblem) -> str | None:
        try:
            _adapted(variant, problem)
        except TypeError as error:
            return f"{DOES_NOT_FIT}: {error}"
        return None if variant.device == "cpu" or not (why := cuda.why_unavailable()) else f"needs a GPU: {why}"

    def build(problem: UserProblem, target: object, strides: object) -> Executable:
        function, first = _adapted(variant, problem), next(iter(problem.arrays.values()), None)
        if variant.device == "cuda":
            function = partial(_on_gpu, function, problem.signature, problem.writes)
        kind, convert = type(first), lambda array: array
        if variant.name != REFERENCE and (first is None or kind is np.ndarray):
            kind, convert = np.ndarray, _to_numpy
        elif variant.name != REFERENCE and first is not None and is_tensor(first):
            kind, convert = sys.modules["torch"].Tensor, partial(_to_tensor, first.device)
        return Executable(cast(Callable[..., Any], _converting(function, kind, convert)), [variant])

    summary = (inspect.getdoc(variant.function) or "").partition("\n")[0][:80] or "your function"
    return replace(variant.kernel(build, obstacle), summary=summary)


def _adapted(variant: Variant, problem: UserProblem) -> Callable[..., Any]:
    """A candidate may have other names for the reference's arguments, and may leave out those with defaults."""
    if variant.name == REFERENCE:
        return variant.function
    signature, given = signature_of(variant.function), problem.bound.arguments
    defaults = {
        name: own.default
        for name, own in problem.signature.parameters.items()
        if name not in given and name in signature.parameters
        if own.default is not own.empty and own.default is not signature.parameters[name].default
    }
    extra = defaults | dict(variant.parameters)
    function = partial(variant.function, **extra) if extra else variant.function
    if all(name in signature.parameters for name in problem.keywords):
        signature.bind(*problem.args, **problem.keywords, **extra)
        return function
    signature.bind(*problem.bound.args, **problem.bound.kwargs, **extra)
    moved = list(given)[len(problem.args) : len(problem.bound.args)]
    return lambda *args, **keywords: function(*args, *map(keywords.pop, moved), **keywords)


def _on_gpu(
    function: Callable[..., Any], signature: inspect.Signature, writes: Sequence[str], /, *args: Any, **keywords: Any
) -> Any:
    """It runs beside the first array that is on a GPU: for a tensor, on torch's stream and in torch's memory.

    Host arrays are copied to the GPU, and those that it `writes` are copied back.
    """
    leader = next((value for _, value in flattened({"": (*args, *keywords.values())}) if is_on_gpu(value)), None)
    # By their ids: the CuPy array for each argument that is not one, and the reverse for those that are written.
    on_device: dict[int, Any] = {}
    originals: dict[int, Any] = {}

    def fetched(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(fetched, value))
        if not is_array(value) or arrays.is_device_array(value):
            return value
        if id(value) not in on_device:
            on_device[id(value)] = _as_device_array(value, leader)
        return on_device[id(value)]

    def delivered(part: Any) -> Any:
        if id(part) in originals:
            return originals[id(part)]
        return like(leader, part) if arrays.is_device_array(part) else part

    with beside(leader):
        result = function(*map(fetched, args), **{name: fetched(value) for name, value in keywords.items()})
        given = signature.bind(*args, **keywords).arguments if writes else {}
        for name, value in flattened({name: given[name] for name in writes if name in given}):
            if id(value) in on_device:
                originals[id(on_device[id(value)])] = value
                if not is_on_gpu(value):
                    arrays.transfer(on_device[id(value)], on_host(name, value))
            mark_written(value)
        return tuple(map(delivered, result)) if isinstance(result, tuple) else delivered(result)


def _as_device_array(value: Any, leader: Any) -> Any:
    if not is_on_gpu(value):
        return arrays.upload(on_host("an argument", value))
    # Beside a CuPy array the call is on CuPy's stream, which DLPack makes wait for torch's.
    return view_of("an argument", value, True) if is_tensor(leader) else sys.modules["cupy"].from_dlpack(value)


def _converting(function: Callable[..., Any], kind: type, convert: Callable[[Any], Any]) -> Converting:
    ready = frozenset({kind, int, float, bool, *np.sctypeDict.values()})

    def converted(result: Any) -> Any:
        if not isinstance(result, tuple):
            return convert(result) if is_array(result) else result
        return result if ready.issuperset(map(type, result)) else tuple(map(converted, result))

    return Converting(function, ready, converted)


def _to_numpy(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    result = array.numpy(force=True) if is_tensor(array) else on_host("the result", array)
    return result if result.ndim else result[()]


def _to_tensor(place: Any, array: Any) -> Any:
    """`place` is the torch device of the call's first tensor."""
    if is_tensor(array):
        return array
    if place.type == "cuda" and arrays.is_device_array(array):
        return cuda_tensor(array)
    return sys.modules["torch"].from_numpy(on_host("the result", array)).to(place)

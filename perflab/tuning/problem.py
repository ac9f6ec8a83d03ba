"""A call of a user's operation as a problem, and a user's function as a kernel that takes it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda import device as cuda
from perflab.core.kernel import Executable, Kernel
from perflab.core.problem import Problem
from perflab.dispatch.choice import flattened
from perflab.runtime.arrays import is_on_gpu, on_host
from perflab.runtime.foreign import Variant, signature_of
from perflab.runtime.tensors import is_tensor, like

REFERENCE = "reference"


@dataclass(frozen=True, eq=False)
class UserProblem(Problem):
    """Unlike ours, it keeps the arguments, for a candidate's `rejects` and `work` to look at."""

    name: str
    signature: inspect.Signature
    args: tuple[Any, ...]
    keywords: Mapping[str, Any]

    @cached_property
    def bound(self) -> inspect.BoundArguments:
        try:
            return self.signature.bind(*self.args, **self.keywords)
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

    def __str__(self) -> str:
        shown = (
            f"{v.dtype}{list(v.shape)}" if is_array(v) else f"{name}={v!r:.40}" for name, v in flattened(self.arguments)
        )
        return f"{self.name}({', '.join(shown)})"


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
            return f"it does not take these arguments: {error}"
        return None if variant.device == "cpu" or not (why := cuda.why_unavailable()) else f"needs a GPU: {why}"

    def build(problem: UserProblem, target: object, strides: object) -> Executable:
        function, first = _adapted(variant, problem), next(iter(problem.arrays.values()), None)
        if variant.device == "cuda":
            function = partial(_on_gpu, function)
        kind, convert = type(first), lambda array: array
        if variant.name != REFERENCE and (first is None or kind is np.ndarray):
            kind, convert = np.ndarray, _to_numpy
        elif variant.name != REFERENCE and first is not None and is_tensor(first):
            kind, convert = sys.modules["torch"].Tensor, partial(_to_tensor, first.new_empty(0))
        return Executable(cast(Callable[..., Any], _converting(function, kind, convert)), [variant])

    return variant.kernel(build, obstacle)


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


def _on_gpu(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    def fetched(value: Any) -> Any:
        if is_tensor(value) and is_on_gpu(value):
            return sys.modules["cupy"].from_dlpack(value)
        return arrays.upload(on_host("an argument", value)) if is_array(value) and not is_on_gpu(value) else value

    return function(*map(fetched, args), **{name: fetched(value) for name, value in keywords.items()})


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
    result = array.numpy(force=True) if is_tensor(array) else arrays.download(array)
    return result if result.ndim else result[()]


def _to_tensor(example: Any, array: Any) -> Any:
    return array if is_tensor(array) else like(example, array).to(example.device)

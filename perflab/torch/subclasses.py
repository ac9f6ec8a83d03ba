"""Lets a pass serve a subclass of Tensor, such as one that carries a scan's spacing.

A subclass sees every function that is called on it, and may do anything there. So the module's Python runs on every
call, on shadows: tensors with the arguments' classes and attributes, but no memory. If that asks for the very
operators that plain tensors do, the pass has the results' values, and the shadows have their classes and attributes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from perflab.torch.calls import Call, Form, Refused, kind_of
from perflab.torch.recorder import Interceptor, Stopped
from perflab.torch.tensors import copied, dressed, have_same_bits, memory_id

CHANGES_THE_WORK = "a subclass of Tensor changes what it computes"
# Wrapping a tensor in a subclass takes one of these.
_SAME_TENSOR = torch.ops.aten.alias.default, torch.ops.aten.detach.default


class Outline(NamedTuple):
    """A tensor that an operator makes."""

    shape: tuple[int, ...]
    steps: tuple[int, ...]
    dtype: Any


class Line(NamedTuple):
    """One operator on shadows. Its `constants` are its other tensors, each with a copy unless it is a weight.

    Each of its `results` is an outline, None, or the number of the shadow that it gives back.
    """

    target: Any
    arguments: list[Any]
    constants: list[tuple[Any, bool]]
    results: list[Outline | int | None]
    container: type | None


class Script:
    """The operators that `forward` runs on what follows from a plain call's tensors."""

    def __init__(self, forward: Callable[..., Any], call: Call, weights: Callable[[Any], bool]) -> None:
        learner = _Learner(call.tensors, weights)
        self._forward = forward
        self._returned = learner.played(forward, call)[0]
        self._lines = learner.lines

    def dressed_results(self, call: Call, compute: Callable[[], Any]) -> Any:
        """What `forward` gives for the call. `compute` gives that for plain tensors."""
        follower = _Follower(self._lines)
        returned, costumes = follower.played(self._forward, call)
        if returned != self._returned or not follower.is_finished:
            raise Refused(CHANGES_THE_WORK)
        if follower.has_lost_a_shadow():
            raise Refused("a subclass of Tensor keeps hold of the tensors that it is computed from")
        form, tensors = Form.split(compute())
        made = dict(zip(map(id, call.tensors), call.given, strict=True))
        for tensor, costume in zip(tensors, costumes, strict=True):
            if id(tensor) not in made:
                made[id(tensor)] = dressed(tensor, *costume)
        return form.filled([made[id(tensor)] for tensor in tensors])


class _Stage(Interceptor):
    """Shadows are numbered as they are made. Each has a memory of its own, of no size, by which it is known."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[int, int] = {}
        self._memories: list[StorageWeakRef] = []
        self._refusal: str | None = None

    def played(self, forward: Callable[..., Any], call: Call) -> tuple[Any, list[tuple[type, dict[str, Any]]]]:
        """Which shadows `forward` returns, and the class and the attributes of each."""
        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = call.with_given(
                lambda tensor: dressed(self.shadow(_outline_of(tensor)), type(tensor), vars(tensor))
            )
        result = self.around(forward, args, kwargs)
        if self._refusal:
            raise Refused(self._refusal)
        form, tensors = Form.split(result)
        with torch._C.DisableTorchFunctionSubclass():
            returned = form.key, [self.number_of(tensor) for tensor in tensors]
        return returned, [(type(tensor), vars(tensor)) for tensor in tensors]

    def has_lost_a_shadow(self) -> bool:
        return not all(memory.expired() for memory in self._memories)

    def shadow(self, outline: Outline) -> Any:
        tensor = torch.empty_strided(outline.shape, outline.steps, dtype=outline.dtype, device="meta")
        self._numbers[memory_id(tensor)] = len(self._memories)
        self._memories.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    def number_of(self, tensor: Any) -> int | None:
        return self._numbers.get(memory_id(tensor)) if tensor.is_meta else None

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            leaves = _leaves([*args, *kwargs.items()])
            numbers = [self.number_of(leaf) if isinstance(leaf, torch.Tensor) else None for leaf in leaves]
            shadows = dict(zip(numbers, leaves, strict=True))
            shadows.pop(None, None)
            if not shadows or target in _SAME_TENSOR:
                return target(*args, **kwargs)
            # By text, since 1, 1.0 and True are equal.
            arguments = [n if isinstance(v, torch.Tensor) else repr(v) for n, v in zip(numbers, leaves, strict=True)]
            constants = [leaf for leaf, argument in zip(leaves, arguments, strict=True) if argument is None]
            line = self.line_for(target, arguments, constants, (args, kwargs))
            results = [self.shadow(each) if isinstance(each, Outline) else shadows.get(each) for each in line.results]
        return line.container(results) if line.container else results[0]

    def line_for(self, target: Any, arguments: list[Any], constants: list[Any], given: tuple[Any, Any]) -> Line:
        raise NotImplementedError

    def stopped(self, reason: str) -> Stopped:
        self._refusal = self._refusal or reason
        return Stopped()


class _Learner(_Stage):
    """It runs each operator on the tensors that the shadows stand for, to see what comes of it."""

    def __init__(self, tensors: Sequence[Any], is_weight: Callable[[Any], bool]) -> None:
        super().__init__()
        self.lines: list[Line] = []
        self._real, self._is_weight = list({id(tensor): tensor for tensor in tensors}.values()), is_weight

    def line_for(self, target: Any, arguments: list[Any], constants: list[Any], given: tuple[Any, Any]) -> Line:
        kept = [(each, True) if self._is_weight(each) else (copied(each), False) for each in constants]
        real: dict[int | None, Any] = {number: self._real[number] for number in arguments if isinstance(number, int)}
        outlines = list(map(_outline_of, real.values()))
        form, tensors = Form.split(given)
        args, kwargs = form.filled([real.get(self.number_of(tensor), tensor) for tensor in tensors])
        result = target(*args, **kwargs)
        container = type(result) if isinstance(result, tuple | list) else None
        items, numbers = result if container else [result], {id(tensor): number for number, tensor in real.items()}
        writes_elsewhere = any(item is each for item in items for each in constants)
        if writes_elsewhere or outlines != list(map(_outline_of, real.values())):
            raise self.stopped(f"its {target._opname} cannot be followed for a subclass of Tensor")
        results = [None if item is None else numbers.get(id(item), _outline_of(item)) for item in items]
        self._real += [item for item, each in zip(items, results, strict=True) if isinstance(each, Outline)]
        self.lines.append(Line(target, arguments, kept, results, container))
        return self.lines[-1]


class _Follower(_Stage):
    def __init__(self, lines: list[Line]) -> None:
        super().__init__()
        self._left = lines[::-1]

    @property
    def is_finished(self) -> bool:
        return not self._left

    def line_for(self, target: Any, arguments: list[Any], constants: list[Any], given: tuple[Any, Any]) -> Line:
        line = self._left.pop() if self._left else None
        if line is None or line.target is not target or line.arguments != arguments:
            raise self.stopped(CHANGES_THE_WORK)
        for tensor, (expected, is_weight) in zip(constants, line.constants, strict=True):
            is_same = tensor is expected if is_weight else _are_equal(tensor, expected)
            if not is_same:
                raise self.stopped(CHANGES_THE_WORK)
        return line


def _outline_of(tensor: Any) -> Outline:
    return Outline(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _are_equal(tensor: Any, expected: Any) -> bool:
    return tensor.is_cpu and kind_of(tensor)[1:] == kind_of(expected)[1:] and have_same_bits(tensor, expected)


def _leaves(arguments: Sequence[Any]) -> list[Any]:
    """Each list in an operator's arguments becomes its length and then its items."""
    leaves: list[Any] = []
    for argument in arguments:
        leaves += [len(argument), *_leaves(argument)] if isinstance(argument, tuple | list) else [argument]
    return leaves

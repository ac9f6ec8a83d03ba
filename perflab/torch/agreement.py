"""Whether a pass gave what the module gave."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from perflab.torch.calls import Form, first_places, kind_of
from perflab.torch.tensors import memory_id

# Of an element's own size plus a typical one's. Rounding grows from layer to layer, in torch as in perflab.
TOLERANCE = 2e-3
# Rounding can tip a near tie, in an argmax or at a threshold, for this share of a result's elements.
MAX_TIES = 1e-3


class Comparison(NamedTuple):
    """Two results of the same `arguments`."""

    ours: Any
    theirs: Any
    arguments: Sequence[Any] = ()


def disagreement(*comparisons: Comparison) -> str | None:
    """In what the results differ, on some calls of one kind."""
    pairs = []
    for ours, theirs, arguments in comparisons:
        (form, tensors), (expected_form, expected) = Form.split(ours), Form.split(theirs)
        if form.key != expected_form.key:
            return "structure"
        if list(map(kind_of, tensors)) != list(map(kind_of, expected)) or any(map(vars, expected)):
            return "types, shapes or strides"
        if _sharing([*arguments, *tensors]) != _sharing([*arguments, *expected]):
            return "shared memory"
        pairs.append(list(zip(tensors, expected, strict=True)))
    for of_one_result in zip(*pairs, strict=True):
        # On zeros a result may be nothing but rounding, so it takes its scale from all the calls.
        typical = max(_typical_size(theirs) for _, theirs in of_one_result)
        if not all(_is_close(ours, theirs, typical) for ours, theirs in of_one_result):
            return "values"
    return None


def _sharing(tensors: list[Any]) -> tuple[Any, ...]:
    memories = list(map(memory_id, tensors))
    return first_places(tensors), list(map(memories.index, memories))


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _typical_size(tensor: Any) -> float:
    """The median, since a mask's fill would set the mean."""
    sizes = tensor.abs().flatten() if _is_inexact(tensor) else torch.empty(0)
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return sizes.median().item() if len(sizes) else 0.0


def _is_close(ours: Any, theirs: Any, typical: float) -> bool:
    if _is_inexact(theirs):
        tolerance = TOLERANCE + 2 * torch.finfo(theirs.dtype).eps
        agrees = torch.isclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True)
    else:
        agrees = ours == theirs
    return bool((~agrees).sum() <= MAX_TIES * theirs.numel())

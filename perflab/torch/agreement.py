"""Whether a pass gave what the module gave."""

from collections.abc import Sequence
from typing import Any

import torch

from perflab.torch.calls import Form, first_places, kind_of
from perflab.torch.tensors import memory_id

# Of an element's own size plus a typical one's. Rounding grows from layer to layer, in torch as in perflab.
TOLERANCE = 2e-3
# Rounding can tip a near tie, in an argmax or at a threshold, for this share of a result's whole numbers.
MAX_TIES = 1e-3


def disagreement(ours: Any, theirs: Any, arguments: Sequence[Any]) -> str | None:
    """In what the two results differ. Both came from the same `arguments`."""
    (form, tensors), (expected_form, expected) = Form.split(ours), Form.split(theirs)
    if form.key != expected_form.key:
        return "structure"
    if list(map(kind_of, tensors)) != list(map(kind_of, expected)) or any(map(vars, expected)):
        return "types, shapes or strides"
    if _sharing([*arguments, *tensors]) != _sharing([*arguments, *expected]):
        return "shared memory"
    return None if all(map(_is_close, tensors, expected)) else "values"


def _sharing(tensors: list[Any]) -> tuple[Any, ...]:
    memories = list(map(memory_id, tensors))
    return first_places(tensors), list(map(memories.index, memories))


def _is_close(ours: Any, theirs: Any) -> bool:
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return bool((ours != theirs).sum() <= MAX_TIES * theirs.numel())
    # The median, since a mask's fill would set the mean.
    sizes = theirs.abs().flatten()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    tolerance = TOLERANCE + 2 * torch.finfo(theirs.dtype).eps
    typical = sizes.median().item() if len(sizes) else 0.0
    return bool(torch.allclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True))

"""A guard that lets a module compute one of its own tensors again, as `weight_norm` and pruning do on every call."""

from collections.abc import Collection
from typing import Any

import torch

from perflab.core.guard import Guard
from perflab.torch.calls import kind_of
from perflab.torch.tensors import Witness, have_same_bits, is_dense


class ModuleGuard(Guard):
    """A tensor that is replaced by one with the same bits is no change."""

    def __init__(self, immutable_types: Collection[type]) -> None:
        super().__init__(immutable_types)
        # By the id of each watched tensor, the last that stood in its place. The witness saves comparing them again.
        self._replacements: dict[int, tuple[Any, Witness]] = {}

    def is_alike(self, now: Any, before: Any) -> bool:
        if now is before or type(now) is not torch.Tensor or type(before) is not torch.Tensor:
            return super().is_alike(now, before)
        if not is_dense(now) or vars(now) or vars(before) or kind_of(now) != kind_of(before):
            return False
        last = self._replacements.get(id(before))
        if last and last[0] is now and not last[1].saw_a_write():
            return True
        if not have_same_bits(now, before):
            return False
        self._replacements[id(before)] = now, Witness([now])
        return True

    def replacements(self) -> list[Any]:
        """The tensors that now stand in the place of watched ones."""
        self._replacements.clear()
        self.change()
        return [tensor for tensor, _ in self._replacements.values()]

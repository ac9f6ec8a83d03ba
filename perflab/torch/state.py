"""What all the parts of one model share."""

import threading
from typing import Any, NamedTuple

from perflab.network.linking import Store
from perflab.torch.admission import Budget
from perflab.torch.calls import Call
from perflab.torch.passes import Ready


class Visit(NamedTuple):
    """A part that a call reaches, with its pass and the tensors given to that, or else the reason that it has none."""

    title: str
    found: Ready | str
    tensors: list[Any]


class ModelState:
    """`private` has the ids of the objects that the copy of the module alone holds.

    Nobody else can get at those until the copy `is_lent`. Till then only its own code, which has made `own_runs`, can
    change them, and a repeated pass need not look for changes. A state dict lends no more than the weights' memory.

    A model that keeps its `visits` is a rehearsal: it captures every call at once. It `is_settled` until a refusal.
    """

    def __init__(self, owned: list[Any], progress: bool, store: Store) -> None:
        self.progress, self.store = progress, store
        # The objects are held, so that no other gets one of their ids.
        self._owned, self.private = owned, frozenset(map(id, owned))
        self.budget, self.capturing = Budget(), threading.RLock()
        self.is_lent = False
        self.weights_are_lent = False
        self.own_runs = 0
        self.visits: list[Visit] | None = None
        self.is_settled = True

    def note_visit(self, title: str, found: Ready | str, call: Call | None = None) -> None:
        if self.visits is not None:
            self.visits.append(Visit(title, found, found.inputs(call) if call and isinstance(found, Ready) else []))

import pytest

import perflab
from perflab.fusion.binding import BoundPart
from perflab.fusion.executor import Executor
from perflab.fusion.shortcut import Shortcut


def interpret(patch):
    """Whatever can be fused is, from the first call. NumPy stands in for each loop, so that nothing compiles."""
    patch.setattr(Executor, "waits", False)
    patch.setattr(Executor, "missing", lambda self, variants: [])
    patch.setattr(BoundPart, "run", property(lambda self: self.part.interpret))
    patch.setattr(Shortcut, "suits", lambda *arguments: False)


@pytest.fixture(params=[False, True], ids=["lenient", "strict"])
def fuse(request, monkeypatch):
    """Whatever can be fused is, from the first call."""
    monkeypatch.setattr(Executor, "waits", False)
    return perflab.fuse(strict=request.param)


@pytest.fixture
def interpreted(monkeypatch):
    interpret(monkeypatch)

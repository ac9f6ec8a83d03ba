import pytest

from perflab.backends.cpu import traffic


@pytest.fixture
def eager_threads(monkeypatch):
    """Even a small problem is shared among the threads."""
    monkeypatch.setattr(traffic, "_VECTOR_OPERATIONS_PER_THREAD", 10)

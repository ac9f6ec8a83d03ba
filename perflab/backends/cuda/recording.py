"""What one call asks of a GPU, noted so that the next call like it can be replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

# Takes its arguments, with addresses for the arrays, and a stream.
Command = Callable[[Sequence[Any], Any], None]


@dataclass
class Recording:
    """It `is_whole` unless the call also did what no command repeats, such as a copy from the host.

    `allocations` are (pointer, bytes). Holding them keeps their addresses distinct.
    """

    commands: list[tuple[Command, Sequence[Any]]] = field(default_factory=list)
    allocations: list[tuple[Any, int]] = field(default_factory=list)
    is_whole: bool = True
    uses_cublas: bool = False


RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)


def spoil_recording() -> None:
    """For a call that runs code other than ours."""
    if recording := RECORDING.get():
        recording.is_whole = False

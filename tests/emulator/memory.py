"""Who owns each piece of the stand-in's memory, and which streams are still using it."""

import weakref
from dataclasses import dataclass, field

import numpy as np

from perflab.core.layout import round_up
from tests.helpers import guarded_bytes


class Misuse(AssertionError):
    """What hardware would let pass, most of the time."""


@dataclass(eq=False)
class Queue:
    """A stream's work. The host knows that the first `finished` of its `queued` commands are done.

    `time` is when it will be idle. `graph` gathers its commands while it is being captured.
    """

    device: int
    queued: int = 0
    finished: int = 0
    time: float = 0.0
    graph: list | None = None


@dataclass(eq=False)
class Block:
    """`pool` is "cupy" or "torch", which reuse it on `stream` as soon as it is freed, or None for the driver's own."""

    span: range
    device: int
    pool: str | None
    stream: Queue
    reads: dict = field(default_factory=dict)
    writes: dict = field(default_factory=dict)


class Memory:
    """New memory is full of NaN, which shows what a kernel leaves unwritten. While it `reuses`, CuPy's pool instead
    hands out the smallest freed block of that stream that is large enough, with what it held, as the real one does."""

    def __init__(self):
        self.blocks, self.misuses, self.free_bytes, self.at_end = {}, [], 1 << 32, True
        self.reuses, self.freed = False, []

    def allocate(self, size, device, pool, stream):
        """Bytes that are freed with the array. A guard page can be up to 15 bytes off, for alignment."""
        fitting = [(len(each), at) for at, (each, on) in enumerate(self.freed) if on is stream and len(each) >= size]
        if pool == "cupy" and fitting:
            backing = self.freed.pop(min(fitting)[1])[0]
        else:
            backing = guarded_bytes(round_up(max(size, 1), 16), self.at_end)
        # Views of the array keep it alive, and the memoryview keeps them from skipping to its backing.
        array, address = np.frombuffer(backing.data, np.uint8), backing.ctypes.data
        self.blocks[address] = Block(range(address, address + max(size, 1)), device, pool, stream)
        weakref.finalize(array, self._free, backing)
        return array

    def block_at(self, address):
        return self.blocks.get(address) or next((b for b in [*self.blocks.values()] if address in b.span), None)

    def use(self, address, stream, writes, size=1):
        block = self.block_at(address)
        if not block or address + size > block.span.stop:
            raise Misuse("memory that is not owned: it was freed, or never allocated")
        if block.device != stream.device:
            raise Misuse(f"memory of GPU {block.device} is used on GPU {stream.device}")
        if _unfinished(block.writes, stream) or (writes and _unfinished(block.reads, stream)):
            raise Misuse("memory that is not ready: another stream may still be using it")
        (block.writes if writes else block.reads)[stream] = stream.queued + 1

    def _free(self, backing):
        block = self.blocks.pop(backing.ctypes.data)
        if self.reuses and block.pool == "cupy":
            self.freed.append((backing, block.stream))
        if block.pool and (_unfinished(block.reads, block.stream) or _unfinished(block.writes, block.stream)):
            self.misuses.append(f"{block.pool}'s pool got back memory that another stream may still be using")


def _unfinished(uses, own):
    return any(stream is not own and position > stream.finished for stream, position in uses.items())

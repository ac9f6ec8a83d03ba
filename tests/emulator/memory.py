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

    `time` is when it will be idle. `graph` gathers its commands while it is being captured. `uploads` are those from
    pinned memory that may not have begun: each one's position, its address, and the bytes that it was meant to copy.
    """

    device: int
    queued: int = 0
    finished: int = 0
    time: float = 0.0
    graph: list | None = None
    uploads: list = field(default_factory=list)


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
    """New memory is full of NaN, which shows what a kernel leaves unwritten. While it `reuses`, a pool hands out the
    last block of that size that was freed on that stream, with what it held, as CuPy's and torch's do.

    Theirs would also split a larger block. That would move the array away from its guard page.
    """

    def __init__(self):
        self.blocks, self.misuses, self.free_bytes, self.at_end = {}, [], 1 << 32, True
        self.reuses, self.freed = True, {}

    def allocate(self, size, device, pool, stream):
        """Bytes that are freed with the array. A guard page can be up to 15 bytes off, for alignment."""
        padded = round_up(max(size, 1), 16)
        kind = pool, stream, padded, self.at_end
        backing = self.freed[kind].pop() if self.reuses and self.freed.get(kind) else guarded_bytes(padded, self.at_end)
        # Views of the array keep it alive, and the memoryview keeps them from skipping to its backing.
        array, address = np.frombuffer(backing.data, np.uint8), backing.ctypes.data
        self.blocks[address] = Block(range(address, address + max(size, 1)), device, pool, stream)
        weakref.finalize(array, self._free, backing, kind)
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

    def _free(self, backing, kind):
        block = self.blocks.pop(backing.ctypes.data)
        if self.reuses and block.pool:
            self.freed.setdefault(kind, []).append(backing)
        if block.pool and (_unfinished(block.reads, block.stream) or _unfinished(block.writes, block.stream)):
            self.misuses.append(f"{block.pool}'s pool got back memory that another stream may still be using")


def _unfinished(uses, own):
    return any(stream is not own and position > stream.finished for stream, position in uses.items())

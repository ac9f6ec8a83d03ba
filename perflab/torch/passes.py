"""A capture, planned and compiled for the present weights, threads and calibration."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from perflab.backends.cpu.chain import Team
from perflab.backends.cpu.compiler import CompileLog
from perflab.measure.progress import progress_bar
from perflab.network.folding import folded
from perflab.network.linking import Store
from perflab.network.runner import Library, Pass
from perflab.runtime.state import State
from perflab.torch.calls import Call
from perflab.torch.capture import Capture
from perflab.torch.tensors import Witness
from perflab.torch.translation import translate

_OPENMP = ctypes.CDLL(torch._C.__file__)
_PAUSE_HARD = 2
# A forked child has none of OpenMP's threads, and would wait for them for ever. Once let go, they are started anew.
if hasattr(os, "register_at_fork") and hasattr(_OPENMP, "omp_pause_resource_all"):
    os.register_at_fork(before=lambda: _OPENMP.omp_pause_resource_all(_PAUSE_HARD))


class Ready:
    """It holds for as long as `cache`, which the thread count and the calibration replace, and its two witnesses.

    A write to the `built_in` weights asks for a new pass, and one to the `consulted` for a new capture.
    """

    def __init__(self, capture: Capture, path: str, kind: type, store: Store, surrounded: bool) -> None:
        self.capture, self.cache, self.checked_after = capture, State.cache, -1
        network, weights = translate(capture.recording, path, kind)
        self.built_in, self.consulted = Witness(weights), Witness(capture.recording.consulted)
        library = Library(_to_array, torch.from_numpy, _team(), surrounded)
        self.planned = Pass(folded(network), library, store)

    def build(self, title: str, progress: bool) -> None:
        """Progress shows only once something has had to be compiled."""
        compiled, done, bars = CompileLog.routines, [0], list[Callable[[], None]]()

        def advance() -> None:
            if not bars and CompileLog.routines > compiled:
                left = len(self.planned.nodes) - done[0]
                bars.append(stack.enter_context(progress_bar(f"Compiling {title}", left, progress)))
            done[0] += 1
            for bar in bars:
                bar()

        with contextlib.ExitStack() as stack:
            self.planned.build(advance)

    def saw_a_write(self) -> bool:
        return self.built_in.saw_a_write() or self.consulted.saw_a_write()

    def inputs(self, call: Call) -> list[Any]:
        return [*call.tensors, *self.capture.recording.outside]

    def run(self, call: Call) -> Any:
        return self.capture.recording.results.filled(self.planned.run(self.inputs(call)))


def _to_array(tensor: Any) -> Any:
    return tensor.numpy(force=True)


@cache
def _team() -> Team | None:
    """torch's OpenMP threads, if it was built with any."""
    if not hasattr(_OPENMP, "GOMP_parallel"):
        return None
    thread_number = ctypes.cast(_OPENMP.omp_get_thread_num, ctypes.c_void_p).value or 0
    return Team(_OPENMP.GOMP_parallel, thread_number, torch.get_num_threads)

"""A build whose machine code says which statement each instruction came from, and what LLVM made of each loop.

Each statement is given a line number of its own, which also tells apart the files of inlined helpers.
"""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import llvmlite.binding
import numba
from numba import types
from numba.core import debuginfo, ir
from numba.core.runtime import _nrt_python, rtsys

from perflab.diagnosis.causes import Function
from perflab.diagnosis.machine_code import FIRST_TAG, Listing, SourceLoop, Tag
from perflab.diagnosis.numba_ir.builds import Build, Dispatcher, compiled_for
from perflab.diagnosis.numba_ir.program import Loop, Program, place_of


def listing_of(kernel: Dispatcher, arguments: Sequence[object]) -> Listing:
    """LLVM writes its remarks to standard error, for this build and for all later ones in the process."""
    for kind in ("", "-missed", "-analysis"):
        llvmlite.binding.set_option("", f"-pass-remarks{kind}=loop-vectorize")
    tagger = _Tagger()
    library = compiled_for(Build(tagger).of(kernel), arguments)
    library.codegen._tm.set_asm_verbosity(True)
    return Listing(tagger.loops, tagger.tags, library.get_llvm_str(), library.get_asm_str())


class _Lines(debuginfo.DIBuilder):
    def mark_subprogram(self, function: Any, qualname: str, *others: Any, **named: Any) -> None:
        """The body of a parallel loop would lose its lines if it were inlined into its wrapper, which has none."""
        super().mark_subprogram(function, qualname, *others, **named)
        if qualname.startswith("__numba_parfor"):
            function.attributes.add("noinline")

    def mark_variable(self, *_: object, **__: object) -> None:
        """Only lines are needed."""


class _Tagger:
    def __init__(self) -> None:
        self.loops: list[SourceLoop] = []
        self.tags: dict[int, Tag] = {}

    def set_flags(self, flags: Any) -> None:
        if not flags.debuginfo:
            flags.debuginfo = flags.dbg_directives_only = True

    def visit(self, program: Program, function: Function) -> None:
        program.state.targetctx.DIBuilder = _Lines
        described: dict[Loop | None, SourceLoop] = {}
        for loop in program.loops:
            described[loop] = SourceLoop(loop.place, function, not loop.children, loop.is_prange)
        self.loops += described.values()
        entered = {label: loop for loop in program.loops for label in loop.entries}
        for statement, label in program.labels.items():
            steers, own = isinstance(statement, ir.Terminator), program.loop_of(statement)
            if own and own.is_fallback:
                continue
            starts, access = described.get(entered.get(label)) if steers else None, program.access(statement)
            has_array = any(program.is_a(var, types.Array, types.BoundFunction) for var in statement.list_vars())
            takes_arrays = has_array and not (access and access.is_element)
            line = FIRST_TAG + len(self.tags)
            self.tags[line] = Tag(place_of(statement), function, described.get(own), steers, starts, takes_arrays)
            statement.loc = ir.Loc(statement.loc.filename, line)


def digest_of(kernel: Dispatcher, arguments: Sequence[object]) -> int:
    """Of the machine's instructions, less their operands."""
    assembly = compiled_for(kernel, arguments).get_asm_str()
    return zlib.crc32(" ".join(re.findall(r"^\t([a-z]\S*)", assembly, re.MULTILINE)).encode())


def threads_of(kernel: Dispatcher, arguments: Sequence[object]) -> int:
    return numba.get_num_threads() if "do_scheduling" in compiled_for(kernel, arguments).get_llvm_str() else 1


def allocations_of(kernel: Dispatcher, arguments: Sequence[object]) -> int:
    """Those of one call, as the user built it. Numba may have moved some out of a loop."""
    _nrt_python.memsys_enable_stats()
    try:
        before = rtsys.get_allocation_stats().alloc
        kernel(*arguments)
        return rtsys.get_allocation_stats().alloc - before
    finally:
        _nrt_python.memsys_disable_stats()


def seed_generators() -> None:
    """Numba has its own, which Python cannot seed without compiling a function."""
    helpers: Any = numba._helperlib
    for state in (helpers.rnd_get_np_state_ptr(), helpers.rnd_get_py_state_ptr()):
        helpers.rnd_seed(state, 0)


def thread_setting() -> int:
    """How many threads Numba would use. To ask Numba itself would start them."""
    from numba.np.ufunc import parallel

    return numba.get_num_threads() if parallel._is_initialized else numba.config.NUMBA_NUM_THREADS

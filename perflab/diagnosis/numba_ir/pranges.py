"""A compiler pass that puts each `prange` on threads, and leaves the rest of the function as it is.

Numba's own pass first works out the shapes of all arrays, and rewrites statements by them. That forbids broadcasting,
and gives a slice that starts past the array's end a negative length.
"""

from typing import Any

from numba.core import compiler_machinery, ir, ir_utils, typed_passes
from numba.parfors import array_analysis, parfor

from perflab.diagnosis.numba_ir.intrinsics import keep_alive
from perflab.diagnosis.numba_ir.program import Program


def keep_stores(program: Program) -> None:
    """With parallel=True, Numba drops a store that it thinks nothing reads, such as one into a view from a helper."""
    for store in [each for each in program.labels if isinstance(each, ir.SetItem | ir.StaticSetItem)]:
        code = program.code_at(store)
        code.call(keep_alive, store.target)
        program.insert(code, store, after=True)


class _WithoutShapes(parfor.ParforPass):
    def _pre_run(self) -> None:
        blocks = self.func_ir.blocks
        self.func_ir._definitions = ir_utils.build_definitions(blocks)
        self.array_analysis.equiv_sets = {label: array_analysis.SymbolicEquivSet(self.typemap) for label in blocks}
        ir_utils._the_max_label.update(ir_utils.find_max_label(blocks))


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class ThreadPranges(compiler_machinery.FunctionPass):
    _name = "perflab_thread_pranges"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        typed = state.func_ir, state.typemap, state.calltypes, state.return_type, state.typingctx, state.targetctx
        _WithoutShapes(*typed, state.flags.auto_parallel, state.flags, state.metadata, state.parfor_diagnostics).run()
        state.reload_init.append(typed_passes._reload_parfors)
        return True

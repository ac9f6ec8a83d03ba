"""Compiles a user's function again, with remedies, as a new Numba function. The user's own is never touched."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any, Protocol

from numba import types
from numba.core import compiler, compiler_machinery, cpu_options, dispatcher, errors, ir, typed_passes, untyped_passes
from numba.core.registry import CPUDispatcher as Dispatcher

from perflab.diagnosis.causes import Cause, Function, Remedies, Remedy
from perflab.diagnosis.numba_ir import arithmetic, indices, orders, sums
from perflab.diagnosis.numba_ir.dependence import is_pure
from perflab.diagnosis.numba_ir.pranges import ThreadPranges, keep_stores
from perflab.diagnosis.numba_ir.program import Program, expression, place_of

# How each cause is found, and how the statements that were found are rewritten. The others are compiler options.
FINDERS = {
    Cause.ONE_THREAD: orders.find_serial_loops,
    Cause.FLOAT64: arithmetic.find_float64,
    Cause.MATHS: arithmetic.find_scalar_maths,
    Cause.REDUCTION: sums.find_reductions,
    Cause.LAYOUT: indices.find_unknown_layouts,
    Cause.NEGATIVE_INDEX: indices.find_negative_indices,
    Cause.DIVISION: arithmetic.find_divisions,
    Cause.BOUNDS: arithmetic.find_bounds_checks,
}
_REWRITES = {
    Cause.STRIDED: orders.swap_loops,
    Cause.ONE_THREAD: orders.use_threads,
    Cause.FLOAT64: arithmetic.use_float32,
    Cause.MATHS: arithmetic.use_vector_maths,
    Cause.REDUCTION: sums.sum_in_registers,
    Cause.LAYOUT: indices.assume_unit_strides,
    Cause.NEGATIVE_INDEX: indices.use_unsigned_indices,
}
# The remedies that round differently, each with the values that it must leave alone.
_INEXACT = {Cause.FLOAT64: arithmetic.needed_wide, Cause.MATHS: arithmetic.needed_exactly}
_OTHER_PARALLEL_WORK = "comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"


class Observer(Protocol):
    """Reads each function of a build, and may add to it."""

    def set_flags(self, flags: Any) -> None: ...

    def visit(self, program: Program, function: Function) -> None: ...


class Remedied(Dispatcher):
    """The `original` with some `remedies`. It `is_pure` if it reads no memory and has no effect.

    It `needs_exact_arguments` if an index may depend on their last bits.
    """

    original: Dispatcher
    remedies: Remedies
    is_pure = True
    may_raise = False
    needs_exact_arguments = False

    def learn_from(self, program: Program) -> None:
        """Notes what its callers must know, which must hold for each signature."""
        statements = program.statements()
        self.is_pure &= all(is_pure(program, statement) for statement in program.labels)
        self.may_raise |= any(orders.may_raise(program, statement) for statement in statements)
        self.may_raise |= any(arithmetic.find_divisions(program))
        arguments = [each.target for each in statements if isinstance(getattr(each, "value", None), ir.Arg)]
        self.needs_exact_arguments |= not arithmetic.needed_exactly(program).isdisjoint(map(program.name, arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        return remedied, (self.original, self.remedies)


def remedied(original: Dispatcher, remedies: Remedies) -> Remedied:
    return Build().of(original, remedies)


def reduced(function: Dispatcher) -> tuple[Any, ...]:
    """Numba would pickle the Python function with a pickler of its own, which may send only its name."""
    if isinstance(function, Remedied):
        return function.__reduce__()
    return _rebuilt, (function._reduce_states(),)


def _rebuilt(states: dict[str, Any]) -> Dispatcher:
    return Dispatcher._rebuild(**states)


class Build:
    """A function and all that it calls. `failures` has the errors for which one was compiled as written instead."""

    def __init__(self, observer: Observer | None = None) -> None:
        self.observer = observer
        self.failures: list[Exception] = []
        self._made: dict[tuple[Dispatcher, Remedies], Remedied] = {}

    def of(self, original: Dispatcher, remedies: Remedies = frozenset()) -> Remedied:
        if isinstance(original, Remedied):
            original, remedies = original.original, original.remedies | remedies
        if (original, remedies) not in self._made:
            pipeline = partial(_Pipeline, self, original, remedies)
            made = Remedied(original.py_func, dict(original.locals), dict(original.targetoptions), pipeline)
            made.original, made.remedies = original, remedies
            self._made[original, remedies] = made
            if not original._can_compile:
                for signature in original.nopython_signatures:
                    made.compile(signature)
                made.disable_compile()
        return self._made[original, remedies]


def compiled_for(function: Dispatcher, arguments: Sequence[object]) -> Any:
    """The library of machine code that a call with these arguments would run. Nothing is called."""
    left_out = list(inspect.signature(function.py_func).parameters.values())[len(arguments) :]
    values = [*arguments, *(dispatcher.OmittedArg(each.default) for each in left_out if each.default is not each.empty)]
    if starred := inspect.getfullargspec(function.py_func).varargs:
        at = list(inspect.signature(function.py_func).parameters).index(starred)
        values[at:] = [tuple(values[at:])]
    if function._can_compile:
        entry = function._compile_for_args(*values)
        return next(each.library for each in function.overloads.values() if each.entry_point is entry)
    kinds = tuple(map(function.typeof_pyval, values))
    chosen = function.typingctx.resolve_overload(function.py_func, function.nopython_signatures, kinds, {})
    return function.overloads[chosen.args].library


class _Pipeline(compiler.CompilerBase):
    def __init__(self, build: Build, original: Dispatcher, remedies: Remedies, *settings: Any) -> None:
        self.build, self.remedies, self._settings = build, remedies, settings
        self.made, self.function = build.of(original, remedies), Function.of(original.py_func)
        self.own = [remedy for remedy in remedies if remedy.function == self.function]
        self.uses_threads = any(remedy.cause == Cause.ONE_THREAD and remedy.is_proven for remedy in self.own)
        *contexts, flags, declared = settings
        flags = flags.copy()
        for remedy in self.own:
            _set_option(flags, remedy)
        if build.observer:
            build.observer.set_flags(flags)
        super().__init__(*contexts, flags, dict(declared))

    def compile_extra(self, function: FunctionType) -> Any:
        """Arguments of other types may not suit a rewrite. A mistake of the user's is raised by the second attempt."""
        try:
            # Numba would say of each array expression beside a threaded loop that it could not be made parallel.
            with warnings.catch_warnings(action="ignore", category=errors.NumbaPerformanceWarning):
                return super().compile_extra(function)
        except Exception as error:
            failure = error
        result = compiler.Compiler(*self._settings).compile_extra(function)
        self.build.failures.append(failure)
        self.made.is_pure = False
        return result

    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_ApplyRemedies, untyped_passes.LiteralPropagationSubPipelinePass)
        if self.uses_threads:
            passes.add_pass_after(ThreadPranges, typed_passes.ParforPass)
            passes.passes = [(step, name) for step, name in passes.passes if step is not typed_passes.ParforPass]
        passes.finalize()
        return [passes]


def _set_option(flags: Any, remedy: Remedy) -> None:
    if remedy.cause == Cause.REDUCTION and "fast" not in flags.fastmath.flags:
        flags.fastmath = cpu_options.FastMathOptions({*flags.fastmath.flags, "reassoc"})
    elif remedy.cause == Cause.DIVISION:
        flags.error_model = "numpy"
    elif remedy.cause == Cause.BOUNDS:
        flags.boundscheck = flags.debuginfo = flags.dbg_extend_lifetimes = False
    elif remedy.cause == Cause.ONE_THREAD:
        only_prange = dict.fromkeys(_OTHER_PARALLEL_WORK, False)
        flags.auto_parallel = cpu_options.ParallelOptions(only_prange if remedy.is_proven else True)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _ApplyRemedies(compiler_machinery.FunctionPass):
    _name = "perflab_apply_remedies"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        pipeline: _Pipeline = state.pipeline
        _call_remedied_helpers(state, pipeline)
        if state.func_ir.is_generator:
            pipeline.made.is_pure = False
            return True
        if any(remedy.cause in _INEXACT and remedy not in pipeline.own for remedy in pipeline.remedies):
            program = Program(state)
            _keep_helpers_exact(program, pipeline.build)
            program.close()
        if any(remedy.cause == Cause.FLOAT64 and not remedy.is_proven for remedy in pipeline.own):
            program = Program(state)
            arithmetic.sum_in_float32(program, [suspect.statement for suspect in arithmetic.find_wide_sums(program)])
            program.close()
        for cause, rewrite in _REWRITES.items():
            own = [remedy for remedy in pipeline.own if remedy.cause == cause and remedy.is_proven]
            if places := {place for remedy in own for place in remedy.places}:
                program = Program(state)
                rewrite(program, [each for each in _suspects(program, cause) if place_of(each) in places])
                program.close()
        program = Program(state)
        pipeline.made.learn_from(program)
        if pipeline.uses_threads:
            keep_stores(program)
        if pipeline.build.observer:
            pipeline.build.observer.visit(program, pipeline.function)
        program.close()
        return True


def _suspects(program: Program, cause: Cause) -> list[ir.Stmt]:
    if cause == Cause.STRIDED:
        return [access.statement for loop in program.innermost for access in program.elements(loop)]
    return [suspect.statement for suspect in FINDERS[cause](program)]


def _keep_helpers_exact(program: Program, build: Build) -> None:
    """Where a helper's result is needed exactly, the call goes to a build without the remedies that would change it."""
    needed = {cause: find(program) for cause, find in _INEXACT.items()}
    for statement in program.statements():
        if isinstance(helper := program.callee(statement), Remedied):
            result = program.name(statement.target)
            remedies = frozenset(remedy for remedy in helper.remedies if result not in needed.get(remedy.cause, ()))
            program.set_callee(statement, build.of(helper.original, remedies))


def _call_remedied_helpers(state: Any, pipeline: _Pipeline) -> None:
    """A helper inherits its first caller's options, so even one with no remedy is compiled anew."""
    known: dict[str, object] = {}
    for block in state.func_ir.blocks.values():
        for statement in block.find_insts(ir.Assign):
            value, attribute, name = statement.value, expression(statement, "getattr"), statement.target.name
            if isinstance(value, ir.Global | ir.FreeVar):
                known[name], spelling = value.value, value.name
            elif isinstance(value, ir.Arg) and isinstance(state.args[value.index], types.Dispatcher):
                known[name], spelling = state.args[value.index].dispatcher, value.name
            elif attribute and inspect.ismodule(known.get(attribute.value.name)):
                known[name], spelling = getattr(known[attribute.value.name], attribute.attr, None), attribute.attr
            if isinstance(helper := known.get(name), Dispatcher) and helper.targetoptions.get("nopython"):
                statement.value = ir.Global(spelling, pipeline.build.of(helper, pipeline.remedies), statement.loc)

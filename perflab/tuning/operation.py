"""perflab.operation: a user's reference and candidates, as an operation that can be checked, tuned and called."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, starmap
from pathlib import Path
from types import NoneType
from typing import Any, cast

from numpy import generic, may_share_memory, ndarray

from perflab.core.arguments import positive
from perflab.core.errors import ArgumentKindError, InputError, TuningWarning, WrongAnswerError
from perflab.core.example import REFERENCE, Example, Tolerance
from perflab.core.identity import Reached, Snapshot
from perflab.core.kernel import Kernel, plain_name
from perflab.core.operation import Libraries, Operation
from perflab.core.problem import Problem
from perflab.dispatch.choice import describe
from perflab.dispatch.coverage import details, hazards, needs_derivative
from perflab.dispatch.plan import Plan
from perflab.dispatch.tunings import Tuned, lapse_notes
from perflab.measure.journal import Journal
from perflab.runtime.foreign import Variant, signature_of
from perflab.runtime.planner import plan_for
from perflab.runtime.state import State, stored_tuning
from perflab.runtime.tensors import is_tensor
from perflab.tuning.export import export_choice
from perflab.tuning.findings import Findings
from perflab.tuning.libraries import libraries_of
from perflab.tuning.problem import AtSizes, Converting, is_array, user_kernel
from perflab.tuning.regions import ScalarKeys
from perflab.tuning.sizes import Sizes, spelled
from perflab.tuning.subjects import Definition
from perflab.tuning.trials import Pace, Runner
from perflab.tuning.tunable import Tunable

# Columns of the results that the figures read.
RESERVED = "seconds", "predicted_seconds", "contender", "chosen", "held_out"
_SCALARS = frozenset({int, float, bool, str, NoneType})


def operation(
    function: Callable[..., Any] | None = None,
    /,
    *,
    inputs: Callable[..., Any],
    sizes: Mapping[str, Any],
    writes: Sequence[str] = (),
    name: str | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
) -> Any:
    """Make the decorated function the reference of an operation, to which `.kernel` adds candidates.

    Args:
        function: Gives the right answer: an array, a scalar or a tuple of them.
        inputs: Takes the sizes by name, and returns a tuple of arguments, or None for sizes that make no sense.
        sizes: For each name, a pair (least, most), which is sampled evenly in its logarithm, or a list of values.
        writes: The names of the arguments that are results. Each is an array, a list of arrays, or None.
        name: By default the function's.
        rtol, atol: An element may be off by `rtol` of its own size, by `atol`, and by the rounding that
            the operation's `check` describes. By default `rtol` follows the type.

    With `writes`, the answer is what a call leaves in those arguments, and what it returns. If the reference returns
    None, so does every call. Each check and each sample gets the arguments as `inputs` made them: putting them back is
    not timed, and leaves them in the cache. A call in which a written argument is read-only or overlaps another runs
    the reference, unless `inputs` made such calls too.

    A repeated call is a lookup, even if a scalar changes each time. Inside the checked range, a new value costs one
    plan if it is a whole number, if it must equal another argument, or if a candidate has `rejects` or `work`.

    Example:
        @perflab.operation(inputs=lambda n: (2.0, np.ones(n), np.ones(n)), sizes={"n": (1, 10**6)}, writes=("y",))
        def axpy(a, x, y):
            y += a * x
    """
    if function is None:
        return functools.partial(operation, inputs=inputs, sizes=sizes, writes=writes, name=name, rtol=rtol, atol=atol)
    for what, value in {"the reference": function, "inputs": inputs}.items():
        if not callable(value):
            raise TypeError(f"{what} must be a function, got {value!r}")
    tolerance, space = Tolerance(rtol, atol).checked(), Sizes(sizes)
    try:
        signature_of(inputs).bind(**sizes)
    except TypeError as error:
        raise InputError(f"inputs must take the sizes {', '.join(sizes)} by name, and no others: {error}") from None
    _check_columns(list(sizes), RESERVED)
    writes, arguments = (writes,) if isinstance(writes, str) else writes, list(signature_of(function).parameters)
    if not (isinstance(writes, tuple | list | set) and all(each in arguments for each in writes)):
        raise InputError(f"writes must name some of the reference's arguments, {', '.join(arguments)}; got {writes!r}")
    written = tuple(argument for argument in arguments if argument in writes)
    reference = Variant(REFERENCE, function, {}, None, None, "cpu")
    name = str(name or getattr(function, "__name__", "operation"))
    return UserOperation(Definition(name, inputs, space, tolerance, written, (reference,)))


class UserOperation(Operation, Tunable):
    """Calling it runs the candidate that its tuning predicts to be fastest, or the reference until it has one."""

    has_rates = False

    def __init__(self, definition: Definition) -> None:
        function = definition.variants[0].function
        functools.update_wrapper(self, function, updated=())
        super().__init__(
            function=function,
            arrays=(),
            problem=definition.problem,
            kernels=tuple(map(_kernel, definition.variants)),
            reference=lambda problem, *inputs: function(*inputs),
            call=lambda problem, inputs: functools.partial(self, *inputs),
        )
        self.name = definition.name
        self._operation = self
        self._definition = definition
        self._writes = definition.writes
        self._basis = Snapshot(function, definition.inputs, tuple(definition.tolerance), *definition.writes)
        self._found: dict[Snapshot, tuple[Reached, Libraries]] = {}
        self._renew_keys(None)

    def __call__(self, /, *args: Any, kernel: str | None = None, device: str | None = None, **keywords: Any) -> Any:
        """A user's kernel returns its result, so a repeated call has no output to allocate and goes straight to it."""
        key = self._key(args, keywords, kernel, device)
        try:
            function, ready, convert, kernel_holds, basis_holds = State.cache[key]
        except (KeyError, TypeError):
            function = None
        if function is None or not (kernel_holds() and basis_holds()):
            function, ready, convert = self._decide(args, keywords, kernel, device)
        result = function(*args, **keywords)
        return result if type(result) in ready else convert(result)

    def check(self, *, timeout: float = 30.0) -> None:
        """Run every candidate at the ends of each range and on sizes that no block divides.

        The coarsest type among the arguments and results sets `rtol`: 3e-2 for bfloat16, 5e-3 for float16, 1e-4 for
        float32 and 1e-10 for float64. Integers and booleans must be equal, or within `atol`. Each element is judged by
        itself, so a mask's fill of -1e9 hides no error beside it. It may be off by the sum of these:

        - `rtol` times its own size, for rounding.
        - As far as the reference's element moves when the inputs move by `rtol`, for terms that cancel. A jump does not
          count if the input holds only multiples of 1/256, as a mask or a set of ties does.
        - `rtol` times the lower quartile of the result's different sizes, for results near zero. This is at most
          `rtol`, unless no input is a float.
        - `atol`, for a method whose errors follow the largest elements, such as an FFT of a loud signal.

        Unless you give `rtol`, an element also passes within 16 times the reference's own rounding. That is found by
        running the reference in a wider type, and counts only if its answer moves by less than 1/32 in all.

        At each size a candidate is called twice on what `inputs` made, and then on fresh values in the same arrays, and
        its first result is read again. That catches a workspace that is not cleared, a remembered answer, an ignored
        argument and a reused buffer. Meanwhile new memory from glibc or CuPy is full of rubbish; with another C
        library, only blocks of the arguments' and the results' sizes are. A written argument that the reference never
        reads also starts full of NaN or of the largest integer, and one of zeros that it adds to also starts with ones.

        The fresh values come from a second call of `inputs`, if that gives others. Otherwise each array is scaled,
        reversed, or bent between its extremes, and a candidate need be right after only one of the three. So it may
        rely on an array being sorted, triangular or normalised; if it relies on more, leave `inputs` unseeded. A mapped
        file and a broadcast or read-only view keep their values. Have `inputs` make any large or special values.

        Args:
            timeout: A call that takes so many seconds has hung.

        Raises:
            WrongAnswerError: Names each that is wrong, writes to an argument that it may not, raises, crashes or hangs.

        Example:
            softmax.check()
        """
        sizes = self._definition.sizes
        findings = Findings(sizes, Journal())
        with contextlib.closing(Runner(self._definition, Pace(None, positive("timeout", timeout)))) as runner:
            for point in sizes.awkward():
                runner.run(point, findings)
        if findings.failures:
            raise WrongAnswerError("\n".join(f"{self.name}: {reason}" for reason in findings.failures.values()))
        findings.need_trials(self.name)
        for kernel in self.kernels:
            if all(kernel.name in trial.rejected for trial in findings.trials):
                reason = findings.trials[0].rejected[kernel.name]
                warnings.warn(f"{kernel.name} was not checked, as it ran on no size: {reason}", TuningWarning, 2)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a module that needs no perflab. Its `choose` takes this call's arguments, and names a candidate.

        Args:
            path: A file there is replaced only if it is an export that nobody has edited.

        Example:
            softmax.export("choose_softmax.py")
        """
        if not ((tuned := stored_tuning(self)) and tuned.checked):
            raise InputError(f"{self.name} has no tuning to export, or it has lapsed; call its tune() first")
        lapsed = tuned.lapsed(self.kernels, self.libraries())
        for note in lapse_notes(self.name, lapsed):
            warnings.warn(f"Left out of the export. {note}", TuningWarning, 2)
        fit = [variant for variant in self._definition.variants if variant.name not in (*lapsed, *tuned.failures)]
        export_choice(Path(path), self.name, self._writes, fit, tuned)

    @property
    def basis(self) -> str:
        return self._basis.digest

    def libraries(self) -> dict[str, Libraries]:
        """Each candidate's. The reference's include those of `inputs`."""
        snapshots, found = {kernel.name: kernel.code for kernel in self.kernels} | {REFERENCE: self._basis}, {}
        for snapshot in snapshots.values():
            reached, libraries = self._found.get(snapshot, (None, {}))
            if reached is not snapshot.reached:
                reached, libraries = snapshot.reached, libraries_of(snapshot.reached)
            found[snapshot] = reached, libraries
        self._found = found
        return {name: found[snapshot][1] for name, snapshot in snapshots.items()}

    def problems_at(self, sizes: Mapping[str, Any] | None) -> dict[str, Problem]:
        own = self._definition.sizes
        asked = own if sizes is None else Sizes(sizes)
        if unknown := [name for name in asked.axes if name not in own.axes]:
            raise InputError(f"{unknown[0]!r} is not a size of {self.name}; those are {', '.join(own.axes)}")
        problems: dict[str, Problem] = {}
        for point in own.ladders() if sizes is None else asked.grid():
            values = own.values(own.middle) | asked.values(point)
            if self._definition.problem_at(values):
                problems[spelled(own.middle | point)] = AtSizes(self.name, values, own.middle | point)
        if not problems:
            raise InputError(f"{self.name}: inputs returned None for every size of the benchmark")
        return problems

    def example(self, problem: Problem, place: object) -> Example:
        if not (example := self._definition.example_at(cast(AtSizes, problem).values)):
            raise InputError(f"{self.name}: inputs returned None for {problem.to_dict()}, and not on an earlier call")
        return example

    def __perflab_plan__(self, /, *args: Any, kernel: Any = None, device: Any = None, **keywords: Any) -> Plan:
        if not (isinstance(kernel, str | None) and isinstance(device, str | None)):
            raise ArgumentKindError(f"kernel and device are names or None, got kernel={kernel!r} and device={device!r}")
        return plan_for(self._definition.problem(args, keywords), kernel, device, operation=self)

    def __repr__(self) -> str:
        return f"<operation {self.name}, with the candidates {', '.join(kernel.name for kernel in self.kernels)}>"

    def __reduce__(self) -> Any:
        """By name if it can be imported. Otherwise in two steps, since a candidate may call it."""
        home = sys.modules.get(self.__module__) if self.__module__ != "__main__" else None
        if getattr(home, getattr(self, "__qualname__", ""), None) is self:
            return self.__qualname__
        return object.__new__, (type(self),), self._definition

    def __setstate__(self, definition: Definition) -> None:
        UserOperation.__init__(self, definition)

    def _subject(self, workload: Any, device: str | None) -> Definition:
        if workload is not None or device is not None:
            raise InputError(f"workload and device are for perflab's operations: {self.name} is tuned over its sizes")
        return self._definition

    def _replace(self, name: str, added: Sequence[Variant], dtypes: Sequence[str]) -> None:
        sizes, arguments = self._definition.sizes.axes, signature_of(self.function).parameters
        for variant in added[:1]:
            _check_columns(list(variant.parameters), (*RESERVED, *sizes, *arguments))
            for helper in filter(None, (variant.rejects, variant.work)):
                if misread := [each for each in signature_of(helper).parameters if each in sizes.keys() - arguments]:
                    raise InputError(f"rejects and work take the arguments of {self.name}, and {misread[0]} is a size")
        kept = [variant for variant in self._definition.variants if plain_name(variant.name) != name]
        self._definition = replace(self._definition, variants=(*kept, *added))
        self.replace_kernels(name, map(_kernel, added))
        self._renew_keys(self._keyed_for)

    def _renew_keys(self, tuned: Tuned | None) -> None:
        """Which scalars may share a plan depends on the tuning and on the candidates."""
        models = tuned.models.values() if tuned else ()
        equal = {name for model in models for pair in model["equals"].items() if pair[0] != pair[1] for name in pair}
        has_equal_scalars = any(".shape[" not in name for name in equal)
        floats_matter = has_equal_scalars or any(v.rejects or v.work for v in self._definition.variants)
        self._scalar_key = ScalarKeys(tuned.checked if tuned else {}, floats_matter).key
        self._keyed_for = tuned
        # It leads the key of each cached call, so a new one forgets them all.
        self._edition = object()

    def _decide(
        self, args: tuple[Any, ...], keywords: Mapping[str, Any], kernel: str | None, device: str | None
    ) -> Converting:
        plan = self.__perflab_plan__(*args, kernel=kernel, device=device, **keywords)
        for note in plan.notes if kernel is None else ():
            warnings.warn(note, TuningWarning, stacklevel=3)
        if (tuned := stored_tuning(self)) is not self._keyed_for:
            self._renew_keys(tuned)
        run = cast(Converting, plan[plan.chosen].build().run)
        if tuned and tuned.returns_none and plan.chosen != REFERENCE:
            kind, _ = describe(cast(Problem, plan.problem).arguments)
            # A candidate may return what it wrote, and the caller should not see which one ran.
            run = Converting(run.function, frozenset({NoneType}), lambda _: None) if kind in tuned.returns_none else run
        code = next(each.code for each in self.kernels if each.name == plan.chosen)
        State.cache.keep(self._key(args, keywords, kernel, device), (*run, code.holds, self._basis.holds))
        return run

    def _key(
        self, args: tuple[Any, ...], keywords: Mapping[str, Any], kernel: str | None, device: str | None
    ) -> tuple[Any, ...]:
        """All that a plan may depend on."""
        key: tuple[Any, ...] = self._edition, kernel, device
        if self._writes and not _are_apart((*args, *keywords.values())):
            key += (*hazards(self._definition.problem(args, keywords).arguments, self._writes).items(),)
        if keywords:
            key, args = (*key, *keywords), (*args, *keywords.values())
        for value in args:
            if type(value) is ndarray and value.ndim:
                key += value.shape, value.strides, value.dtype
            else:
                key += (self._key_of(value, kernel is not None),)
        return key

    def _key_of(self, value: Any, is_named: bool) -> object:
        kind = type(value)
        if kind is float or kind is int:
            return self._scalar_key(value, is_named)
        if kind is str or kind is bool or value is None:
            return kind, value
        if isinstance(value, tuple):
            return tuple(self._key_of(item, is_named) for item in value)
        if is_tensor(value) and value.dim():
            return value.shape, value.stride(), value.dtype, value.device, needs_derivative(value)
        is_scalar = isinstance(value, generic) or (is_array(value) and not value.shape)
        if is_scalar and type(number := value.item()) in (float, int, bool):
            return kind, value.dtype, needs_derivative(value), self._key_of(number, is_named)
        return repr((describe({"": value}), details({"": value})))


def _kernel(variant: Variant) -> Kernel:
    return replace(user_kernel(variant), code=Snapshot(*variant))


def _are_apart(values: Sequence[Any]) -> bool:
    """A quick proof that a call has no `hazards`: all its arrays are NumPy's, writable and apart."""
    arrays = [value for value in values if type(value) not in _SCALARS and not isinstance(value, generic)]
    for array in arrays:
        if type(array) is not ndarray or not array.flags.writeable:
            return False
    return not any(starmap(may_share_memory, combinations(arrays, 2)))


def _check_columns(names: Sequence[str], taken: Sequence[str]) -> None:
    if clashes := [name for name in names if name in taken]:
        raise InputError(
            f"{clashes[0]!r} cannot name a size or a parameter here, as these are taken: {', '.join(taken)}"
        )

"""perflab.operation: a user's reference and candidates, as an operation that can be checked, tuned and called."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, cast

from numpy import floating, generic, ndarray

from perflab.core.arguments import positive
from perflab.core.errors import ArgumentKindError, InputError, TuningWarning, WrongAnswerError
from perflab.core.identity import Snapshot
from perflab.core.kernel import plain_name
from perflab.core.operation import Operation
from perflab.dispatch.choice import describe
from perflab.dispatch.plan import Plan
from perflab.measure.answers import Tolerance
from perflab.measure.journal import Journal
from perflab.measure.progress import progress_bar
from perflab.measure.records import append_measurements, checked_labels, read_measurements
from perflab.runtime.foreign import Variant, signature_of, variants
from perflab.runtime.state import State
from perflab.runtime.tensors import is_tensor
from perflab.tuning.export import export_choice
from perflab.tuning.findings import Findings
from perflab.tuning.planning import plan_of
from perflab.tuning.problem import REFERENCE, Converting, UserProblem, user_kernel
from perflab.tuning.report import Tuning, conclude
from perflab.tuning.rig import Subject
from perflab.tuning.search import search_here, search_on_cluster
from perflab.tuning.sizes import Sizes
from perflab.tuning.store import Tuned, tuning_path
from perflab.tuning.trials import Pace, Runner

# Columns of the results that the figures read.
RESERVED = "seconds", "predicted_seconds", "contender", "chosen", "held_out"
_FLOATS, _SCALARS = (float, floating), (str, int, generic, type(None))


def operation(
    function: Callable[..., Any] | None = None, /, *, inputs: Callable[..., Any], sizes: Mapping[str, Any],
    name: str | None = None, rtol: float | None = None, atol: float = 0.0,
) -> Any:  # fmt: skip
    """Make the decorated function the reference of an operation, to which `.kernel` adds candidates.

    `inputs(**sizes)` makes a tuple of arguments. In `sizes`, a pair is a range and a list is its values. An element
    may be off by `rtol` of its own size plus the typical one, and by `atol`. See docs/your-operation.md.
    """
    if function is None:
        return functools.partial(operation, inputs=inputs, sizes=sizes, name=name, rtol=rtol, atol=atol)
    for what, value in {"the reference": function, "inputs": inputs}.items():
        if not callable(value):
            raise TypeError(f"{what} must be a function, got {value!r}")
    for what, number in {"rtol": 0 if rtol is None else rtol, "atol": atol}.items():
        if not (isinstance(number, Real) and 0 <= number < math.inf):
            raise InputError(f"{what} must be a number that is not negative, got {number!r}")
    space = Sizes(sizes)
    try:
        signature_of(inputs).bind(**sizes)
    except TypeError as error:
        raise InputError(f"inputs must take the sizes {', '.join(sizes)} by name, and no others: {error}") from None
    _check_columns(list(sizes), RESERVED)
    reference = Variant(REFERENCE, function, {}, None, None, "cpu")
    name = str(name or getattr(function, "__name__", "operation"))
    return UserOperation(Subject(name, inputs, space, Tolerance(rtol, atol), (reference,)))


class UserOperation(Operation):
    """Calling it runs the candidate that its tuning predicts to be fastest, or the reference until it has one."""

    def __init__(self, subject: Subject) -> None:
        function = subject.variants[0].function
        functools.update_wrapper(self, function, updated=())
        super().__init__(
            function=function,
            arrays=(),
            problem=functools.partial(UserProblem, subject.name, signature_of(function)),
            kernels=(),
            reference=lambda problem, *inputs: function(*inputs),
            call=lambda problem, inputs: functools.partial(self, *inputs),
        )
        self.name = subject.name
        self._basis = Snapshot(function, subject.inputs, tuple(subject.tolerance))
        self._snapshots: dict[str, Snapshot] = {}
        self._loaded: tuple[str, Tuned | None] = "", None
        self._define(subject)

    def __post_init__(self) -> None:
        """It stays out of the operations that `calibrate` and `doctor` go through."""

    def __call__(self, /, *args: Any, kernel: str | None = None, device: str | None = None, **keywords: Any) -> Any:
        """A user's kernel returns its result, so a repeated call has no output to allocate and goes straight to it."""
        key: tuple[Any, ...] = self._edition, kernel, device
        values = args
        if keywords:
            key, values = (*key, *keywords), (*args, *keywords.values())
        for value in values:
            if type(value) is ndarray:
                key += value.shape, value.strides, value.dtype
            else:
                key += (value if type(value) is int else self._key_of(value),)
        try:
            function, ready, convert, kernel_holds, basis_holds = State.cache[key]
        except (KeyError, TypeError):
            function = None
        if function is None or not (kernel_holds() and basis_holds()):
            function, ready, convert = self._decide(key[1:], self.problem(args, keywords), kernel, device)
        result = function(*args, **keywords)
        return result if type(result) in ready else convert(result)

    def kernel(
        self, function: Callable[..., Any] | None = None, /, *, params: Mapping[str, Sequence[Any]] | None = None,
        name: str | None = None, rejects: Callable[..., Any] | None = None, work: Callable[..., Any] | None = None,
        device: str = "cpu",
    ) -> Any:  # fmt: skip
        """Add a candidate for each setting of `params`, in place of any of that name. Returns the function as it was.

        `rejects` gives the reason that it cannot run a call, or None. `work` gives a count, or counts by name, that
        its time follows. Both take the call's arguments, and any of the parameters.
        """
        if function is None:
            return functools.partial(self.kernel, params=params, name=name, rejects=rejects, work=work, device=device)
        added = variants(function, name, params, rejects, work, device)
        if (name := plain_name(added[0].name)) == REFERENCE:
            raise InputError(f"name={name!r} is taken by the reference; give this candidate another")
        sizes, arguments = self._subject.sizes.axes, signature_of(self.function).parameters
        _check_columns(list(params or ()), (*RESERVED, *sizes, *arguments))
        for helper in filter(None, (rejects, work)):
            if misread := [each for each in signature_of(helper).parameters if each in sizes and each not in arguments]:
                raise InputError(f"rejects and work take the arguments of {self.name}, and {misread[0]} is a size")
        kept = [variant for variant in self._subject.variants if plain_name(variant.name) != name]
        self._snapshots |= {variant.name: Snapshot(*variant) for variant in added}
        self._define(self._subject._replace(variants=(*kept, *added)))
        return function

    def remove(self, name: str) -> None:
        """Take a candidate away, with all its settings."""
        known = {plain_name(variant.name) for variant in self._subject.variants[1:]}
        if name not in known:
            raise InputError(f"name={name!r} is not a candidate of {self.name}; those are {sorted(known)}")
        kept = (variant for variant in self._subject.variants if plain_name(variant.name) != name)
        self._define(self._subject._replace(variants=tuple(kept)))

    def check(self, *, timeout: float = 30.0) -> None:
        """Run every candidate at the ends of each range and on sizes that no block divides.

        `WrongAnswerError` names each that is wrong, changes an input, raises, crashes, or takes `timeout` seconds.
        """
        findings = Findings(self._subject.sizes, Journal())
        with contextlib.closing(Runner(self._subject, Pace(None, positive("timeout", timeout)))) as runner:
            for point in self._subject.sizes.awkward():
                runner.run(point, findings)
        if findings.failures:
            raise WrongAnswerError("\n".join(f"{self.name}: {reason}" for reason in findings.failures.values()))
        self._need_trials(findings)
        for kernel in self.kernels:
            if all(kernel.name in trial.rejected for trial in findings.trials):
                reason = findings.trials[0].rejected[kernel.name]
                warnings.warn(f"{kernel.name} was not checked, as it ran on no size: {reason}", TuningWarning, 2)

    def tune(
        self, seconds: float = 60.0, *, timeout: float | None = None, client: Any = None,
        out: str | os.PathLike[str] | None = None, labels: Mapping[str, Any] | None = None, progress: bool = True,
    ) -> Tuning:  # fmt: skip
        """Check and time the candidates for about `seconds`, fit the model, store it, and call by it from now on.

        A call that takes `timeout` seconds has hung. With a Dask `client` the sizes are shared among its hosts.
        The results are added to the file `out`, with a column for each of the `labels`. A tuning that was stopped
        goes on where it was.
        """
        seconds, labels = positive("seconds", seconds), checked_labels(labels)
        pace = Pace(seconds, max(seconds / 10, 3.0) if timeout is None else positive("timeout", timeout))
        if out is not None:
            # A file that cannot take the results is better found now.
            append_measurements(Path(out), [])
            read_measurements(Path(out))
        # If this is stopped, an earlier tuning stays in force.
        self._tuned()
        subject, code, basis = self._subject, self._code(), self._basis.digest
        path, settings = tuning_path(self.name, basis), repr((code, subject.sizes.awkward(), bool(client)))
        try:
            journal = Journal(path, settings)
        except OSError:
            # The cache is read-only. Storing the tuning will say so.
            journal = Journal()
        findings = Findings(subject.sizes, journal)
        if journal.resumed and progress:
            print(f"Resuming the tuning of {journal.run}, with {len(findings.trials)} sizes done", file=sys.stderr)
        search = search_on_cluster(client, subject, pace, findings) if client else search_here(subject, pace, findings)
        with (
            progress_bar(f"Tuning {self.name}, in seconds", round(seconds), progress) as advance,
            contextlib.closing(search),
        ):
            for spent in search:
                advance(spent)
            self._need_trials(findings)
            tuned, tuning = conclude(subject, findings, code, labels)
            advance(seconds + 1)
        tuned.write(path)
        self._use(basis, tuned)
        if out is not None:
            append_measurements(Path(out), tuning.measurements)
        journal.close()
        return tuning

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a module that needs no perflab. Its `choose` takes this call's arguments, and names a candidate."""
        if not (tuned := self._tuned()):
            raise InputError(f"{self.name} has no tuning to export, or has been edited since; call its tune() first")
        code = self._code()
        if lapsed := [name for name in code if tuned.code.get(name) != code[name]]:
            warnings.warn(f"Left out, as edited or added since the tuning: {', '.join(lapsed)}", TuningWarning, 2)
        fit = [variant for variant in self._subject.variants if variant.name not in (*lapsed, *tuned.failures)]
        export_choice(Path(path), self.name, fit, tuned)

    def __perflab_plan__(self, /, *args: Any, kernel: Any = None, device: Any = None, **keywords: Any) -> Plan:
        return self._plan(self.problem(args, keywords), kernel, device)

    def __repr__(self) -> str:
        return f"<operation {self.name}, with the candidates {', '.join(kernel.name for kernel in self.kernels)}>"

    def __reduce__(self) -> Any:
        """By name if it can be imported. Otherwise in two steps, since a candidate may call it."""
        home = sys.modules.get(self.__module__) if self.__module__ != "__main__" else None
        if getattr(home, getattr(self, "__qualname__", ""), None) is self:
            return self.__qualname__
        return object.__new__, (type(self),), self._subject

    def __setstate__(self, subject: Subject) -> None:
        UserOperation.__init__(self, subject)

    def _define(self, subject: Subject) -> None:
        self._subject, self.kernels = subject, tuple(map(user_kernel, subject.variants))
        self._snapshots = {v.name: self._snapshots.get(v.name) or Snapshot(*v) for v in subject.variants}
        # A float that changes with each call, such as a learning rate, must not make each call a new one.
        models = self._loaded[1].models.values() if self._loaded[1] else ()
        has_scalar_axis = any(".shape[" not in axis for model in models for axis in model["axes"])
        self._floats_matter = has_scalar_axis or any(v.rejects or v.work for v in subject.variants)
        # It leads the key of each cached call, so a new one forgets them all.
        self._edition = object()

    def _code(self) -> dict[str, str]:
        return {name: snapshot.digest for name, snapshot in self._snapshots.items()}

    def _use(self, basis: str, tuned: Tuned | None) -> None:
        self._loaded = basis, tuned
        self._define(self._subject)

    def _tuned(self) -> Tuned | None:
        if self._loaded[0] != (basis := self._basis.digest):
            self._use(basis, Tuned.read(tuning_path(self.name, basis)))
        return self._loaded[1]

    def _plan(self, problem: Any, kernel: Any, device: Any) -> Plan:
        if not (isinstance(kernel, str | None) and isinstance(device, str | None)):
            raise ArgumentKindError(f"kernel and device are names or None, got kernel={kernel!r} and device={device!r}")
        tuned = self._tuned()
        return plan_of(problem, self.kernels, self._code(), tuned, kernel, device)

    def _decide(self, key: tuple[Any, ...], problem: Any, kernel: str | None, device: str | None) -> Converting:
        plan = self._plan(problem, kernel, device)
        for note in plan.notes if kernel is None else ():
            warnings.warn(note, TuningWarning, stacklevel=3)
        run = cast(Converting, plan[plan.chosen].build().run)
        State.cache.keep((self._edition, *key), (*run, self._snapshots[plan.chosen].holds, self._basis.holds))
        return run

    def _key_of(self, value: Any) -> object:
        """All that a plan may depend on."""
        if isinstance(value, _FLOATS):
            return (float, value) if self._floats_matter else float
        if isinstance(value, _SCALARS):
            return type(value), value
        if isinstance(value, tuple):
            return tuple(map(self._key_of, value))
        if is_tensor(value) and value.dim():
            return value.shape, value.stride(), value.dtype, value.device
        return repr(describe({"": value}))

    def _need_trials(self, findings: Findings) -> None:
        if not findings.trials:
            raise InputError(f"{self.name}: inputs returned None for every size, and must return a tuple of arguments")


def _check_columns(names: Sequence[str], taken: Sequence[str]) -> None:
    if clashes := [name for name in names if name in taken]:
        raise InputError(
            f"{clashes[0]!r} cannot name a size or a parameter here, as these are taken: {', '.join(taken)}"
        )

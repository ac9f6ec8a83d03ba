"""perflab.operation: a user's reference and candidates, as an operation that can be checked, tuned and called."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, cast

from numpy import generic, ndarray

from perflab.core.arguments import positive
from perflab.core.errors import ArgumentKindError, InputError, TuningWarning, WrongAnswerError
from perflab.core.identity import Reached, Snapshot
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
from perflab.tuning.coverage import details
from perflab.tuning.export import export_choice
from perflab.tuning.findings import Findings
from perflab.tuning.fingerprints import changed
from perflab.tuning.libraries import Libraries, differences, libraries_of
from perflab.tuning.planning import lapse_notes, plan_of
from perflab.tuning.problem import REFERENCE, Converting, UserProblem, is_array, user_kernel
from perflab.tuning.regions import ScalarKeys
from perflab.tuning.report import Tuning, conclude
from perflab.tuning.rig import Subject
from perflab.tuning.search import search_here, search_on_cluster
from perflab.tuning.sizes import Sizes
from perflab.tuning.store import Tuned, add_results, sole_journal, tuning_path
from perflab.tuning.trials import Pace, Runner

# Columns of the results that the figures read.
RESERVED = "seconds", "predicted_seconds", "contender", "chosen", "held_out"


def operation(
    function: Callable[..., Any] | None = None, /, *, inputs: Callable[..., Any], sizes: Mapping[str, Any],
    name: str | None = None, rtol: float | None = None, atol: float = 0.0,
) -> Any:  # fmt: skip
    """Make the decorated function the reference of an operation, to which `.kernel` adds candidates.

    `inputs(**sizes)` makes a tuple of arguments. In `sizes`, a pair is a range and a list is its values. An element
    may be off by `rtol` of its own size, by `atol`, and by the rounding that docs/your-operation.md describes.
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
        self._found: dict[Snapshot, tuple[Reached, Libraries]] = {}
        self._loaded: tuple[str, Tuned | None] = "", None
        self._define(subject)

    def __post_init__(self) -> None:
        """It stays out of the operations that `calibrate` and `doctor` go through."""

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
        goes on where it was, and one that is still running refuses a second.
        """
        seconds, labels = positive("seconds", seconds), checked_labels(labels)
        pace = Pace(seconds, max(seconds / 10, 3.0) if timeout is None else positive("timeout", timeout))
        if out is not None:
            # A file that cannot take the results is better found now.
            append_measurements(Path(out), [])
            read_measurements(Path(out))
        # If this is stopped, an earlier tuning stays in force.
        self._tuned()
        subject, code, libraries, basis = self._subject, self._code(), self._libraries(), self._basis.digest
        path = tuning_path(self.name, basis)
        with sole_journal(path, repr((code, libraries, subject.sizes.awkward(), bool(client)))) as journal:
            findings = Findings(subject.sizes, journal)
            if journal.resumed and progress:
                print(f"Resuming the tuning of {journal.run}, with {len(findings.trials)} sizes done", file=sys.stderr)
            search = (
                search_on_cluster(client, subject, pace, findings) if client else search_here(subject, pace, findings)
            )
            with (
                progress_bar(f"Tuning {self.name}, in seconds", round(seconds), progress) as advance,
                contextlib.closing(search),
            ):
                for spent in search:
                    advance(spent)
                self._need_trials(findings)
                tuned, tuning = conclude(subject, findings, code, labels)
                advance(seconds + 1)
            self._use(basis, tuned := replace(tuned, libraries=libraries))
            tuned.write(path)
            if out is not None:
                add_results(Path(out), tuning.measurements)
        return tuning

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a module that needs no perflab. Its `choose` takes this call's arguments, and names a candidate.

        A file at `path` is replaced only if it is an export that nobody has edited.
        """
        if not ((tuned := self._tuned()) and tuned.checked):
            raise InputError(f"{self.name} has no tuning to export, or it has lapsed; call its tune() first")
        lapsed = self._lapsed(tuned)
        for note in lapse_notes(self.name, lapsed):
            warnings.warn(f"Left out of the export. {note}", TuningWarning, 2)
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
        tuned = self._loaded[1]
        models = tuned.models.values() if tuned else ()
        equal = {name for model in models for pair in model["equals"].items() if pair[0] != pair[1] for name in pair}
        has_equal_scalars = any(".shape[" not in name for name in equal)
        floats_matter = has_equal_scalars or any(v.rejects or v.work for v in subject.variants)
        self._scalar_key = ScalarKeys(tuned.checked if tuned else {}, floats_matter).key
        # It leads the key of each cached call, so a new one forgets them all.
        self._edition = object()

    def _code(self) -> dict[str, str]:
        return {name: snapshot.digest for name, snapshot in self._snapshots.items()}

    def _libraries(self) -> dict[str, Libraries]:
        """Each candidate's. The reference's include those of `inputs`."""
        snapshots, found = {**self._snapshots, REFERENCE: self._basis}, {}
        for snapshot in snapshots.values():
            reached, libraries = self._found.get(snapshot, (None, {}))
            if reached is not snapshot.reached:
                reached, libraries = snapshot.reached, libraries_of(snapshot.reached)
            found[snapshot] = reached, libraries
        self._found = found
        return {name: found[snapshot][1] for name, snapshot in snapshots.items()}

    def _lapsed(self, tuned: Tuned) -> dict[str, str]:
        """Why the tuning no longer holds for each of some candidates. They were all checked against the reference."""
        code, libraries = self._code(), self._libraries() if tuned.libraries else {}
        rebuilt = {name: differences(tuned.libraries.get(name, {}), now) for name, now in libraries.items()}
        shared, lapsed = rebuilt.get(REFERENCE) or changed(tuned.loaded), {}
        for name in code:
            if tuned.code.get(name) != code[name]:
                lapsed[name] = "Edited or added"
            elif name != REFERENCE and (others := shared or rebuilt.get(name)):
                lapsed[name] = f"Using another build of {min(others, key=len).partition(' ')[2]}"
        return lapsed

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
        return plan_of(problem, self.kernels, tuned, self._lapsed(tuned) if tuned else {}, kernel, device)

    def _decide(
        self, args: tuple[Any, ...], keywords: Mapping[str, Any], kernel: str | None, device: str | None
    ) -> Converting:
        plan = self._plan(self.problem(args, keywords), kernel, device)
        for note in plan.notes if kernel is None else ():
            warnings.warn(note, TuningWarning, stacklevel=3)
        run = cast(Converting, plan[plan.chosen].build().run)
        # Planning may have loaded the tuning, on which the key depends.
        key = self._key(args, keywords, kernel, device)
        State.cache.keep(key, (*run, self._snapshots[plan.chosen].holds, self._basis.holds))
        return run

    def _key(
        self, args: tuple[Any, ...], keywords: Mapping[str, Any], kernel: str | None, device: str | None
    ) -> tuple[Any, ...]:
        """All that a plan may depend on."""
        key: tuple[Any, ...] = self._edition, kernel, device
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
            return value.shape, value.stride(), value.dtype, value.device
        is_scalar = isinstance(value, generic) or (is_array(value) and not value.shape)
        if is_scalar and type(number := value.item()) in (float, int, bool):
            return kind, value.dtype, self._key_of(number, is_named)
        return repr((describe({"": value}), details({"": value})))

    def _need_trials(self, findings: Findings) -> None:
        if not findings.trials:
            raise InputError(f"{self.name}: inputs returned None for every size, and must return a tuple of arguments")


def _check_columns(names: Sequence[str], taken: Sequence[str]) -> None:
    if clashes := [name for name in names if name in taken]:
        raise InputError(
            f"{clashes[0]!r} cannot name a size or a parameter here, as these are taken: {', '.join(taken)}"
        )

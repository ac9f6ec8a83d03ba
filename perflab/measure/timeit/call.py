"""The public call, and the checks of its arguments."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from perflab.core.errors import ArgumentKindError, InputError
from perflab.core.example import Tolerance
from perflab.measure.records import new_run
from perflab.measure.reporting import report_samples
from perflab.measure.spoiling import FILLS
from perflab.measure.timeit.case import Case, Function
from perflab.measure.timeit.outcome import OWN_COLUMNS, Timed, Timing
from perflab.measure.timeit.sampling import sample_in_turns
from perflab.measure.timing import EFFORTS, Effort, in_batches
from perflab.runtime.foreign import listed, signature_of

# The most cases that are timed together, and in all.
BATCH_CASES, MAX_CASES = 64, 10_000


def timeit(
    contenders: Function | Sequence[Function] | Mapping[str, Function],
    /,
    *arguments: object,
    inputs: Callable[..., object] | None = None,
    sizes: Mapping[str, Sequence[Any]] | None = None,
    reference: Function | None = None,
    check: bool = True,
    rtol: float | None = None,
    atol: float = 0.0,
    effort: str | Effort = "standard",
) -> Timing:
    """Check that some functions give one answer, and time them in turns, with compiling left out.

    Each call gets the arguments as they were given, whatever an earlier call wrote. The caller's own are not changed.
    A copy of an array or a tensor keeps its strides. NumPy and CuPy arrays keep their alignment, and views of one array
    still overlap. Any other argument must pickle, or be one of Numba's typed containers. A callable, such as a torch
    module, is passed as it is. Neither that nor what a function closes over is put back.

    Each contender is checked before it is timed and again afterwards, with new memory full of rubbish. It must return
    what the reference returns, and agree on any argument that both write. If the reference returns None, only what it
    writes counts. If it returns the argument that it wrote, a contender may do either. Where an `out` already holds the
    answer, the check is repeated with other values in it. Containers, DataFrames and sparse arrays are compared part by
    part. A list or a tensor may stand for an array, and one type of number for another.

    Args:
        contenders: A function, a list of functions, or a dict of them by name. Speed-ups are over the first.
        *arguments: What each function is called with.
        inputs: In place of `arguments`, a function that takes the sizes as keywords and gives a tuple of arguments,
            one argument, or None to skip those sizes.
        sizes: A list of values for each keyword of `inputs`. Every combination is timed.
        reference: A function that gives the right answer, and is not timed. By default the first contender gives it.
        check: False times functions whose answers are meant to differ.
        rtol: The error allowed in an element, as a share of its size. The default suits the arrays' types.
        atol: A further error allowed in every element.
        effort: "quick", "standard" or "thorough", which take 3, 12 or 24 rounds.

    Returns:
        A `Timing`, which shows as a table, and has `.results` and `.plot()`.

    Raises:
        WrongAnswerError: A contender's answer is not the reference's.

    Example:
        >>> x = np.random.default_rng(0).random(100_000)
        >>> timing = perflab.timeit({"power": lambda x: x**3, "product": lambda x: x * x * x}, x)
        >>> timing.results.speedup.iloc[0]
        np.float64(1.0)
    """
    functions, tolerance = _named(contenders), Tolerance(rtol, atol).checked()
    if not isinstance(effort, Effort):
        if not (isinstance(effort, str) and effort in EFFORTS):
            raise InputError(f"effort must be one of {', '.join(EFFORTS)}, got {effort!r}")
        effort = EFFORTS[effort]
    if reference is not None:
        _require_function("reference", reference)
        if not check:
            raise InputError("reference would be ignored, since check is False")
    elif check and len(functions) > 1:
        reference = next(iter(functions.values()))

    run, timed, notes = new_run(), list[Timed](), list[str]()
    cases = (Case(given, point, reference, tolerance) for point, given in _argument_sets(arguments, inputs, sizes))
    for batch in in_batches(cases, BATCH_CASES, lambda case: case.arguments.nbytes):
        for case, (name, function) in product(batch, functions.items()):
            case.check(name, function, FILLS[0])
        samplers = sample_in_turns(functions, batch, effort)
        # A function may be right only at first, as when it adds to what it kept from the call before.
        for case, (name, function) in product(batch, functions.items()):
            case.check(name, function, FILLS[1], is_repeat=True)
        timed += [Timed(each.name, each.case.sizes, each.rounds) for each in samplers]
        notes += [note for case in batch for note in case.notes]
        if any(case.uses_gpu for case in batch):
            notes.append("The work was on a GPU, and the times include waiting for it.")
    if not timed:
        raise InputError("inputs gave None for every size, so there is nothing to time")
    timing = Timing(run, timed, list(dict.fromkeys(notes)))
    report_samples(timing.measurements())
    return timing


def check_function(
    name: str, function: Function, *arguments: object, reference: Function, rtol: float | None = None
) -> None:
    """The check of `timeit` alone, for an experiment that leaves out a contender that fails it."""
    Case(arguments, {}, reference, Tolerance(rtol)).check(name, function, FILLS[0])


def _named(contenders: object) -> dict[str, Function]:
    if isinstance(contenders, Mapping):
        names, functions = list(map(str, contenders)), list(contenders.values())
    elif isinstance(contenders, list | tuple) or callable(contenders):
        functions = list(contenders) if isinstance(contenders, list | tuple) else [contenders]
        names = list(map(_name_of, functions))
    else:
        raise ArgumentKindError(
            f"timeit takes a function, or a list or a dict of functions, got {contenders!r:.60}. "
            "Write timeit(f, x), and not timeit(f(x))"
        )
    if not functions:
        raise InputError("timeit needs at least one function")
    counts, named = Counter(names), {}
    for number, (name, function) in enumerate(zip(names, functions, strict=True), start=1):
        _require_function(f"contender {number}", function)
        while counts[name] > 1 or name in named:
            name = f"{name} #{number}"
        named[name] = function
    return named


def _name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _require_function(what: str, value: object) -> None:
    if not callable(value):
        raise ArgumentKindError(f"{what} must be a function, got {value!r:.60}")


def _argument_sets(
    arguments: Sequence[object], inputs: Callable[..., object] | None, sizes: Mapping[str, Sequence[Any]] | None
) -> Iterator[tuple[dict[str, Any], Sequence[object]]]:
    """Each combination of sizes, as it stands in the results, with its arguments. They are made one at a time."""
    if inputs is None:
        if sizes is not None:
            raise InputError("sizes needs inputs, a function that makes the arguments for each size")
        yield {}, arguments
        return
    _require_function("inputs", inputs)
    if arguments:
        raise InputError("give either the arguments or inputs, which makes them, and not both")
    axes = _axes({} if sizes is None else sizes)
    try:
        signature_of(inputs).bind(**axes)
    except TypeError as error:
        raise InputError(f"inputs must take the names in sizes, {list(axes)}, as keywords: {error}") from None
    for labels in product(*axes.values()):
        point = dict(zip(axes, labels, strict=True))
        given = inputs(**{name: axes[name][label] for name, label in point.items()})
        if given is not None:
            yield point, given if isinstance(given, tuple) else (given,)


def _axes(sizes: object) -> dict[str, dict[Any, Any]]:
    """For each size, its values by their labels."""
    if not (isinstance(sizes, Mapping) and all(isinstance(name, str) for name in sizes)):
        raise InputError(f"sizes must map names to lists of values, got {sizes!r}")
    if taken := [name for name in sizes if name in OWN_COLUMNS]:
        raise InputError(f"a size cannot be named {taken[0]!r}, which is a column of the results")
    axes = {name: listed(f"sizes[{name!r}]", values) for name, values in sizes.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_CASES:
        raise InputError(f"sizes has {count:,} combinations, and the limit is {MAX_CASES:,}")
    return axes

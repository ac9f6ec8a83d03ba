"""Prices an operation's candidates from the shapes of a call's arguments. It needs only the standard library.

A time is a sum of counts times rates, corrected by a factor that is interpolated between the measured sizes.
"""

import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

# What was fitted for one kind of arguments.
Model = Mapping[str, Any]
# A length counts as aligned to at most 2 to this power.
MAX_ALIGNMENT = 8


def describe(arguments: Mapping[str, Any]) -> tuple[str, dict[str, float]]:
    """The kind of a call (types, ranks, layouts and flags), and its numbers (lengths and numeric scalars)."""
    kinds, found = [], dict[str, float]()
    for name, value in flattened(arguments):
        if getattr(value, "shape", ()):
            library, device = type(value).__module__.partition(".")[0], str(getattr(value, "device", "cpu"))
            is_plain = library == "numpy" and type(value).__name__ in ("ndarray", "memmap")
            place = "" if is_plain else f" {library} {type(value).__name__} on {device}"
            kinds.append(f"{name}: {len(value.shape)}-d {getattr(value, 'dtype', '')} {_layout(value)}{place}")
            found |= {f"{name}.shape[{axis}]": int(length) for axis, length in enumerate(value.shape)}
            continue
        value = value.item() if hasattr(value, "item") and not isinstance(value, type) else value
        if isinstance(value, numbers.Number) and not isinstance(value, bool):
            kinds.append(f"{name}: a number")
            found[name] = value if isinstance(value, int | float) else float(abs(value))  # type: ignore[arg-type]
        elif isinstance(value, bool | str | type | None) or hasattr(value, "itemsize"):
            kinds.append(f"{name}: {getattr(value, '__name__', value)}")
        else:
            kinds.append(f"{name}: {type(value).__name__}")
            found |= {f"len({name})": len(value)} if isinstance(value, bytes) else {}
    return ", ".join(kinds), {name: value for name, value in found.items() if abs(value) < math.inf}


def flattened(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        if isinstance(value, tuple | list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from flattened({f"{name}[{place}]": item for place, item in items})
        else:
            yield name, value


def _layout(array: Any) -> str:
    """A candidate that was checked on rows without gaps may misread any other array."""
    if hasattr(array, "is_contiguous"):
        return "contiguous" if array.is_contiguous() else "strided"
    return "contiguous" if not hasattr(array, "strides") or array.flags.c_contiguous else "strided"


def ask(helper: Callable[..., Any], arguments: Mapping[str, Any], parameters: Mapping[str, Any]) -> Any:
    """Calls a candidate's `rejects` or `work`, with as many of the arguments and parameters as it takes."""
    wanted = inspect.signature(helper).parameters
    kinds = [each.kind for name, each in wanted.items() if name not in parameters]
    named = {n: value for n, value in parameters.items() if n in wanted or inspect.Parameter.VAR_KEYWORD in kinds}
    if all(name in arguments or name in named for name in wanted) and inspect.Parameter.VAR_POSITIONAL not in kinds:
        return helper(**{name: arguments[name] for name in wanted if name in arguments}, **named)
    places = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
    return helper(*list(arguments.values())[: None if inspect.Parameter.VAR_POSITIONAL in kinds else places], **named)


def as_counts(work: Any) -> dict[str, float]:
    """From what a candidate's `work` returns: a count, or several by name."""
    counts = {
        str(term): float(count) for term, count in (work if isinstance(work, Mapping) else {"work": work}).items()
    }
    if not all(0 <= count < math.inf for count in counts.values()):
        raise ValueError(f"work must give counts that are finite and not negative, got {work!r}")
    return counts


def outside(model: Model, found: Mapping[str, float]) -> list[str]:
    """What a call has beyond the tuned ranges. A tuning on square matrices does not cover oblong ones."""
    unequal = [
        f"{name} is not equal to {axis}" for name, axis in model["equals"].items() if found.get(name) != found.get(axis)
    ]
    return unequal + [
        f"{model['names'].get(name, name)} is {'below' if found[name] < low else 'above'} {low:g} to {high:g}"
        for name, (low, high) in model["ranges"].items()
        if name in found and not low <= found[name] <= high
    ]


def clamped(model: Model, found: Mapping[str, float]) -> list[float]:
    """The call's place along each axis. Beyond a range, the choice is that of its end."""
    ranges = [(name, *model["ranges"][name]) for name in model["axes"]]
    return [min(max(found.get(name, high), low), high) for name, low, high in ranges]


def products(model: Model, place: Sequence[float]) -> dict[str, float]:
    """The counts of a candidate that gives none of its own."""
    return {
        term: math.prod(abs(v) ** power for v, power in zip(place, powers, strict=True))
        for term, powers in model["terms"].items()
    }


def coordinates(model: Model, place: Sequence[float]) -> list[float]:
    """Two for each axis: its magnitude, and how well powers of two divide it."""
    result = []
    for name, value in zip(model["axes"], place, strict=True):
        whole = int(value) | 1 << MAX_ALIGNMENT
        result += [math.log(value) if model["ranges"][name][0] > 0 else math.asinh(value), math.log2(whole & -whole)]
    return result


def prices(
    model: Model, found: Mapping[str, float], work: Mapping[str, Mapping[str, float]]
) -> dict[str, dict[str, float]]:
    """Seconds by term, for each candidate in `work` that was measured. `work` has its own counts, if it has any."""
    place = clamped(model, found)
    point = [scale * value for scale, value in zip(model["scales"], coordinates(model, place), strict=True)]
    nearness = [math.exp(-math.dist(point, centre)) for centre in model["centres"]]
    growth = math.prod(max(found.get(name, 0) / at, 1) for name, at in zip(model["axes"], place, strict=True) if at > 0)
    usual, result = products(model, place), {}
    for name, own in work.items():
        if fitted := model["candidates"].get(name):
            factor = math.exp(sum(near * weight for near, weight in zip(nearness, fitted["weights"], strict=True)))
            counts = {"call": 1, **own} if own else {term: count * growth for term, count in usual.items()}
            result[name] = {term: factor * rate * counts.get(term, 0) for term, rate in fitted["rates"].items()}
    return result

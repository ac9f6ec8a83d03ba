"""Says whether a call lies among those that a candidate was checked on. It needs only the standard library."""

import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from perflab.dispatch.choice import flattened

# Calls of one kind that some `candidates` were checked on:
# - `values` lists what each fact was, and `ranges` has [least, most, step] for those that were swept instead.
# - `largest` has the calls that no other exceeded in every whole number.
# - `relations` has the range of the difference and of the ratio between two whole numbers.
Region = Mapping[str, Any]


def details(arguments: Mapping[str, Any], writes: Collection[str] = ()) -> dict[str, str]:
    """What a call's kind and numbers leave out: how its arrays lie in memory, and the value of other scalars."""
    found = hazards(arguments, writes)
    for name, value in flattened(arguments):
        if needs_derivative(value):
            found[f"the derivative of {name}"] = "needed"
        if getattr(value, "shape", ()):
            if order := _memory_order(value):
                found[f"the memory order of {name}"] = order
            continue
        value = value.item() if hasattr(value, "item") and not isinstance(value, type) else value
        if isinstance(value, str | bytes | int | None) or (isinstance(value, float) and abs(value) < float("inf")):
            continue
        is_named = "<" not in getattr(value, "__qualname__", "<") and not hasattr(value, "__self__")
        found[name] = f"{getattr(value, '__module__', '')}.{value.__qualname__}" if is_named else repr(value)
    return found


def needs_derivative(value: Any) -> bool:
    """Whether torch is differentiating it. A check of values does not show that a candidate keeps that."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    if (value.requires_grad and torch.is_grad_enabled()) or torch._C._functorch.is_functorch_wrapped_tensor(value):
        return True
    return bool(torch.autograd.forward_ad._current_level >= 0)


def hazards(arguments: Mapping[str, Any], writes: Collection[str]) -> dict[str, str]:
    """The order of a candidate's reads and writes matters if an argument that it `writes` overlaps another.

    And compiled code may write to a read-only array, which the reference would refuse.
    """
    found = {}
    for name, value in flattened({name: arguments[name] for name in writes}):
        if not getattr(getattr(value, "flags", None), "writeable", True):
            found[f"the access to {name}"] = "read-only"
        for other_name, other in flattened(arguments):
            if other_name != name and overlap(value, other):
                offset = _addresses(other).start - _addresses(value).start
                found[f"the overlap of {name} with {other_name}"] = f"from byte {offset}"
    return found


def overlap(first: Any, second: Any) -> bool:
    """Whether two values are arrays whose ranges of addresses meet."""
    spans = _addresses(first), _addresses(second)
    return max(span.start for span in spans) < min(span.stop for span in spans)


def _addresses(array: Any) -> range:
    """From the lowest byte of a NumPy, CuPy or torch array to its highest. It is empty for any other value."""
    if hasattr(array, "data_ptr"):
        start, itemsize = array.data_ptr(), array.element_size()
        strides = [step * itemsize for step in array.stride()]
    elif hasattr(array, "ctypes"):
        start, itemsize, strides = array.ctypes.data, array.itemsize, array.strides
    elif hasattr(array, "strides") and hasattr(getattr(array, "data", None), "ptr"):
        start, itemsize, strides = array.data.ptr, array.itemsize, array.strides
    else:
        return range(0)
    if 0 in array.shape:
        return range(0)
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, strides, strict=True)]
    lowest = start + sum(reach for reach in reaches if reach < 0)
    return range(lowest, lowest + sum(map(abs, reaches)) + itemsize)


def _memory_order(array: Any) -> str:
    """The axes from the innermost. It is empty for rows with no gaps."""
    strides, packed = (array.stride(), 1) if hasattr(array, "stride") else (getattr(array, "strides", ()), None)
    if not strides or 0 in array.shape:
        return ""
    packed = packed or array.itemsize
    axes, words = [axis for axis, length in enumerate(array.shape) if length > 1][::-1], []
    for axis in sorted(axes, key=lambda axis: abs(strides[axis])):
        stride = strides[axis]
        how = "" if stride == packed else " with gaps" if stride > 0 else " reversed" if stride else " broadcast"
        words.append(f"axis {axis}{how}")
        packed = abs(stride) * array.shape[axis] or packed
    return "" if words == [f"axis {axis}" for axis in axes] else ", ".join(words)


def checked_on(regions: list[Region], facts: Mapping[str, Any]) -> list[str]:
    """The candidates that were checked on such a call. `facts` are its numbers and its details."""
    return [name for region in regions if not any(unchecked(region, facts)) for name in region["candidates"]]


def unchecked(region: Region, facts: Mapping[str, Any]) -> Iterator[str]:
    """Why the call is outside the region, if it is. The words do not depend on the call's own values."""
    for name in sorted({*facts, *region["values"], *region["ranges"]}):
        if reason := _unchecked_value(region, name, facts.get(name)):
            yield f"{name} {reason}"
            return
    if not any(all(facts[name] <= most for name, most in call.items()) for call in region["largest"]):
        yield f"no call was as large in {' and '.join(region['largest'][0])} at once"
    for first, second, differences, ratios in region["relations"]:
        is_alike = differences[0] <= facts[first] - facts[second] <= differences[1]
        if not is_alike or (ratios and not ratios[0] <= facts[first] / facts[second] <= ratios[1]):
            yield f"{first} and {second} were never in this proportion"


def _unchecked_value(region: Region, name: str, value: Any) -> str | None:
    """A whole number may stand for a float, but a float cannot stand for a whole number."""
    if name not in region["ranges"]:
        known = region["values"].get(name, [None])
        if any(value == each and not (isinstance(value, float) and isinstance(each, int)) for each in known):
            return None
        shown = ", ".join("the usual one" if each is None else str(each) for each in known[:8])
        return f"is not {shown}" if len(known) == 1 else f"is none of {shown}{', ...' if known[8:] else ''}"
    least, most, step = region["ranges"][name]
    if not (isinstance(value, int if step else int | float) and least <= value <= most):
        return f"is not {'a whole number ' if step else ''}from {least:g} to {most:g}"
    return f"is not {least} plus a multiple of {step}" if step and (value - least) % step else None

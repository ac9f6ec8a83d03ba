"""A measured problem, as people write it."""

from collections.abc import Sequence
from typing import Any


def in_words(row: Any) -> str:
    """Such as "64 to 128, 3x3, stride 2, 56 px". Format 1 has only the problem's full text."""
    fields = row.problem_fields if isinstance(row.problem_fields, dict) else {}
    if "input_shape" not in fields or not (row.operation.startswith("upsample") or "weight_shape" in fields):
        return str(row.problem.removeprefix(f"{row.operation} of ").rsplit(", float", 1)[0])
    batch, channels, *size = fields["input_shape"]
    unit = {1: "samples", 2: "px", 3: "voxels"}[len(size)]
    images = [f"batch {batch}"] if batch > 1 else []
    if "weight_shape" not in fields:
        return ", ".join([f"{channels} channels", f"{_sides(size)} to {_sides(fields['size'])} {unit}", *images])
    (first, second, *taps), groups = fields["weight_shape"], fields["groups"]
    is_transposed = "transpose" in row.operation
    parts = [f"{channels} to {second * groups if is_transposed else first}", "x".join(map(str, taps))]
    if is_transposed:
        parts.append("transposed")
    if groups > 1:
        parts.append("depthwise" if groups == channels else f"{groups} groups")
    parts += [f"{name} {_sides(fields[name])}" for name in ("stride", "dilation") if max(fields[name]) > 1]
    return ", ".join([*parts, f"{_sides(size)} {unit}", *images])


def _sides(lengths: Sequence[int]) -> str:
    return "x".join(map(str, lengths if len(set(lengths)) > 1 else lengths[:1]))

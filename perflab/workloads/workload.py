"""A workload: named problems, each with how often a network has it."""

from __future__ import annotations

import math
import os
import reprlib
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from perflab.core.arguments import did_you_mean, integer
from perflab.core.errors import InputError, SkippedLayerWarning, WorkloadError
from perflab.core.files import bundled, where_sought
from perflab.core.layout import FLOAT_TYPES, LAYOUTS, Layout, Shape
from perflab.core.problem import Problem
from perflab.workloads.entries import MAX_LAYERS, Entry, Found
from perflab.workloads.layer_table import read_layers, write_layers
from perflab.workloads.onnx_layers import layers_of_onnx
from perflab.workloads.torch_layers import layers_of_module


class _Reading(NamedTuple):
    """A source's name and layers, the layers that are `skipped`, and the `notes` to warn of."""

    name: str
    entries: list[Entry]
    skipped: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Layer:
    name: str
    count: int
    problem: Problem


@dataclass(frozen=True, repr=False)
class Workload:
    """`skipped` names each layer of the model that perflab cannot represent, with the reason."""

    name: str
    layers: tuple[Layer, ...]
    skipped: tuple[str, ...] = ()
    _entries: tuple[Entry, ...] = field(default=(), compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a CSV file that `load_workload`, the commands and the notebooks read."""
        write_layers(Path(path), self._entries)

    def __repr__(self) -> str:
        lines = [f"  {layer.name!r} x{layer.count}: {layer.problem}" for layer in self.layers]
        return "\n".join([f"Workload {self.name!r}", *lines, *(f"  skipped {note}" for note in self.skipped)])


def bundled_workloads() -> dict[str, Path]:
    return {path.stem: path for path in sorted((bundled("data") / "workloads").glob("*.csv"))}


def load_workload(
    source: Any,
    example: Any = None,
    *,
    batch: int | None = None,
    layout: Layout = "channels_last",
    dtype: str = "float32",
) -> Workload:
    """Read a network's conv and resize layers, for `benchmark`, the commands and the notebooks.

    A module is run once, in evaluation mode, and left as it was. It may be scripted, traced, frozen, compiled, or from
    `torch.fx` or `torch.export`, but `torch.jit.optimize_for_inference` hides its convs. A conv over one axis becomes
    an image one row high.

    Of an ONNX file only the shapes are read, so external weights need not be there. The image size must be fixed, and
    sizes that the graph computes, as exports of padding and `chunk` do, need `onnxruntime`. Local functions are read,
    and layers inside a branch or a loop are skipped.

    Args:
        source: The name of a bundled workload, the path of a table or an ONNX file, a torch module, or a workload.
        example: The input for a torch module: a tensor, a tuple of arguments or a mapping of keywords.
        batch: A size for the first axis of the model's input, or of the input with the most axes. A symbolic batch is 1
            without it. If the model folds 8 frames into the batch, `batch=2` gives those layers 16. A table does not
            record such folding, so there it replaces every row's own.
        layout: "channels_last" or "channels_first", for every layer.
        dtype: "float16", "float32" or "float64", for every layer.

    Returns:
        A `Workload`, which has `.layers`, `.skipped` and `.save(path)`. What is left out is also named in a
        `SkippedLayerWarning`.

    Raises:
        WorkloadError: The source cannot be read, or has no layer that perflab can run.

    Example:
        >>> workload = perflab.load_workload("resnet18", batch=4)
        >>> workload.layers[0].problem.input_shape
        (4, 3, 224, 224)
    """
    if layout not in LAYOUTS or not any(np.dtype(name) == dtype for name in FLOAT_TYPES):
        raise InputError(f"layout must be in {LAYOUTS} and dtype in {FLOAT_TYPES}, got {layout!r} and {dtype!r}")
    items = None if batch is None else integer("batch", batch, 1)
    name, entries, skipped, notes = _read(source, example)
    if not entries or len(entries) > MAX_LAYERS:
        reasons = "".join(f"\n  skipped {note}" for note in skipped[:10])
        raise WorkloadError(
            f"{name} has {len(entries)} layers that perflab can run, and needs 1 to {MAX_LAYERS}{reasons}"
        )
    if notes:
        warnings.warn("\n  ".join([f"{name} has parts that are left out:", *notes]), SkippedLayerWarning, stacklevel=2)
    if items:
        entries = [entry._replace(shapes=entry.shapes.with_batch(items * entry.frames)) for entry in entries]

    layers: dict[str, Layer] = {}
    for number, (place, stem, count, shapes, _) in enumerate(entries, start=1):
        try:
            problems = dict(shapes.problems(layout, np.dtype(dtype)))
        except ValueError as error:
            raise WorkloadError(f"{place}: {error}") from None
        for suffix, problem in problems.items():
            label = stem + suffix
            while label in layers:
                label += f" (row {number})"
            layers[label] = Layer(label, count, problem)
    return Workload(name, tuple(layers.values()), tuple(skipped), tuple(entries))


def _read(source: Any, example: Any) -> _Reading:
    if isinstance(source, Workload):
        return _Reading(source.name, list(source._entries), list(source.skipped), [])
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
        return _merged(type(source).__name__, *layers_of_module(source, example))
    if not isinstance(source, str | os.PathLike):
        raise WorkloadError(f"a workload is a name, a path or a torch module, got {reprlib.repr(source)}")
    names, text = bundled_workloads(), os.fsdecode(source)
    # Unlike pathlib's, these two do not raise on a name that no file can have.
    path = names.get(text, Path(os.path.expanduser(text)))
    if not os.path.exists(path):
        hint = did_you_mean(text, names)
        raise WorkloadError(
            f"workload {text!r} is neither a file{where_sought(text)} nor one of {', '.join(names)}.{hint}"
        )
    if path.suffix.lower() == ".onnx":
        return _merged(path.stem, *layers_of_onnx(path))
    entries, notes = read_layers(path)
    return _Reading(path.stem, entries, [], notes)


def _merged(model: str, inputs: list[Shape], found: list[Found]) -> _Reading:
    """Equal layers become one, under the name of the first. The batch leads the input that has the most axes."""
    batch = max(inputs, key=len, default=())[:1]
    counts = Counter(layer for _, layer in found if not isinstance(layer, str))
    firsts = {layer: name for name, layer in reversed(found)}
    entries = []
    for layer, count in counts.items():
        images = max(layer.input_shape[0], 1)
        frames = images // math.gcd(images, *batch)
        entries.append(Entry(f"{model}, layer {firsts[layer]!r}", firsts[layer], count, layer, frames))
    skipped = [f"{name!r}: {layer}" for name, layer in found if isinstance(layer, str)]
    return _Reading(model, entries, skipped, skipped)

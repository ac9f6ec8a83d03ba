"""The convs and their layers as operators that torch can differentiate, compile, export and trace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from perflab.core.arguments import frozen
from perflab.core.errors import InputError
from perflab.core.layout import Shape
from perflab.core.operation import OPERATIONS
from perflab.ops.conv.named_layers import LAYERS, NamedLayer
from perflab.ops.conv.problem import ConvOptions, check_weight
from perflab.ops.conv.transposed import TransposedOptions
from perflab.ops.torch_operators import as_tensor, define, delivered, empty_result
from perflab.runtime.call import call

# Exported and traced graphs may outlive the module that they came from.
_held: set[NamedLayer] = set()

_RANKS = {"conv1d": 1, "conv2d": 2, "conv3d": 3, "conv_transpose2d": 2, "conv_transpose3d": 3}
# `padding` has both sides of each axis in turn.
_PLAIN = "int[] stride, int[] padding, int[] dilation, int groups"
_TRANSPOSED = "int[] stride, int[] padding, int[] output_padding, int groups, int[] dilation"
_LAYER_SCHEMA = "(Tensor x, str name, str? kernel, str? device) -> Tensor"

Padding = Sequence[tuple[int, int]]


def _define(name: str) -> None:
    def paired(stride: Any, padding: Any, *others: Any) -> tuple[Any, ...]:
        return stride, tuple(zip(padding[::2], padding[1::2], strict=True)), *others

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        arrays = x.detach(), weight.detach(), None if bias is None else bias.detach()
        return call(OPERATIONS[name], arrays, frozen(*paired(*rest[:-2])), None, *rest[-2:])

    def shape_rule(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        if "transpose" not in name:
            return _plain_result(x, weight, *paired(*rest[:3]))
        options = TransposedOptions(weight.shape, *paired(*rest[:-2]))
        return empty_result(x, (x.shape[0], weight.shape[1] * options.groups, *options.output_size(x.shape[2:])))

    def in_torch(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        formula = _transposed_in_torch if "transpose" in name else _plain_in_torch
        return formula(x, weight, bias, *paired(*rest[:-2]))

    options = _TRANSPOSED if "transpose" in name else _PLAIN
    schema = f"(Tensor x, Tensor weight, Tensor? bias, {options}, str? kernel, str? device) -> Tensor"
    define(name, schema, run, shape_rule, in_torch)


def _plain_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Shape, padding: Padding, dilation: Shape, groups: int
) -> Tensor:
    none = [0] * len(stride)
    return torch.convolution(_padded(x, padding), weight, bias, stride, none, dilation, False, none, groups)


def _transposed_in_torch(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Torch's own padding is the same on both sides, so the edges are cut afterwards."""
    stride, padding, output_padding, groups, dilation = options
    none = [0] * len(stride)
    whole = torch.convolution(x, weight, bias, stride, none, dilation, True, output_padding, groups)
    return _padded(whole, [(-before, -after) for before, after in padding])


def _padded(x: Tensor, padding: Padding) -> Tensor:
    return torch.nn.functional.pad(x, [side for pair in reversed(padding) for side in pair])


def _run_layer(x: Tensor, name: str, kernel: str | None, device: str | None) -> Tensor:
    """With its packed weights and its activation, neither of which a graph can hold."""
    return _named(name)._run(x.detach(), None, kernel, device)


def _layer_result(x: Tensor, name: str, *_: Any) -> Tensor:
    return _plain_result(x, _named(name)._constants.arrays[0], *_named(name)._options[:3])


def _layer_in_torch(x: Tensor, name: str, *_: Any) -> Tensor:
    layer = _named(name)
    if layer._activation is not None:
        raise InputError("a conv layer with an activation has no derivative: apply the activation to its result")
    weight, bias = (torch.tensor(array, device=x.device) for array in layer._constants.arrays)
    return _plain_in_torch(x, weight, bias, *layer._options)


def _named(name: str) -> NamedLayer:
    if name not in LAYERS:
        raise InputError(
            "this graph calls a conv layer with an activation, which stayed in the process that made the graph"
        )
    return LAYERS[name]


def _plain_result(x: Tensor, weight: Any, stride: Any, padding: Any, dilation: Any) -> Tensor:
    axes = zip(x.shape[2:], padding, weight.shape[2:], stride, dilation, strict=True)
    lengths = [(length + sum(pads) - gap * (taps - 1) - 1) // step + 1 for length, pads, taps, step, gap in axes]
    return empty_result(x, (x.shape[0], weight.shape[0], *lengths))


for _name in _RANKS:
    _define(_name)
define("conv_layer", _LAYER_SCHEMA, _run_layer, _layer_result, _layer_in_torch)


def convolved(name: str, arrays: Any, options: Any, out: Any, kernel: Any, device: Any) -> Any:
    weight, bias = (None if array is None else as_tensor(array).to(as_tensor(arrays[0]).device) for array in arrays[1:])
    check_weight(shape := tuple(map(int, arrays[1].shape)), _RANKS[name], "I, O" if "transpose" in name else "O, I")
    kind: Any = TransposedOptions if "transpose" in name else ConvOptions
    stride, padding, *others = kind.checked(shape, *options).options
    geometry = stride, [side for pair in padding for side in pair], *others
    operator = getattr(torch.ops.perflab, name)
    return _batched(operator, _RANKS[name], arrays[0], out, weight, bias, *geometry, kernel, device)


def through_layer(layer: NamedLayer, x: Any, out: Any, kernel: Any, device: Any) -> Any:
    """A graph that may be saved gets the weights themselves, if they are all that there is to the layer."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        if layer._activation is None:
            arrays = x, _constant(layer._name, 0), _constant(layer._name, 1)
            return convolved(layer._operation.name, arrays, layer._options, out, kernel, device)
        _hold(layer._name)
    return _batched(torch.ops.perflab.conv_layer, layer._rank, x, out, layer._name, kernel, device)


@torch.compiler.assume_constant_result
def _constant(name: str, place: int) -> Tensor:
    return torch.tensor(_named(name)._constants.arrays[place])


@torch.compiler.assume_constant_result
def _hold(name: str) -> None:
    _held.add(_named(name))


def _batched(operator: Any, rank: int, x: Any, out: Any, *rest: Any) -> Any:
    image = as_tensor(x)
    return delivered(operator(image, *rest) if x.ndim == rank + 2 else operator(image[None], *rest)[0], x, out)

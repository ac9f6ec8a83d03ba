"""conv2d and Conv2d as operators that torch can compile, export and trace. They have no gradient."""

from typing import Any

import torch
from torch import Tensor

from perflab.core.arguments import frozen
from perflab.core.errors import InputError
from perflab.ops.conv.op import CONV2D, LAYERS, Conv2d
from perflab.ops.conv.problem import ConvOptions
from perflab.ops.torch_operators import as_tensor, delivered, empty_result, folded_batch
from perflab.runtime.call import call

# Exported and traced graphs may outlive the module that they came from.
_held: set[Conv2d] = set()


_SCHEMA = (
    "(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups, "
    "str? kernel, str? device) -> Tensor"
)


@torch.library.custom_op("perflab::conv2d", mutates_args=(), schema=_SCHEMA)
def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """`padding` is top, bottom, left, right."""
    stride, padding, dilation, groups, kernel, device = rest
    options = frozen(stride, (padding[:2], padding[2:]), dilation, groups)
    arrays = x.detach(), weight.detach(), None if bias is None else bias.detach()
    return call(CONV2D, arrays, options, None, kernel, device)


@torch.library.custom_op("perflab::conv2d_layer", mutates_args=())
def _layer(x: Tensor, name: str, kernel: str | None, device: str | None) -> Tensor:
    """With its packed weights and its activation, neither of which a graph can hold."""
    return _named(name)._run(x.detach(), None, kernel, device)


def _named(name: str) -> Conv2d:
    if name not in LAYERS:
        raise InputError(
            "this graph calls a Conv2d with an activation, which stayed in the process that made the graph"
        )
    return LAYERS[name]


def _shape_rule(x: Tensor, weight: Any, stride: Any, padding: Any, dilation: Any) -> Tensor:
    axes = zip(x.shape[2:], padding, weight.shape[2:], stride, dilation, strict=True)
    lengths = [(length + sum(pads) - gap * (taps - 1) - 1) // step + 1 for length, pads, taps, step, gap in axes]
    return empty_result(x, (x.shape[0], weight.shape[0], *lengths))


_conv2d.register_fake(
    lambda x, weight, bias, stride, pads, gaps, *_: _shape_rule(x, weight, stride, (pads[:2], pads[2:]), gaps)
)
_layer.register_fake(lambda x, name, *_: _shape_rule(x, _named(name)._constants.arrays[0], *_named(name)._options[:3]))
_conv2d.register_vmap(folded_batch(_conv2d))
_layer.register_vmap(folded_batch(_layer))


def convolved(arrays: Any, options: Any, out: Any, kernel: Any, device: Any) -> Any:
    weight, bias = (None if array is None else as_tensor(array).to(as_tensor(arrays[0]).device) for array in arrays[1:])
    checked = ConvOptions.checked(tuple(map(int, arrays[1].shape)), *options)
    geometry = list(checked.stride), [*checked.padding[0], *checked.padding[1]], list(checked.dilation), checked.groups
    return _batched(torch.ops.perflab.conv2d, arrays[0], out, weight, bias, *geometry, kernel, device)


def through_layer(layer: Conv2d, x: Any, out: Any, kernel: Any, device: Any) -> Any:
    """A graph that may be saved gets the weights themselves, if they are all that there is to the layer."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        if layer._activation is None:
            return convolved(
                (x, _constant(layer._name, 0), _constant(layer._name, 1)), layer._options, out, kernel, device
            )
        _hold(layer._name)
    return _batched(torch.ops.perflab.conv2d_layer, x, out, layer._name, kernel, device)


@torch.compiler.assume_constant_result
def _constant(name: str, place: int) -> Tensor:
    return torch.tensor(_named(name)._constants.arrays[place])


@torch.compiler.assume_constant_result
def _hold(name: str) -> None:
    _held.add(_named(name))


def _batched(operator: Any, x: Any, out: Any, *rest: Any) -> Any:
    image = as_tensor(x)
    return delivered(operator(image, *rest) if x.ndim == 4 else operator(image[None], *rest)[0], x, out)

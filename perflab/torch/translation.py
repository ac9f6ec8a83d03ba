"""From an exported graph to a network.

Every operator gets a node that runs it in torch. One that a rule covers gets our nodes in its place, and a view is
also offered to our nodes as a view. What then goes unused is pruned.
"""

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import fx

from perflab.core.layout import Shape
from perflab.network.nodes import Elementwise, Foreign, Network, Node
from perflab.network.values import Term, Value
from perflab.ops.fusion.torch_formulas import FORMULAS
from perflab.torch.aliasing import memory_of, tensors_in, written_by
from perflab.torch.layers import LAYERS, Site, Unsupported

DTYPES = {torch.float32: np.dtype(np.float32), torch.float64: np.dtype(np.float64)}
LONE = "it is one elementwise operation among torch's steps, with nothing to fuse it with"
_aten = torch.ops.aten


def translate(graph: fx.Graph, constants: Mapping[fx.Node, Any], path: str, kind: type) -> Network:
    """The placeholders that are not among the `constants` are the inputs. `path` and `kind` are the module's."""
    return _Translator(constants, path, kind).network(graph)


class _Translator:
    """`held` has each graph node's value as torch's steps see it, and `seen` as ours do."""

    def __init__(self, constants: Mapping[fx.Node, Any], path: str, kind: type) -> None:
        self.constants, self.path, self.kind = dict(constants), path, kind.__module__
        self.held: dict[fx.Node, Value] = {}
        self.seen: dict[fx.Node, Value] = {}
        self.paddings: dict[Value, Any] = {}
        self.in_torch: dict[fx.Node, Foreign] = {}
        self.ours: dict[fx.Node, list[Node]] = {}

    def network(self, graph: fx.Graph) -> Network:
        *body, last = graph.nodes
        inputs = [node for node in body if node.op == "placeholder" and node not in self.constants]
        for node in body:
            if node in inputs:
                self.held[node] = self.seen[node] = _value_of(node)
            elif node not in self.constants and node.target is not _aten._assert_tensor_metadata.default:
                self.add(node)
        self.leave_lone_formulas()
        nodes = [each for node, foreign in self.in_torch.items() for each in self.ours.get(node, [foreign])]
        copies: dict[fx.Node, Node] = {
            node: Foreign(node.name, ("clone",), Value(), [], self.constants[node].clone, "", is_view=True)
            for node in last.args[0]
            if node in self.constants
        }
        outputs = [copies[node].output if node in copies else self.held[node] for node in last.args[0]]
        return Network([self.held[node] for node in inputs], [*nodes, *copies.values()], outputs)

    def add(self, node: fx.Node) -> None:
        reads = [each for each in node.all_input_nodes if each not in self.constants]
        function, effects = self.function_of(node, reads), _has_effects(node)
        if not (reads or effects):
            self.constants[node] = function()
            return
        # An operator that gives a tuple is ours to run for the first item, if the others are not used.
        is_first = node.target is operator.getitem and node.args[1] == 0
        is_only = is_first and not any(user.users for user in node.args[0].users if user is not node)
        source = node.args[0] if is_only else node
        output = self.held[node] = self.seen[node] = _value_of(node)
        site = Site(self.name_of(source), _operator_of(source), output, self.paddings)
        foreign = Foreign(
            self.name_of(node), (_operator_of(node),), output, [self.held[n] for n in reads], function, ""
        )
        foreign.effects, self.in_torch[node] = effects, foreign
        if source is node and (self.is_view(node) or node.target is operator.getitem or not tensors_in(node)):
            foreign.is_view = True
            return
        try:
            self.ours[node] = self.nodes_of(source, site)
        except Unsupported as reason:
            foreign.reason, foreign.is_view = str(reason), source is not node

    def function_of(self, node: fx.Node, reads: list[fx.Node]) -> Callable[..., Any]:
        """Runs the operator in torch, on the objects of `reads`. One that writes in place gets a copy to write."""
        # A view that suits the traced strides may not suit the real ones, and nothing here writes through it.
        target = (
            _aten.reshape.default if node.target in (_aten.view.default, _aten._unsafe_view.default) else node.target
        )
        constants, copies = {n: self.constants[n] for n in node.all_input_nodes if n not in reads}, written_by(node)
        rest = fx.map_arg(node.args[len(reads) :], constants.get)
        if node.args[: len(reads)] == tuple(reads) and not copies:
            keywords = fx.map_arg(node.kwargs, constants.get)
            later: list[fx.Node] = []
            fx.map_arg((node.args[len(reads) :], node.kwargs), later.append)
            if not set(later) & set(reads):
                return lambda *objects: target(*objects, *rest, **keywords)

        def function(*objects: Any) -> Any:
            known = constants | dict(zip(reads, objects, strict=True))
            arguments, keywords = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if copies:
                arguments = arguments[0].clone(), *arguments[1:]
            return target(*arguments, **keywords)

        return function

    def is_view(self, node: fx.Node) -> bool:
        """If so, our nodes get it as a view of the same tensor."""
        base = node.args[0] if node.args else None
        if not isinstance(base, fx.Node) or written_by(node) or not memory_of(node) & memory_of(base):
            return False
        if node.target is operator.getitem:
            base = base.args[0] if base.args and memory_of(base) == memory_of(base.args[0]) else base
        seen, value = self.seen.get(base), self.held[node]
        if seen is None or seen.dtype is None or seen.dtype != value.dtype or "as_strided" in _operator_of(node):
            return True
        shift = node.meta["val"].storage_offset() - base.meta["val"].storage_offset()
        if (value.shape, value.steps, shift) == (seen.shape, self.held[base].steps, 0):
            self.seen[node] = seen
        else:
            self.seen[node] = seen.viewed(
                partial(_strided, shape=value.shape, steps=value.steps, shift=shift), pins=True
            )
        return True

    def nodes_of(self, node: fx.Node, site: Site) -> list[Node]:
        name = site.operator = site.operator.removesuffix("_")
        layer = LAYERS.get(name) or LAYERS.get(f"{name}.{getattr(node.target, '_overloadname', '')}")
        if name in ("pad", "constant_pad_nd"):
            self.note_padding(node, site.output)
        if getattr(node.target, "namespace", "") != "aten" or not (layer or name in FORMULAS):
            raise Unsupported(f"perflab has no kernel for {name}")
        if site.output.dtype is None or any(self.value(n).dtype != site.output.dtype for n in node.all_input_nodes):
            raise Unsupported("its tensors are not all float32 or all float64, on the CPU and not empty")
        arguments, keywords = fx.map_arg((node.args, node.kwargs), self.value if layer else self.term)
        rule = partial(layer, site) if layer else FORMULAS[name]
        try:
            inspect.signature(rule).bind(*arguments, **keywords)
        except TypeError:
            raise Unsupported(f"perflab has no kernel for {name} with these arguments") from None
        if (result := rule(*arguments, **keywords)) is None:
            raise Unsupported(f"perflab has no kernel for {name} with these arguments")
        return site.formula(result) if isinstance(result, Term) else result

    def note_padding(self, node: fx.Node, output: Value) -> None:
        x, widths, *options = list[Any](chain(node.args, node.kwargs.values()))
        if all(option in ("constant", 0, None) for option in options) and all(
            type(n) is int and n >= 0 for n in widths
        ):
            self.paddings[output] = self.value(x), widths

    def value(self, node: fx.Node) -> Value:
        if node not in self.seen:
            tensor = self.constants[node]
            self.seen[node] = Value.of(tensor.numpy(force=True)) if _is_readable(tensor) else Value()
        return self.seen[node]

    def term(self, node: fx.Node) -> Term:
        return Term.of(self.value(node))

    def leave_lone_formulas(self) -> None:
        """Torch is as quick at one operation, and going between its steps and ours has a cost."""
        makers = {each.output.root for nodes in self.ours.values() for each in nodes}
        read = {value.root for nodes in self.ours.values() for each in nodes for value in each.inputs}
        for node, nodes in list(self.ours.items()):
            fed = any(value.root in makers for each in nodes for value in each.inputs)
            if all(isinstance(each, Elementwise) for each in nodes) and not fed and self.held[node] not in read:
                self.in_torch[node].reason = LONE
                del self.ours[node]

    def name_of(self, node: fx.Node) -> str:
        """The path of the module that ran it. An operator in a module's own code is named too."""
        inner, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
        parts = [self.path, inner.partition(".")[2]]
        # Export leaves a module off the stack when its `forward` is called directly, as the outermost one's is.
        kind = kind if inner else self.kind
        is_layer = kind.startswith("torch.nn.modules") and "container" not in kind and any(parts)
        return ".".join(filter(None, parts if is_layer else [*parts, node.name]))


def _operator_of(node: fx.Node) -> str:
    return getattr(node.target, "_opname", None) or getattr(node.target, "__name__", str(node.target))


def _has_effects(node: fx.Node) -> bool:
    """Whether it must run on every pass: it draws random numbers, checks something, or is not one of torch's own."""
    if node.target is operator.getitem:
        return False
    if getattr(node.target, "namespace", "") != "aten" or not tensors_in(node):
        return True
    if _operator_of(node) in ("dropout", "dropout_"):
        return bool(node.args[2])
    return torch.Tag.nondeterministic_seeded in node.target.tags


def _is_readable(tensor: Any) -> bool:
    if not (isinstance(tensor, torch.Tensor) and tensor.dtype in DTYPES and tensor.layout == torch.strided):
        return False
    sizes = () if tensor.is_nested else (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    known = bool(sizes) and all(type(size) is int for size in sizes)
    return known and tensor.device.type == "cpu" and tensor.numel() > 0 and not tensor.is_neg()


def _value_of(node: fx.Node) -> Value:
    tensor = node.meta.get("val")
    return Value(tuple(tensor.shape), DTYPES[tensor.dtype], tensor.stride()) if _is_readable(tensor) else Value()


def _strided(base: np.ndarray, shape: Shape, steps: Shape, shift: int) -> np.ndarray:
    start = as_strided(base, (shift + 1,), (base.itemsize,))[shift:] if shift else base
    return as_strided(start, shape, [step * base.itemsize for step in steps])

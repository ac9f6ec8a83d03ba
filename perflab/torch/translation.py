"""From a recorded graph to a network.

Every operator gets a node that runs it in torch. One that a rule covers gets our nodes in its place, and a view is
also offered to our nodes as a view. What then goes unused is pruned.
"""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import fx

from perflab.fusion.torch_formulas import FORMULAS
from perflab.network.nodes import Elementwise, Foreign, Network, Node
from perflab.network.placement import Placement
from perflab.network.values import Term, Value
from perflab.torch.aliasing import Traced, memory_of, tensors_in, varying_memory, written_by, written_memory
from perflab.torch.calls import Refused
from perflab.torch.recorder import DEPENDS_ON_VALUES, Recording
from perflab.torch.rules import RULES, formulas, reductions
from perflab.torch.rules.site import Site, Unsupported
from perflab.torch.tensors import copied

DTYPES = {getattr(torch, name): np.dtype(name) for name in ("float32", "float64", "bool", "int64")}
LONE = "it is one elementwise operation among torch's steps, with nothing to fuse it with"
WRITTEN = "its tensor is written in place while another view of it is in use"


def translate(recording: Recording, path: str, kind: type) -> tuple[Network, list[Any]]:
    """The network, and the weights whose present values are built into it. `path` and `kind` are the module's."""
    translator = _Translator(recording, path, kind)
    network = translator.network(recording.graph)
    return network, [tensor for node, tensor in recording.constants.items() if memory_of(node) & translator.built_in]


class _Translator:
    """`held` has each graph node's value as torch's steps see it, and `seen` as ours do.

    Our nodes never write to their inputs, and may run late. So `written` memory stays with torch's steps, which run in
    order, and a layer of ours that reads it gets a copy.
    """

    def __init__(self, recording: Recording, path: str, kind: type) -> None:
        self.constants = {node: tensor.detach() for node, tensor in recording.constants.items()}
        self.path, self.kind = path, kind
        self.in_place, self.returned = written_memory(recording.graph), memory_of(recording.graph.output_node().args)
        self.written = self.in_place and varying_memory(recording.graph, self.constants, self.in_place)
        self.built_in: set[int] = set()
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
            elif node not in self.constants:
                self.add(node)
        self.leave_lone_formulas()
        nodes = [each for node, foreign in self.in_torch.items() for each in self.ours.get(node, [foreign])]
        written = frozenset(value for node, value in self.held.items() if memory_of(node) & self.written)
        return Network([self.held[node] for node in inputs], nodes, [self.held[node] for node in last.args[0]], written)

    def add(self, node: fx.Node) -> None:
        reads = [each for each in node.all_input_nodes if each not in self.constants]
        function = self.function_of(node, reads)
        # What is written or handed to the caller must be made anew on each pass.
        if not (reads or memory_of(node) & (self.written | self.returned)):
            self.constants[node] = function()
            self.built_in |= memory_of(node.all_input_nodes) - memory_of(node)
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
        self.in_torch[node] = foreign
        if source is node and (self.is_view(node) or node.target is operator.getitem):
            foreign.is_view, foreign.effects = True, _is_placed_by_a_tensor(node)
            return
        try:
            self.ours[node] = self.nodes_of(source, site)
            self.in_torch[source].effects = False
            return
        except Unsupported as reason:
            foreign.reason = str(reason)
        except Exception as error:
            foreign.reason = f"perflab's rule for {site.operator} failed with {error!r}"
        # A step of torch's runs even if nothing reads its result: it may write, raise, or give an unexpected shape.
        foreign.effects, foreign.is_view = output not in self.paddings, source is not node

    def function_of(self, node: fx.Node, reads: list[fx.Node]) -> Callable[..., Any]:
        """Runs the operator in torch, on the objects of `reads`. A write that need not be in place goes to a copy."""
        target, constants = node.target, {n: self.constants[n] for n in node.all_input_nodes if n not in reads}
        copies = bool(memory_of(written_by(node)) - self.in_place)
        later: list[fx.Node] = []
        fx.map_arg((node.args[len(reads) :], node.kwargs), later.append)
        if node.args[: len(reads)] == tuple(reads) and not copies and set(later).isdisjoint(reads):
            rest, keywords = fx.map_arg((node.args[len(reads) :], node.kwargs), constants.get)
            return _with_shapes_checked(node, lambda *objects: target(*objects, *rest, **keywords))

        def function(*objects: Any) -> Any:
            known = constants | dict(zip(reads, objects, strict=True))
            arguments, keywords = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if copies:
                arguments = copied(arguments[0]), *arguments[1:]
            return target(*arguments, **keywords)

        return _with_shapes_checked(node, function)

    def is_view(self, node: fx.Node) -> bool:
        """If so, our nodes get it as a view of the same tensor."""
        base = node.args[0] if node.args else None
        if not isinstance(base, fx.Node) or written_by(node) or not memory_of(node) & memory_of(base):
            return False
        if node.target is operator.getitem:
            base = base.args[0] if base.args and memory_of(base) == memory_of(base.args[0]) else base
        seen, value = self.seen.get(base), self.held[node]
        if seen is None or seen.dtype is None or value.dtype is None or seen.dtype != value.dtype:
            return True
        if "as_strided" in _operator_of(node) or _is_placed_by_a_tensor(node) or memory_of(node) & self.written:
            return True
        shift = node.meta["val"].offset - base.meta["val"].offset
        self.seen[node] = seen.at(Placement(value.shape, value.steps, seen.placement().shift + shift))
        return True

    def nodes_of(self, node: fx.Node, site: Site) -> list[Node]:
        name = site.operator = site.operator.removesuffix("_")
        layer = RULES.get(name) or RULES.get(f"{name}.{getattr(node.target, '_overloadname', '')}")
        reads_written, is_written = bool(memory_of(node.all_input_nodes) & self.written), memory_of(node) & self.written
        if name in ("pad", "constant_pad_nd") and not (reads_written or is_written):
            self.note_padding(node, site.output)
        if not (layer or name in FORMULAS):
            raise Unsupported(f"perflab has no kernel for {name}")
        if reads_written and not layer:
            raise Unsupported(WRITTEN)
        if all(each in self.constants for each in node.all_input_nodes):
            raise Unsupported("it depends on the weights alone, and each call needs a result of its own")
        _check_types(name, site.output, [_value_of(each) for each in node.all_input_nodes])
        copies = {each: self.copy_of(each) for each in node.all_input_nodes if memory_of(each) & self.written}

        def operand(each: fx.Node) -> Value | Term:
            value = copies[each].output if each in copies else self.value(each)
            return value if layer else Term.of(value)

        arguments, keywords = fx.map_arg((node.args, node.kwargs), operand)
        rule = partial(layer, site) if layer else FORMULAS[name]
        try:
            inspect.signature(rule).bind(*arguments, **keywords)
        except TypeError:
            raise Unsupported(f"perflab has no kernel for {name} with these arguments") from None
        if (result := rule(*arguments, **keywords)) is None:
            raise Unsupported(f"perflab has no kernel for {name} with these arguments")
        return [*copies.values(), *site.earlier, *(site.formula(result) if isinstance(result, Term) else result)]

    def copy_of(self, node: fx.Node) -> Foreign:
        return Foreign(self.name_of(node), ("clone",), _value_of(node), [self.held[node]], copied, WRITTEN)

    def note_padding(self, node: fx.Node, output: Value) -> None:
        x, widths, *options = list[Any](chain(node.args, node.kwargs.values()))
        is_zeros = all(option in ("constant", 0, None) for option in options)
        if is_zeros and all(n >= 0 for n in widths) and _value_of(x).dtype is not None:
            self.paddings[output] = self.value(x), widths

    def value(self, node: fx.Node) -> Value:
        if node not in self.seen:
            self.seen[node] = Value.of(copied(self.constants[node]).numpy())
            self.built_in |= memory_of(node)
        return self.seen[node]

    def leave_lone_formulas(self) -> None:
        """Torch is as quick at one operation, and going between its steps and ours has a cost."""
        makers = {each.output.root for nodes in self.ours.values() for each in nodes}
        read = {
            value.root
            for node, nodes in self.ours.items()
            for each in nodes
            for value in each.inputs
            if value.root is not self.held[node]
        }
        for node, nodes in list(self.ours.items()):
            own = {each.output.root for each in nodes}
            fed = any(value.root in makers and value.root not in own for each in nodes for value in each.inputs)
            if all(isinstance(each, Elementwise) for each in nodes) and not fed and self.held[node] not in read:
                self.in_torch[node].reason = LONE
                del self.ours[node]

    def name_of(self, node: fx.Node) -> str:
        """The path of the module that ran it. An operator in a module's own code is named too."""
        inner, kind = node.meta.get("module") or ("", self.kind)
        parts = [self.path, inner]
        is_layer = kind.__module__.startswith("torch.nn.modules") and "container" not in kind.__module__ and any(parts)
        return ".".join(filter(None, parts if is_layer else [*parts, node.name]))


def _check_types(name: str, output: Value, inputs: list[Value]) -> None:
    """Some operators also take a mask, or give positions."""
    dtypes = {value.dtype for value in inputs if not (name in formulas.TAKE_MASKS and value.dtype == np.dtype(bool))}
    if not (name in reductions.GIVE_POSITIONS and output.dtype is not None):
        dtypes.add(output.dtype)
    if [getattr(dtype, "kind", None) for dtype in dtypes] != ["f"]:
        raise Unsupported("its tensors are not all float32 or all float64, on the CPU and not empty")


def _operator_of(node: fx.Node) -> str:
    return getattr(node.target, "_opname", None) or getattr(node.target, "__name__", str(node.target))


def _is_placed_by_a_tensor(view: fx.Node) -> bool:
    """Whether a second tensor's values may say where the view lies, as in `narrow`. `view_as` takes only a shape."""
    return len(view.all_input_nodes) > 1 and not _operator_of(view).endswith("_as")


def _with_shapes_checked(node: fx.Node, function: Callable[..., Any]) -> Callable[..., Any]:
    """A shape may depend on values, as that of `x[x > 0]` does, and Python may have acted on the recorded one."""
    if not tensors_in(node):
        return function
    shapes, is_one = [each.shape for each in tensors_in(node)], not isinstance(node.meta["val"], list)

    def checked(*objects: Any) -> Any:
        result = function(*objects)
        if ([result.shape] if is_one else [each.shape for each in result if each is not None]) != shapes:
            raise Refused(f"{DEPENDS_ON_VALUES}, which set the shape of its {_operator_of(node)}")
        return result

    return checked


def _value_of(node: fx.Node) -> Value:
    tensor = node.meta.get("val")
    is_readable = isinstance(tensor, Traced) and tensor.is_dense and tensor.dtype in DTYPES and all(tensor.shape)
    return Value(tensor.shape, DTYPES[tensor.dtype], tensor.steps) if is_readable else Value()

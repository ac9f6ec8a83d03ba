"""Records the operators of one call as a graph, while they run on real tensors.

So `forward` sees nothing unusual, and which tensors share memory is observed and not predicted.
"""

import operator
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from perflab.torch.aliasing import Traced, arguments_by_name, memory_of, written_by
from perflab.torch.calls import Call, Form, Refused
from perflab.torch.tensors import copied, is_dense, memory_id, span_of

DEPENDS_ON_VALUES = "what it does depends on the values in a tensor"
_aten = torch.ops.aten
# `torch.tensor` ends with the first, and setting `.data` starts with the second.
_BOOKKEEPING = _aten.detach_.default, _aten._has_compatible_shallow_copy_type.default


class Recording(NamedTuple):
    """The graph's placeholders are the `constants`, and in order the call's tensors and the `outside` ones.

    Those are not the module's, so each pass reads them afresh. The graph holds only while the `consulted` weights keep
    their values, since Python has seen them.
    """

    graph: fx.Graph
    constants: dict[fx.Node, Any]
    outside: list[Any]
    consulted: list[Any]
    results: Form


class Kept(NamedTuple):
    """A tensor that outlives the call."""

    tensor: Any
    label: str
    is_weight: bool


class Stopped(BaseException):
    """It is no `Exception`, so that `forward` does not catch it."""


class Interceptor(TorchDispatchMode):
    """Gets each of torch's operators that a function calls on this thread."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler, which takes seconds."""
        return False

    def around(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The function's result, or None if it was `Stopped`."""
        # Above this level torch would break `conv2d` and `linear` into smaller operators. The mode is pushed by hand,
        # because entering it sets a flag for all threads.
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch.jit.optimized_execution(False):
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return function(*args, **kwargs)
            except Stopped:
                return None
            finally:
                torch._C._pop_torch_dispatch_stack(None)


def record(
    forward: Callable[..., Any],
    call: Call,
    state: Mapping[int, Kept],
    paths: Mapping[int, str],
    stored: Callable[[], list[Any]],
) -> Recording:
    """`state` has the tensors that `forward` can reach, and `paths` the names of the modules. Both are by id.

    `stored` gives the tensors that it has put in the place of equal ones.
    """
    recorder = _Recorder(call, state, paths)
    result = recorder.around(forward, call.args, call.kwargs)
    if recorder.refusal:
        raise recorder.refusal
    for tensor in stored():
        recorder.note_stored(tensor)
    return recorder.finished(result)


class _Recorder(Interceptor):
    """After a `refusal`, `forward` is left to run to its end, so that it undoes whatever it has set for the call."""

    def __init__(self, call: Call, state: Mapping[int, Kept], paths: Mapping[int, str]) -> None:
        super().__init__()
        self.state, self.paths = state, paths
        self.graph = fx.Graph()
        self.refusal: Refused | None = None
        self.constants, self.outside = dict[fx.Node, Any](), list[Any]()
        self.consulted: dict[int, Any] = {}
        self.nodes = WeakIdKeyDictionary()
        # While one of these lives, no other memory gets its id.
        self.memories: dict[int, StorageWeakRef] = {}
        # The nodes whose values may differ from call to call, and who else sees each memory that is not the call's own.
        self.varying, self.owners = set[fx.Node](), dict[int, str]()
        for tensor in call.tensors:
            self.varying.add(self.placeholder(tensor, "an argument"))

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _draws_random_numbers(target, args, kwargs):
            # The call has had its numbers already, and the next must get the next.
            self.refusal = Refused("it draws random numbers")
            raise Stopped
        node = self.unless_refused(self.node_for, target, args, kwargs)
        try:
            result = target(*args, **kwargs)
        except Exception:
            self.refusal = self.refusal or Refused(f"it catches an error from {target._opname}")
            raise
        self.unless_refused(self.note_result, node, args, result)
        return result

    def unless_refused(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return None if self.refusal else step(*arguments)
        except Refused as refusal:
            self.refusal = refusal
        except Exception as error:
            self.refusal = Refused(f"perflab could not record it: {error!r}")
        return None

    def node_for(self, target: Any, args: Any, kwargs: Any) -> fx.Node:
        if target is _aten.lift_fresh.default:
            return self.literal(args[0])
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.node_of, (args, kwargs))
        node = self.graph.create_node("call_function", target, args, kwargs, target._opname)
        node.meta["module"] = self.running_module()
        if not self.varying.isdisjoint(node.all_input_nodes):
            self.varying.add(node)
        for memory in memory_of(written_by(node)) if target not in _BOOKKEEPING else ():
            if memory in self.owners:
                raise Refused(f"it writes to {self.owners[memory]}")
            # What is written shows through the other views of that memory.
            if node in self.varying:
                self.varying.update(each for each in self.graph.nodes if memory in memory_of(each))
        return node

    def literal(self, tensor: Any) -> fx.Node:
        """A tensor made from Python's numbers or NumPy's, as by `torch.tensor`."""
        # `torch.tensor([y.max()])` reads its elements with no operator. Only a tensor of one element can be such.
        for each in [*self.nodes, *(kept.tensor for kept in self.state.values())] if tensor.ndim else ():
            if each.numel() == 1 and _may_hold(tensor, each):
                self.consult(self.node_of(each))
        node = self.graph.placeholder("literal")
        self.constants[node], node.meta["val"] = copied(tensor), self.traced(tensor)._replace(memory=id(node))
        if not tensor.untyped_storage().resizable():
            self.owners[memory_id(tensor)] = "a NumPy array"
        return self.graph.create_node("call_function", _aten.clone.default, (node,), name="tensor")

    def note_result(self, node: fx.Node, args: Any, result: Any) -> None:
        is_same = args and result is args[0] and result in self.nodes
        if node.target in _BOOKKEEPING or (is_same and not written_by(node)):
            # It did nothing, as dropout does in evaluation.
            self.varying.discard(node)
            self.graph.erase_node(node)
        elif isinstance(result, torch.Tensor):
            self.bind(result, node)
        elif isinstance(result, tuple | list) and all(isinstance(each, torch.Tensor | None) for each in result):
            node.meta["val"] = [None if each is None else self.traced(each) for each in result]
            for place, tensor in enumerate(result):
                if tensor is not None:
                    item = self.graph.call_function(operator.getitem, (node, place))
                    item.meta["module"] = node.meta["module"]
                    self.varying.update([item] if node in self.varying else [])
                    self.bind(tensor, item)
        elif result is not None:
            self.consult(node)

    def consult(self, node: fx.Node) -> None:
        """Python has seen the node's value, and may have acted on it."""
        if node in self.varying:
            raise Refused(DEPENDS_ON_VALUES)
        memories = memory_of([node, node.all_input_nodes])
        for earlier in reversed(self.graph.nodes):
            if memories & memory_of(earlier):
                memories |= memory_of(earlier.all_input_nodes)
                if earlier in self.constants:
                    self.consulted[id(self.constants[earlier])] = self.constants[earlier]

    def bind(self, tensor: Any, node: fx.Node) -> None:
        node.meta["val"], self.nodes[tensor] = self.traced(tensor), node

    def traced(self, tensor: Any) -> Traced:
        if tensor.layout != torch.strided or tensor.is_nested or not tensor.is_cpu:
            raise Refused("it makes a tensor that is not dense, or not on the CPU")
        storage = tensor.untyped_storage()
        if storage._cdata not in self.memories:
            self.memories[storage._cdata] = StorageWeakRef(storage)
        fills_memory = tensor.nbytes == storage.nbytes() and tensor.nbytes == span_of(tensor).nbytes
        shape, offset = tuple(tensor.shape), tensor.storage_offset()
        return Traced(storage._cdata, offset, shape, tensor.stride(), tensor.dtype, is_dense(tensor), fills_memory)

    def node_of(self, tensor: Any) -> fx.Node:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Refused("a tensor that it uses requires gradients")
        if tensor not in self.nodes and id(tensor) in self.state:
            node = self.placeholder(tensor, self.state[id(tensor)].label)
            if self.state[id(tensor)].is_weight:
                self.constants[node] = tensor
            else:
                self.outside.append(tensor)
                self.varying.add(node)
        traced, node = self.traced(tensor), self.nodes.get(tensor)
        if node is not None and node.meta["val"] == traced:
            return node
        # `y.data = z` and `nn.Parameter(z)` make one tensor the same as another, with no operator.
        alike = (each for each in reversed(self.graph.nodes) if each.meta.get("val") == traced)
        if traced.memory in self.owners or (node := next(alike, None)) is None:
            raise Refused("it uses a tensor that no operator made")
        self.bind(tensor, self.graph.create_node("call_function", _aten.alias.default, (node,), name="alias"))
        self.varying.update([self.nodes[tensor]] if node in self.varying else [])
        return self.nodes[tensor]

    def placeholder(self, tensor: Any, owner: str) -> fx.Node:
        node = self.graph.placeholder("tensor")
        self.bind(tensor, node)
        self.owners[memory_id(tensor)] = owner
        return node

    def running_module(self) -> tuple[str, type] | None:
        """The path and the class of the innermost child that is being called."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not record.__code__:
            if frame.f_code is torch.nn.Module._call_impl.__code__ and id(frame.f_locals["self"]) in self.paths:
                return self.paths[id(frame.f_locals["self"])], type(frame.f_locals["self"])
            frame = frame.f_back
        return None

    def note_stored(self, tensor: Any) -> None:
        """A pass does not store it again, which is right for as long as it would be the same."""
        if tensor not in self.nodes or self.nodes[tensor] in self.varying:
            raise Refused("it keeps a tensor that it computes from an argument")
        self.consult(self.nodes[tensor])

    def finished(self, result: Any) -> Recording:
        form, tensors = Form.split(result)
        if stranger := form.stranger():
            raise Refused(f"it returns a {stranger}")
        results = [self.node_of(tensor) for tensor in tensors]
        given = [node for node in self.graph.find_nodes(op="placeholder") if node in self.varying]
        if (memory_of(results) - memory_of(given)) & self.owners.keys():
            raise Refused("it returns one of its own weights or buffers, or a NumPy array's memory")
        self.graph.output(results)
        return Recording(self.graph, self.constants, self.outside, list(self.consulted.values()), form)


def _may_hold(literal: Any, element: Any) -> bool:
    value = element.detach().reshape(()).to(literal.dtype)
    return bool((literal == value).any() or not element.isfinite().all())


def _draws_random_numbers(target: Any, args: Any, kwargs: Any) -> bool:
    """Dropout, and the layers that have it built in, draw none in evaluation."""
    if torch.Tag.nondeterministic_seeded not in target.tags:
        return False
    given = arguments_by_name(target, args, kwargs)
    switches = "train", "training", "p" if "dropout" in target._opname else "dropout_p"
    return all(given.get(name, True) for name in switches)

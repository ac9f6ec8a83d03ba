"""Finds the layers of a live torch module that some operation can read."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from perflab.core.errors import WorkloadError
from perflab.core.layout import Shape
from perflab.workloads.entries import Found
from perflab.workloads.operations import all_readers


def layers_of_module(module: Any, example: Any) -> tuple[list[Shape], list[Found]]:
    """The shapes of its inputs, and its layers.

    Runs it once in evaluation mode, and watches the operators, so functional calls are seen too.
    """
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    if example is None:
        raise WorkloadError("a torch module needs an example input: load_workload(module, example)")
    keywords = dict(example) if isinstance(example, Mapping) else {}
    arguments = example if isinstance(example, tuple) else () if isinstance(example, Mapping) else (example,)
    found: list[Found] = []
    names = [type(module).__name__]
    readers = [each.torch for each in all_readers()]
    operators = {name: layer_of for reader in readers for name, layer_of in reader.operators.items()}

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kind, kwargs = operator.overloadpacket.__name__, kwargs or {}
            if any(reader.is_composite(kind) for reader in readers):
                # Inference tensors bypass autograd, which is where conv2d becomes a convolution.
                with self:
                    if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                        return result
            result = operator(*args, **kwargs)
            if kind in operators:
                found.append(Found(names[-1], operators[kind](args, result)))
            elif kind == "to_mkldnn":
                found.append(
                    Found(names[-1], "what runs on MKL-DNN tensors cannot be seen; give the module unoptimised")
                )
            elif any(re.search(reader.related, kind) for reader in readers):
                found.append(Found(names[-1], f"the operator {operator.name()}"))
            return result

    def leave(*_: Any) -> None:
        names.pop()

    module = module if isinstance(module, torch.nn.Module) else module.module()
    with contextlib.ExitStack() as cleanup:
        for name, child in module.named_modules():
            name = name.replace("_orig_mod.", "")  # torch.compile's wrapper
            if hasattr(child, "training"):  # a frozen module has no mode
                cleanup.callback(setattr, child, "training", child.training)
            # A graph that was captured in training mode updates its statistics in any mode.
            for key, buffer in list(child.named_buffers(recurse=False)):
                if not torch.nn.parameter.is_lazy(buffer):
                    cleanup.callback(setattr, child, key, buffer)
                    setattr(child, key, buffer.clone())
            if name and not isinstance(child, torch.jit.ScriptModule):
                cleanup.enter_context(child.register_forward_pre_hook(lambda *_, name=name: names.append(name)))
                cleanup.enter_context(child.register_forward_hook(leave))
        with contextlib.suppress(NotImplementedError):  # an exported module has none either
            module.eval()
        try:
            with torch.compiler.set_stance("force_eager"), torch.inference_mode(False), torch.no_grad(), Watcher():
                module(*arguments, **keywords)
        except Exception as error:
            raise WorkloadError(f"{names[0]} could not be run on the example: {error!r}") from error
    return [tuple(x.shape) for x in tree_leaves((arguments, keywords)) if torch.is_tensor(x)], found

"""Finds the conv and trilinear layers of a live torch module."""

import contextlib
from typing import Any

from perflab.workloads.shapes import Found, Resize, found_conv


def layers_of_module(module: Any, example: Any) -> list[Found]:
    """Runs it once in evaluation mode, and watches the operators, so functional calls are seen too."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    found: list[Found] = []
    names = [type(module).__name__]

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result, kind = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
            if kind in ("convolution", "_convolution"):
                x, weight, _, stride, padding, dilation, transposed, _, groups = args[:9]
                layer = (
                    "a transposed convolution"
                    if transposed
                    else found_conv(tuple(x.shape), tuple(weight.shape), stride, padding, dilation, groups)
                )
                found.append((names[-1], layer))
            elif kind == "upsample_trilinear3d":
                found.append((names[-1], Resize(tuple(args[0].shape), tuple(result.shape[2:]), args[2])))
            elif "upsample" in kind or "conv" in kind.replace("convert", ""):
                found.append((names[-1], f"the operator {kind}"))
            return result

    def leave(*_: Any) -> None:
        names.pop()

    with contextlib.ExitStack() as cleanup:
        for name, child in module.named_modules():
            cleanup.callback(setattr, child, "training", child.training)
            if name and not isinstance(child, torch.jit.ScriptModule):
                cleanup.enter_context(child.register_forward_pre_hook(lambda *_, name=name: names.append(name)))
                cleanup.enter_context(child.register_forward_hook(leave))
        module.eval()
        with torch.inference_mode(False), torch.no_grad(), Watcher():
            if isinstance(example, dict):
                module(**example)
            else:
                module(*example if isinstance(example, tuple) else (example,))
    return found

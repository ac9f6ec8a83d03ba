"""Prints the public surface of the perflab that is imported. A release keeps its own in samples/."""

import argparse
import ast
import inspect
import json

import numpy as np

import perflab
import perflab.lab
import perflab.schedules
from perflab.cli.arguments import parser
from perflab.core.files import bundled


def arguments(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    plain = type(None), bool, int, float, str, tuple, list
    return [
        f"{p.kind.name} {p.name}"
        + ("" if p.default is p.empty else "=" + repr(p.default) * isinstance(p.default, plain))
        for p in parameters
    ]


def callables():
    found = {}
    for module in (perflab, perflab.lab, perflab.schedules):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = arguments(getattr(module, name))
    for notebook in perflab.lab.__all__:
        for name, method in inspect.getmembers(getattr(perflab.lab, notebook), inspect.isfunction):
            found |= {} if name[0] == "_" else {f"perflab.lab.{notebook}.{name}": arguments(method)}
    return found | {"perflab.Conv2d.__call__": arguments(perflab.Conv2d.__call__)}


def names():
    x, volume = np.ones((1, 1, 3, 3), np.float32), np.ones((1, 1, 2, 2, 2), np.float32)
    plans = {
        "conv2d": perflab.explain(perflab.conv2d, x, x, gpu="H100"),
        "forward": perflab.explain(perflab.upsample_trilinear, volume, 4, gpu="H100"),
        "backward": perflab.explain(perflab.upsample_trilinear_backward, volume, volume.shape, gpu="H100"),
        "fused": perflab.explain(perflab.fuse(lambda a: a + 1), x),
    }
    found = {f"kernels of {name}": sorted(c.name for c in plan.candidates) for name, plan in plans.items()}
    plan = plans["conv2d"]
    objects = {
        "a plan": plan,
        "a candidate": plan.candidates[0],
        "a conv problem": plan.problem,
        "a resampling problem": plans["forward"].problem,
        "a fusion plan": plans["fused"],
        "fusion stats": perflab.fuse(np.tanh).stats,
        "a workload": perflab.load_workload("resnet18"),
        "a layer": perflab.load_workload("resnet18").layers[0],
    }
    found |= {f"attributes of {what}": [a for a in dir(value) if a[0] != "_"] for what, value in objects.items()}
    found["keys of a plan"] = sorted({*plan.to_dict(), *plan.to_dict()["candidates"][0]})
    (commands,) = (action for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    found |= {f"flags of {name}": sorted(each._option_string_actions) for name, each in commands.choices.items()}
    for path in sorted(bundled("notebooks").glob("*.ipynb")):
        cells = json.loads(path.read_text("utf-8"))["cells"]
        (source,) = ("".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", ()))
        found[f"parameters of {path.stem}"] = [line.targets[0].id for line in ast.parse(source).body]
    return found


if __name__ == "__main__":
    print(json.dumps({"callables": callables(), "names": names()}, indent=0))

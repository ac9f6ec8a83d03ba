"""Prints as much of the imported perflab's surface as its own manual shows. A release keeps that in samples/."""

import argparse
import ast
import contextlib
import json
import re

import numpy as np

import perflab
import perflab.lab
import perflab.schedules
from perflab.cli.arguments import parser
from perflab.core.files import PACKAGE, bundled

MODULES = perflab, perflab.lab, perflab.schedules
BLOCK = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The page on the architecture is about the inside.
MANUAL = ["README.md", *sorted(page for page in PACKAGE.parent.glob("docs/*.md") if page.stem != "architecture")]
# An attribute counts only on its object's page, since elsewhere the same word means something else.
PAGE_ABOUT = {
    "a plan": "dispatch",
    "a candidate": "dispatch",
    "a conv problem": "tuning",
    "a resampling problem": "tuning",
    "a fusion plan": "fusion",
    "fusion stats": "fusion",
    "a workload": "workloads",
    "a layer": "workloads",
    "a schedule": "schedules",
    "a tuning": "tuning",
}


def an_operation():
    return perflab.operation(lambda x: x, inputs=lambda n: (np.ones(n),), sizes={"n": [1]})


def callables():
    """By the names that the manual calls them."""
    found = {name: getattr(module, name) for module in MODULES for name in module.__all__}
    operation = an_operation()
    found |= {f"op.{name}": getattr(operation, name) for name in dir(operation) if name[0] != "_"}
    return {name: value for name, value in found.items() if callable(value)}


def names():
    """All that there are, in groups."""
    x, volume = np.ones((1, 1, 3, 3), np.float32), np.ones((1, 1, 2, 2, 2), np.float32)
    plans = {
        "conv2d": perflab.explain(perflab.conv2d, x, x, gpu="H100"),
        "forward": perflab.explain(perflab.upsample_trilinear, volume, 4, gpu="H100"),
        "backward": perflab.explain(perflab.upsample_trilinear_backward, volume, volume.shape, gpu="H100"),
        "fused": perflab.explain(perflab.fuse(lambda a: a + 1), x),
    }
    found = {f"names in {module.__name__}": sorted(module.__all__) for module in MODULES}
    found |= {f"kernels of {name}": sorted(c.name for c in plan.candidates) for name, plan in plans.items()}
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
        "a schedule": perflab.schedules.Schedule,
        "a tuning": perflab.Tuning,
    }
    for what, value in objects.items():
        attributes = {*dir(value), *getattr(value, "__dataclass_fields__", ())}
        found[f"attributes of {what}"] = sorted(name for name in attributes if name[0] != "_")
    (commands,) = (action for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    found |= {f"flags of {name}": sorted(each._option_string_actions) for name, each in commands.choices.items()}
    for path in sorted(bundled("notebooks").glob("*.ipynb")):
        cells = json.loads(path.read_text("utf-8"))["cells"]
        (source,) = ("".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", ()))
        found[f"parameters of {path.stem}"] = [line.targets[0].id for line in ast.parse(source).body]
    return found


def code_in(pages):
    """(language, code) for each block, and for each span, whose language is None."""
    text = "\n".join((PACKAGE.parent / page).read_text("utf-8") for page in pages)
    return [*BLOCK.findall(text), *((None, span) for span in re.findall(r"`([^`]+)`", BLOCK.sub("", text)))]


def names_shown():
    shown = {}
    for group, members in names().items():
        page = PAGE_ABOUT.get(group.removeprefix("attributes of "))
        code = "\n".join(piece for _, piece in code_in([f"docs/{page}.md"] if page else MANUAL))
        words = set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*|\w+", code))
        # The manual lists every kernel, though it abbreviates some names.
        shown[group] = [name for name in members if name in words or group.startswith("kernels")]
    return shown


def parsed(template, text):
    """The statement that `template` makes of the arguments in brackets at the start of `text`, or None."""
    for bracket in re.finditer(r"\)", text):
        with contextlib.suppress(SyntaxError):
            return ast.parse(template.format(text[: bracket.end()])).body[0]
    return None


def uses_shown():
    """The signatures that the manual prints, and the positional counts and keywords of the calls that it makes."""
    signatures, calls, public = {}, set(), callables()
    for language, piece in code_in(MANUAL):
        for match in re.finditer(r"(?<![\w.])(?:perflab\.)?((?:op\.)?\w+)(?=\()", piece):
            name, rest = match[1], piece[match.end() :]
            if name not in public:
                continue
            if language == "text" and (definition := parsed("def f{}: pass", rest)):
                signatures[name] = ast.unparse(definition.args)
            elif statement := parsed("f{}", rest):
                call = statement.value
                count = sum(not ast.unparse(argument).startswith(("*", "...")) for argument in call.args)
                calls.add((name, count, *sorted(keyword.arg for keyword in call.keywords if keyword.arg)))
    return {"signatures": signatures, "calls": sorted(calls)}


if __name__ == "__main__":
    print(json.dumps({"names": names_shown(), **uses_shown()}, indent=0))

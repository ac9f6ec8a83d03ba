"""`python -m benchmarks.peer_figures TABLE [NAME ...] [--threads N]`: the tables with peers in docs/performance.md.

Every answer is checked first. Contenders then alternate in short rounds, and each keeps its best time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from types import FunctionType, SimpleNamespace

import numpy as np

import perflab
from perflab.core.layout import LAYOUTS
from perflab.core.operation import OPERATIONS
from perflab.fusion.samples import FORMULAS
from perflab.measure.checking import check_answer
from perflab.measure.timing import Effort, best, time_calls
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.runtime.peers import installed

NETWORKS = "resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0"
FIRST_PASS = """
import time, perflab, torch
from perflab.torch.architectures import bundled_model
module, x, start = bundled_model({name!r}), torch.randn(1, 3, 224, 224), time.perf_counter()
with torch.no_grad():
    {wrap}(module)(x)
print(time.perf_counter() - start)
"""


def show(*cells):
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def lead(seconds):
    ours = min(time for name, time in seconds.items() if name.startswith("perflab"))
    return min(time for name, time in seconds.items() if not name.startswith("perflab")) / ours


def report(label, seconds):
    show(label, *(f"{name} {time * 1e3:.3g} ms" for name, time in seconds.items()), lead(seconds))


def in_ncnn(ncnn, problem, x, weight, bias):
    """Its layer's parameters go by number."""
    (top, bottom), (left, right), net = *problem.padding, ncnn.Net()
    numbers = {0: len(weight), 4: left, 15: right, 14: top, 16: bottom, 5: 1, 6: weight.size, 7: problem.groups}
    for number, (down, across) in enumerate((problem.filter_size, problem.dilation, problem.stride), 1):
        numbers |= {number: across, number + 10: down}
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    net.opt.num_threads = perflab.get_num_threads()
    layer = f"Convolution{'DepthWise' * (problem.groups > 1)} c 1 1 x y"
    net.load_param_mem(f"7767517\n2 2\nInput x 0 1 x\n{layer} {' '.join(f'{k}={v}' for k, v in numbers.items())}\n")
    stored = b"\0\0\0\0" + weight.tobytes() + bias.tobytes()
    net.load_model_mem(stored)

    def convolved(image, weights_in_use=stored):
        with net.create_extractor() as extractor:
            extractor.input("x", image)
            return extractor.extract("y")[1]

    images = [ncnn.Mat(image).clone() for image in x]
    return lambda: list(map(convolved, images))


def contenders(problem, cleanup, layouts=LAYOUTS, engines=True):
    """perflab and torch in each layout. The other `engines` have channels-first alone."""
    operation, calls = OPERATIONS[problem.operation], {}
    for layout in layouts:
        posed = replace(problem, layout=layout)
        inputs = posed.random_inputs()
        found = {name: peer.call for name, peer in operation.peers(posed, inputs, cleanup).items()}
        if engines and layout == "channels_first" and len(posed.input_shape) == 4 and installed("ncnn"):
            found["ncnn"] = in_ncnn(installed("ncnn"), posed, *inputs)
        found = {name: call for name, call in found.items() if name == "torch" or (engines and layout == LAYOUTS[0])}
        expected = operation.reference(posed, *inputs)
        for name, call in {"perflab": operation.call(posed, inputs), **found}.items():
            check_answer(name, call(), expected, 1e-4)
            calls[f"{name} {layout}" if name in ("perflab", "torch") else name] = call
    return calls


def summed(layers, effort, **options):
    """Each contender's time for all the layers, which are (problem, count)."""
    with ExitStack() as cleanup:
        calls = {(p, name): call for p, _ in layers for name, call in contenders(p, cleanup, **options).items()}
        samples = time_calls(calls, effort, pool_of=lambda key: key[1])
    names = dict.fromkeys(name for _, name in calls)
    return {name: sum(count * best(samples[problem, name]) for problem, count in layers) for name in names}


def layers_of(*names):
    return [(layer.problem, layer.count) for name in names for layer in perflab.load_workload(name).layers]


def models(names, effort):
    """A name may end with a batch and an image size, as resnet18:4:160 does."""
    from perflab.lab.whole_model.experiment import time_engines
    from perflab.torch.architectures import BUILDERS, bundled_model

    for label in names or BUILDERS:
        name, batch, side = (*label.split(":"), 1, 64 if label == "unet3d" else 224)[:3]
        shape = (1, *[int(side)] * 3) if name == "unet3d" else (3, int(side), int(side))
        module, x = bundled_model(name), installed("torch").randn(int(batch), *shape)
        table = time_engines(module, perflab.torch.optimize(module), x, effort).dropna()
        report(label, dict(zip(table.engine, table.seconds, strict=True)))


def first_pass(names, effort):
    for name in names or ["resnet50"]:
        for wrap in ("perflab.torch.optimize", "torch.compile"):
            with tempfile.TemporaryDirectory() as folder:
                caches = dict.fromkeys(("PERFLAB_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
                command = [sys.executable, "-c", FIRST_PASS.format(name=name, wrap=wrap)]
                cold, warm = (float(subprocess.check_output(command, env=os.environ | caches)) for _ in range(2))
            show(name, wrap, f"empty cache {cold:.0f} s", f"warm cache {warm:.0f} s")


def conv(names, effort):
    for name in names or (*NETWORKS, "varied"):
        report(name, summed(layers_of(name), effort))


def special_convs(names, effort):
    for side in (3, 5):
        layers = [(p, count) for p, count in layers_of(*NETWORKS) if p.is_depthwise and p.filter_size[0] == side]
        report(f"depthwise {side}x{side}", summed(layers, effort))
    for name in names or NETWORKS:
        layers = [(replace(problem, prepared=False), count) for problem, count in layers_of(name)]
        report(f"conv2d on {name}", summed(layers, effort, engines=False))
    tiny = ConvProblem.of(ConvOptions.checked((2, 2, 3, 3), 1, 0, 1, 1), (1, 2, 4, 4), "float32", LAYOUTS[0], False)
    report("a tiny conv2d", summed([(tiny, 1)], effort, layouts=LAYOUTS[:1], engines=False))


def conv3d(names, effort):
    for channels, filters, side, stride in (1, 32, 64, 1), (32, 32, 64, 1), (32, 64, 64, 2), (128, 128, 16, 1):
        options = ConvOptions.checked((filters, channels, 3, 3, 3), stride, 1, 1, 1)
        problem = ConvProblem.of(options, (1, channels, side, side, side), "float32", LAYOUTS[0], True)
        report(f"{channels} to {filters}, {side} voxels a side, stride {stride}", summed([(problem, 1)], effort))


def dispatch(names, effort):
    calls, chosen = {}, {}
    for layer, _ in layers_of(*names or NETWORKS):
        for problem in (replace(layer, layout=layout) for layout in LAYOUTS):
            x, *weights = problem.random_inputs()
            conv = perflab.Conv2d(*weights, *problem.options)
            chosen[problem] = (plan := perflab.explain(conv, x)).chosen
            calls |= {(problem, c.name): partial(conv, x, kernel=c.name) for c in plan.candidates if not c.rejected}
    seconds = {key: best(rounds) for key, rounds in time_calls(calls, effort).items()}
    regrets = [seconds[p, name] / min(t for key, t in seconds.items() if key[0] == p) for p, name in chosen.items()]
    show(f"{len(regrets)} problems", f"{geometric_mean(regrets):.3f} ({np.percentile(regrets, 95):.2f})")


def upsample(names, effort):
    forward = [problem for problem, _ in layers_of(*names or ["decoder3d"]) if isinstance(problem, UpsampleProblem)]
    for backward in (False, True):
        for layout in LAYOUTS:
            problems = {replace(problem, backward=backward) for problem in forward}
            leads = [lead(summed([(problem, 1)], effort, layouts=[layout], engines=False)) for problem in problems]
            show("backward" if backward else "forward", layout, geometric_mean(leads), f"least {min(leads):.2f}")


def fusion(names, effort):
    for name in names or FORMULAS:
        for elements in (1000, 1 << 21):
            with ExitStack() as cleanup:
                formula, torch = FORMULAS[name], installed("torch")
                inputs = formula.inputs(elements)
                calls = {"perflab": partial(perflab.fuse(formula.function, strict=True), *inputs)}
                calls |= {peer: found.call for peer, found in formula.peers(inputs, cleanup).items()}
                compiled = torch.compile(formula.on_tensors, dynamic=False)
                calls["torch.compile"] = partial(compiled, *map(torch.from_numpy, inputs))
                for peer, call in calls.items():
                    check_answer(peer, call(), formula.function(*inputs).astype(np.float64), 1e-4)
                samples = time_calls(calls, effort, pool_of=lambda peer: peer)
            report(f"{name}, {elements} elements", {peer: best(rounds) for peer, rounds in samples.items()})


def rows(names, effort):
    """Each is written once, for NumPy's arrays and torch's tensors alike."""

    def softmax(x):
        return (e := np.exp(x - np.amax(x, axis=-1, keepdims=True))) / np.sum(e, axis=-1, keepdims=True)

    def layer_norm(x):
        return (d := x - np.mean(x, axis=-1, keepdims=True)) / np.sqrt(np.mean(d * d, axis=-1, keepdims=True) + 1e-5)

    def column_variance(x):
        return np.mean((x - np.mean(x, axis=0)) ** 2, axis=0)

    def stencil(x):
        return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]

    x, torch = np.random.default_rng(0).standard_normal((2000, 1024), np.float32), installed("torch")
    torch.set_num_threads(perflab.get_num_threads())
    for function in softmax, layer_norm, column_variance, stencil:
        in_torch = FunctionType(function.__code__, globals() | {"np": torch})
        calls = {
            "perflab": partial(perflab.fuse(function, strict=True), x),
            "numpy": partial(function, x),
            "torch.compile": partial(torch.compile(in_torch, dynamic=False), torch.from_numpy(x)),
        }
        for peer, call in calls.items():
            check_answer(peer, call(), function(x.astype(np.float64)), 1e-4)
        samples = time_calls(calls, effort, pool_of=lambda peer: peer)
        report(function.__name__, {peer: best(rounds) for peer, rounds in samples.items()})


def no_gain(names, effort):
    """What the decorator adds to a function that it cannot speed up."""
    torch, settings = installed("torch"), SimpleNamespace(k=2)
    torch.set_num_threads(perflab.get_num_threads())

    def normalise(x):
        if x.max() > 1:
            x /= x.max()

    def normalise_in_torch(x):
        if x.max() > 1:
            x.div_(x.max())

    for side in 16, 400:
        x = np.random.default_rng(0).random((side, side), np.float32)
        tensor = torch.tensor(x)
        cases = {
            "one step": (lambda x: x + 1, x),
            "an attribute": (lambda x: x * settings.k, x),
            "a matrix product": (lambda x: x @ x + 1, x),
            "a sort": (lambda x: np.sort(x) + 1, x),
            "five arrays": (lambda *arrays: np.stack(arrays), *[x] * 5),
            "a branch on data": (normalise, x),
            "a side effect": (lambda x: setattr(settings, "last", x), x),
            "torch's own": (lambda x: torch.lgamma(x), tensor),
            "one step on a tensor": (lambda x: x + 1, tensor),
            "a tensor that needs gradients": (lambda x: x * 2 + 1, torch.tensor(x, requires_grad=True)),
            "writes to a tensor": (lambda x, step: x.mul_(0.9).add_(step), tensor.clone(), tensor),
            "a branch, in torch's words": (normalise_in_torch, tensor),
            "a branch, in NumPy's words": (normalise, tensor),
            "a tensor that needs NumPy": (lambda x: np.where(x > 0, x, 0), tensor),
        }
        for name, (function, *arguments) in cases.items():
            calls = {"plain": partial(function, *arguments), "fused": partial(perflab.fuse(function), *arguments)}
            for _ in range(50):
                calls["fused"]()
            plain, fused = map(best, time_calls(calls, effort).values())
            show(f"{name}, {side} a side", f"{plain * 1e6:.1f} us", f"{(fused - plain) * 1e6:+.1f} us")


if __name__ == "__main__":
    functions = models, first_pass, conv, special_convs, conv3d, dispatch, upsample, fusion, rows, no_gain
    tables = {each.__name__: each for each in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("names", nargs="*", help="models, workloads or formulas, in place of the table's own")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    perflab.set_num_threads(arguments.threads)
    tables[arguments.table](arguments.names, Effort(arguments.rounds, 0.003))

"""`python -m benchmarks.scaling [--threads N ...] [--out FILE.csv]`: time by thread count, beside torch.

Every answer is checked against torch's. torch gets the same count, up to the processors that there are.
"""

import argparse
import copy
from functools import partial

import pandas as pd
import torch
from torch import nn

import perflab
import perflab.torch
from perflab.backends.cpu.host import allowed_processors, host_target
from perflab.measure.checking import check_answer
from perflab.measure.timing import Effort, best, time_calls
from perflab.torch.architectures import bundled_model


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def conv(x, *options, **named):
    layer = nn.Conv2d(x.shape[1], *options, **named).to(memory_format=torch.channels_last)
    ours = perflab.Conv2d(layer.weight.detach(), layer.bias.detach(), layer.stride, layer.padding, groups=layer.groups)
    return partial(ours, x), partial(layer, x)


def upsample():
    x, size = torch.randn(1, 16, 48, 48, 32), (96, 96, 64)
    return partial(perflab.upsample_trilinear, x, size), partial(nn.functional.interpolate, x, size, mode="trilinear")


def swiglu():
    def formula(a, b):
        return a * torch.sigmoid(a) * b

    a, b = torch.randn(2, 1 << 21)
    return partial(perflab.fuse(formula, strict=True), a, b), partial(formula, a, b)


def model(name):
    module, x = bundled_model(name), image(1, 3, 224, 224)
    in_torch = copy.deepcopy(module).to(memory_format=torch.channels_last)
    return partial(perflab.torch.optimize(module, progress=False), x), partial(in_torch, x)


CASES = {
    "conv 3x3, 64 to 64, 56 px": lambda: conv(image(1, 64, 56, 56), 64, 3, padding=1),
    "conv 3x3, 256 to 256, 14 px": lambda: conv(image(1, 256, 14, 14), 256, 3, padding=1),
    "conv 1x1, 256 to 128, 28 px": lambda: conv(image(1, 256, 28, 28), 128, 1),
    "depthwise 3x3, 144, 56 px": lambda: conv(image(1, 144, 56, 56), 144, 3, padding=1, groups=144),
    "trilinear upsample": upsample,
    "fused SwiGLU": swiglu,
    "resnet18": partial(model, "resnet18"),
    "mobilenet_v2": partial(model, "mobilenet_v2"),
}


def measured(name, calls, threads, rounds):
    perflab.set_num_threads(threads)
    torch.set_num_threads(min(threads, allowed_processors()))
    contenders = dict(zip(("perflab", "torch"), calls, strict=True))
    # A model's first call at a new thread count plans it again.
    for _ in range(2):
        check_answer(name, contenders["perflab"]().numpy(), contenders["torch"]().double().numpy(), 1e-3)
    samples = time_calls(contenders, Effort(rounds, 0.003), pool_of=lambda contender: contender)
    times = {f"{contender}_ms": 1e3 * best(each) for contender, each in samples.items()}
    return {"machine": host_target().name, "processors": allowed_processors(), "case": name, "threads": threads} | times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    powers_of_two = [1 << power for power in range(allowed_processors().bit_length())]
    parser.add_argument("--threads", type=int, nargs="+", default=powers_of_two)
    parser.add_argument("--only", nargs="+", help="words that a case's name must start with")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--out", help="a CSV file, which is written again after each case")
    arguments, rows = parser.parse_args(), []
    torch.set_grad_enabled(False)
    for name, make in CASES.items():
        if not arguments.only or name.startswith(tuple(arguments.only)):
            calls = make()
            rows += [measured(name, calls, threads, arguments.rounds) for threads in arguments.threads]
            if arguments.out:
                pd.DataFrame(rows).to_csv(arguments.out, index=False)
    table = pd.DataFrame(rows).pivot_table(["perflab_ms", "torch_ms"], "case", "threads", sort=False)
    print(f"{host_target().name}, {allowed_processors()} processors", table.to_string(float_format="%.3g"), sep="\n")


if __name__ == "__main__":
    main()

"""What each activation adds to a linear layer on tokens, and to a narrow 1x1 conv, inside an optimized module.

python -m benchmarks.epilogue_figures
"""

from functools import partial

import torch
from torch import nn

import perflab
from perflab.measure.timing import EFFORTS, best, time_calls

ACTIVATIONS = {
    "none": nn.Identity(),
    "Hardswish": nn.Hardswish(),
    "SiLU": nn.SiLU(),
    "sigmoid": nn.Sigmoid(),
    "tanh-GELU": nn.GELU("tanh"),
    "Mish": nn.Mish(),
    "GELU": nn.GELU(),
}
LAYERS = {
    "linear, 3136 x 96 x 384": (nn.Linear(96, 384), torch.randn(3136, 96)),
    "1x1, 64 to 64 at 56 px": (nn.Conv2d(64, 64, 1), torch.randn(1, 64, 56, 56).to(memory_format=torch.channels_last)),
}


def main() -> None:
    torch.set_num_threads(perflab.get_num_threads())
    for label, (layer, x) in LAYERS.items():
        calls = {}
        for name, activation in ACTIVATIONS.items():
            fast = perflab.torch.optimize(nn.Sequential(layer, activation).eval(), progress=False)
            fast(x)
            calls[name] = partial(fast, x)
        seconds = {name: best(rounds) for name, rounds in time_calls(calls, EFFORTS["standard"]).items()}
        plain = seconds.pop("none")
        print(
            f"{label}: {plain * 1e6:.0f} us;",
            ", ".join(f"{name} {each / plain - 1:+.0%}" for name, each in seconds.items()),
        )


if __name__ == "__main__":
    with torch.no_grad():
        main()

"""`python -m benchmarks.input_figures`: what the values of its input cost Winograd, for docs/performance.md."""

from functools import partial

import numpy as np

import perflab
from perflab.core.layout import arranged
from perflab.measure.timing import Effort, best, time_calls

CHANNELS, SIDE = 64, 96


def cases():
    """The input and the weights of each."""
    rng, shape = np.random.default_rng(0), (1, CHANNELS, SIDE, SIDE)
    noise, weight = rng.standard_normal(shape), rng.standard_normal((CHANNELS, CHANNELS, 3, 3))
    rows, columns = np.indices((SIDE, SIDE)) - SIDE // 2
    disc, mask = np.hypot(rows, columns) < 0.36 * SIDE, rng.random(shape) < 0.01
    return {
        "normal noise": (noise, weight),
        "the same after a ReLU": (np.maximum(noise, 0), weight),
        "a disc of noise on a background of 0": (np.where(disc, noise, 0), weight),
        "a disc of noise on a background of -3024": (np.where(disc, noise, -3024), weight),
        "a mask with 1% set, under a filter of ones": (mask, np.ones_like(weight)),
        "that mask under random filters": (mask, weight),
        "noise under filters that are 90% zeros": (noise, weight * (rng.random(weight.shape) < 0.1)),
        "NaN everywhere": (noise * np.nan, weight),
    }


def main():
    calls = {}
    for name, (x, weight) in cases().items():
        layer, image = perflab.Conv2d(weight.astype(np.float32), padding=1), arranged(x, "channels_last", np.float32)
        calls[name] = partial(layer, image, kernel="winograd_f4")
    calls["any input, by direct_channels"] = partial(layer, image, kernel="direct_channels")
    seconds = {name: best(rounds) for name, rounds in time_calls(calls, Effort(20, 0.01)).items()}
    for name, each in seconds.items():
        print(f"| {name} | {each * 1e3:.2f} | {each / seconds['normal noise']:.2f} |")


if __name__ == "__main__":
    main()

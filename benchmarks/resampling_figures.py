"""`python -m benchmarks.resampling_figures`: memory and scaling of `interpolate_argmax`, for docs/performance.md.

It fails if 100 classes take over 100 MiB beyond their logits on the way to 256^3 labels, or if ten times the volume
takes over twelve times as long. It needs about 1 GiB of memory.
"""

import sys
import tracemalloc
from functools import partial

import numpy as np

import perflab
from perflab.measure.timing import Effort, best, time_calls

CLASSES, MOST_MIB, MOST_RATIO = 100, 100, 12
# The sides of the logits and of the labels. The larger of each is ten times the smaller's volume.
SMALL, LARGE = (58, 119), (125, 256)


def labelling(logits_side, labels_side):
    logits = np.random.default_rng(0).random((1, CLASSES, *[logits_side] * 3), np.float32)
    return partial(perflab.interpolate_argmax, logits, labels_side)


def main():
    small, large = labelling(*SMALL), labelling(*LARGE)
    perflab.interpolate_argmax(np.zeros((1, 2, 5, 5, 5), np.float32), 9)  # compiling is not counted
    tracemalloc.start()
    large()
    mib = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    seconds = {
        name: best(rounds) for name, rounds in time_calls({"small": small, "large": large}, Effort(5, 0.1)).items()
    }
    ratio = seconds["large"] / seconds["small"]
    print(f"{CLASSES} classes to {LARGE[1]}^3 labels: {mib:.1f} MiB beyond the input, the labels included")
    print(
        f"{(LARGE[1] / SMALL[1]) ** 3:.2f} times the volume takes {ratio:.1f} times as long: "
        f"{seconds['small'] * 1e3:.1f} and {seconds['large'] * 1e3:.1f} ms on {perflab.get_num_threads()} thread(s)"
    )
    return int(mib > MOST_MIB or ratio > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())

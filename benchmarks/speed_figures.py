"""`python -m benchmarks.speed_figures`: share of peak, scaling, idling and start-up, for docs/performance.md."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial

import numpy as np

import perflab
from perflab.backends.cpu.pool import current_target
from perflab.core.layout import arranged
from perflab.measure.limits import CONTROL_STEPS, control, flops_in
from perflab.measure.timing import Effort, best, time_calls
from perflab.ops.upsample.problem import UpsampleProblem
from tests.helpers import peak_bytes, public_call

NETWORKS = "resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0"
FIRST_CONV = "import numpy as np, {0}; x, w = np.ones((1, 64, 56, 56), 'f4'), np.ones((64, 64, {1}, {1}), 'f4')\n"
TIMED = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def share_of_peak(threads):
    perflab.set_num_threads(threads)
    problems = {layer.problem for name in NETWORKS for layer in perflab.load_workload(name).layers}
    wanted = [p for p in problems if p.taps == 1 and min(p.channels, p.filters) >= 64 and p.output_shape[2] >= 14]
    calls = {p: public_call(p, p.random_inputs()) for p in wanted} | {"peak": control(current_target())}
    seconds = {key: best(rounds) for key, rounds in time_calls(calls, Effort(60, 0.003)).items()}
    peak = flops_in(current_target(), CONTROL_STEPS) / seconds["peak"]
    shares = sorted(p.flops / seconds[p] / peak for p in wanted)
    print(f"1x1, {threads} thread(s), peak {peak / 1e9:.0f} GFLOP/s: median {statistics.median(shares):.0%},", end=" ")
    print(f"least {shares[0]:.0%}, {sum(share < 0.85 for share in shares)} of {len(shares)} under 85%")


def scaling():
    convs = {layer.name: layer.problem for layer in perflab.load_workload("resnet50").layers}
    pairs = {
        name: [replace(convs[name], input_shape=(n, *convs[name].input_shape[1:])) for n in (4, 40)]
        for name in ("conv3", "conv14")
    }
    for backward in (False, True):
        volumes = [((1, 8, depth, 64, 64), (2 * depth, 128, 128)) for depth in (32, 320)]
        problems = [UpsampleProblem(backward, *v, None, False, np.dtype("f4"), "channels_first") for v in volumes]
        pairs[problems[0].operation] = problems
    for name, problems in pairs.items():
        outs = [arranged(np.ones(p.output_shape, p.dtype), p.layout) for p in problems]
        calls = [partial(public_call(p, p.random_inputs()), out=out) for p, out in zip(problems, outs, strict=True)]
        small, large = map(best, time_calls(dict(enumerate(calls)), Effort(8, 0.01)).values())
        print(
            f"{name} at ten times the size: time x{large / small:.1f}, scratch KiB",
            [peak_bytes(c) >> 10 for c in calls],
        )
    time.sleep(0.1)
    used = time.process_time()
    time.sleep(2)
    print(f"CPU time in 2 idle seconds: {1e3 * (time.process_time() - used):.2f} ms")


def process(code, cache):
    """The whole process's seconds, and those of the timed statement."""
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PERFLAB_CACHE_DIR": cache})
    return time.perf_counter() - start, float(printed)


def start_up():
    for side in (1, 3):
        ours = FIRST_CONV.format("perflab", side) + TIMED.format("perflab.conv2d(x, w)")
        peer = FIRST_CONV.format("torch", side) + TIMED.format("torch.conv2d(*map(torch.from_numpy, (x, w)))")
        rounds = []
        for _ in range(5):
            with tempfile.TemporaryDirectory() as cache:
                rounds.append((process(ours, cache)[1], process(ours, cache)[0], process(peer, cache)[0]))
        cold, warm, torch = map(statistics.median, zip(*rounds, strict=True))
        print(f"{side}x{side}: first call, cold cache {cold:.1f} s; a warm process {warm:.2f} s, torch's {torch:.2f} s")


if __name__ == "__main__":
    share_of_peak(1)
    share_of_peak(2)
    scaling()
    start_up()

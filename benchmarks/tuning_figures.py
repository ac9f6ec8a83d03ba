"""`python -m benchmarks.tuning_figures [NAME ...]`: a tuning's regret and overhead, for docs/performance.md.

Each operation is tuned for 30 s. Its candidates are then timed again, in this process, on sizes drawn at random.
"""

import statistics
import sys
import timeit
from functools import partial

import numba
import numpy as np
import scipy.signal
import scipy.spatial

import perflab
from perflab.core.sampling import log_uniform
from perflab.measure.timing import Effort, best, time_calls

NEW_SIZES = 60
# A candidate whose first timed call is this many times the fastest's is not timed further.
FAR_BEHIND = 5


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape, dtype)


def softmax_case():
    sizes = {"rows": (1, 4096), "columns": (4, 4096)}

    def inputs(rows, columns):
        return (normal(rows, columns),)

    @perflab.operation(inputs=inputs, sizes=sizes)
    def softmax(x):
        e = np.exp(x - x.max(axis=1, keepdims=True))
        return e / e.sum(axis=1, keepdims=True)

    @softmax.kernel(params={"block": [16, 64, 256]})
    def blocked(x, block):
        out = np.empty_like(x)
        for start in range(0, len(x), block):
            rows, e = x[start : start + block], out[start : start + block]
            np.exp(np.subtract(rows, rows.max(axis=1, keepdims=True), out=e), out=e)
            e /= e.sum(axis=1, keepdims=True)
        return out

    @softmax.kernel
    @numba.njit(fastmath=True)
    def looped(x):
        out = np.empty_like(x)
        for i in range(len(x)):
            top, total = x[i].max(), np.float32(0)
            for j in range(x.shape[1]):
                out[i, j] = np.exp(x[i, j] - top)
                total += out[i, j]
            out[i] /= total
        return out

    return softmax, inputs, sizes


def distances_case():
    sizes = {"m": (1, 1024), "n": (1, 1024), "dimensions": (1, 256)}

    def inputs(m, n, dimensions):
        return normal(m, dimensions, dtype=np.float64), normal(n, dimensions, dtype=np.float64) + 1

    @perflab.operation(inputs=inputs, sizes=sizes)
    def squared_distances(a, b):
        return scipy.spatial.distance.cdist(a, b, "sqeuclidean")

    @squared_distances.kernel
    def gemm(a, b):
        out = a @ (-2 * b.T)
        out += np.einsum("ij,ij->i", a, a)[:, None]
        out += np.einsum("ij,ij->i", b, b)
        return out

    @squared_distances.kernel
    def broadcast(a, b):
        return np.stack([((row - b) ** 2).sum(axis=1) for row in a])

    @squared_distances.kernel
    @numba.njit(fastmath=True)
    def looped(a, b):
        out = np.empty((len(a), len(b)))
        for i in range(len(a)):
            for j in range(len(b)):
                total = 0.0
                for k in range(a.shape[1]):
                    total += (a[i, k] - b[j, k]) ** 2
                out[i, j] = total
        return out

    return squared_distances, inputs, sizes


def filter_case():
    sizes = {"samples": (16, 200_000), "taps": (2, 4096)}

    def inputs(samples, taps):
        return normal(samples, dtype=np.float64), normal(taps, dtype=np.float64)

    @perflab.operation(inputs=inputs, sizes=sizes)
    def fir_filter(signal, taps):
        return np.convolve(signal, taps)

    fir_filter.kernel(scipy.signal.fftconvolve)
    fir_filter.kernel(scipy.signal.oaconvolve)

    @fir_filter.kernel
    @numba.njit(fastmath=True)
    def shifted(signal, taps):
        out = np.zeros(len(signal) + len(taps) - 1)
        for k in range(len(taps)):
            window = out[k:]
            for i in range(len(signal)):
                window[i] += taps[k] * signal[i]
        return out

    return fir_filter, inputs, sizes


CASES = {"softmax": softmax_case, "distances": distances_case, "filter": filter_case}


def plain_calls(operation, arguments):
    """Each candidate's own function, with nothing of perflab's around it."""
    variants = (candidate.build().routines[0] for candidate in perflab.explain(operation, *arguments).candidates)
    return {v.name: partial(v.function, *arguments, **v.parameters) for v in variants}


def times_of(operation, arguments):
    calls = plain_calls(operation, arguments)
    times = {name: best(rounds) for name, rounds in time_calls(calls, Effort(1, 0)).items()}
    near = {name: call for name, call in calls.items() if times[name] < FAR_BEHIND * min(times.values())}
    return times | {name: best(rounds) for name, rounds in time_calls(near, Effort(8, 0.002)).items()}


def overhead(operation, arguments):
    picked = plain_calls(operation, arguments)[perflab.explain(operation, *arguments).chosen]
    calls = {"picked": picked, "operation": partial(operation, *arguments)}
    batches = {name: partial(timeit.Timer(call).timeit, 100) for name, call in calls.items()}
    times = {name: best(rounds) / 100 for name, rounds in time_calls(batches, Effort(500, 0)).items()}
    return times["operation"] - times["picked"]


def main(names):
    for name in names or CASES:
        (operation, inputs, sizes), rng, ratios = CASES[name](), np.random.default_rng(1), []
        tuning = operation.tune(seconds=30, progress=False)
        print(tuning)
        for _ in range(NEW_SIZES):
            arguments = inputs(**{size: log_uniform(rng, *ends) for size, ends in sizes.items()})
            times = times_of(operation, arguments)
            times["chosen"] = times[perflab.explain(operation, *arguments).chosen]
            ratios.append({candidate: seconds / min(times.values()) for candidate, seconds in times.items()})
        regrets = {candidate: statistics.geometric_mean(each[candidate] for each in ratios) for candidate in ratios[0]}
        chosen, single = regrets.pop("chosen"), min(regrets, key=regrets.get)
        extra = overhead(operation, inputs(**{size: ends[0] for size, ends in sizes.items()}))
        print(
            f"Afterwards, on {NEW_SIZES} new sizes: regret {chosen:.3f} (worst size "
            f"{max(each['chosen'] for each in ratios):.2f}), against {regrets[single]:.3f} for {single} alone. "
            f"A repeated call adds {extra * 1e6:.2f} us.\n"
        )


if __name__ == "__main__":
    main(sys.argv[1:])

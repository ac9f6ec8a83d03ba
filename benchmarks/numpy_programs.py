"""`python -m benchmarks.numpy_programs [NAME ...]`: whole NumPy programs under the plain decorator.

They are in the style of NPBench: time steps, writes in place, branches on data, and calls of BLAS. Each is called until
the decorator has settled, is checked against the undecorated program, and is then timed beside it.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import perflab
from perflab.core.arguments import items_of

RNG = np.random.default_rng(0)
# Compiling has had its turn by then.
SETTLING_SECONDS, ROUNDS = 5.0, 7
Array = np.ndarray


def jacobi_2d(steps: int, a: Array, b: Array) -> None:
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])


def diffuse(source: Array, target: Array) -> None:
    centre = source[1:-1, 1:-1, 1:-1]
    target[1:-1, 1:-1, 1:-1] = (
        0.125 * (source[2:, 1:-1, 1:-1] - 2.0 * centre + source[:-2, 1:-1, 1:-1])
        + 0.125 * (source[1:-1, 2:, 1:-1] - 2.0 * centre + source[1:-1, :-2, 1:-1])
        + 0.125 * (source[1:-1, 1:-1, 2:] - 2.0 * centre + source[1:-1, 1:-1, :-2])
        + centre
    )


def heat_3d(steps: int, a: Array, b: Array) -> None:
    for _ in range(steps):
        diffuse(a, b)
        diffuse(b, a)


def fdtd_2d(ex: Array, ey: Array, hz: Array, source: Array) -> None:
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def poisson(p: Array, b: Array, tolerance: float) -> int:
    """Relaxes until the change is small, which is a branch on data."""
    sweeps, change = 0, np.inf
    while change > tolerance and sweeps < 30:
        old = p.copy()
        p[1:-1, 1:-1] = 0.25 * (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - b[1:-1, 1:-1])
        p[:, -1] = p[:, -2]
        p[0, :] = 0
        change = np.sqrt(np.sum((p - old) ** 2) / np.sum(old**2))
        sweeps += 1
    return sweeps


def horizontal_diffusion(field: Array, result: Array, coefficient: Array) -> None:
    laplacian = 4.0 * field[1:-1, 1:-1] - (field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2])
    slope = laplacian[1:, 1:-1] - laplacian[:-1, 1:-1]
    flux_x = np.where(slope * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0, slope)
    slope = laplacian[1:-1, 1:] - laplacian[1:-1, :-1]
    flux_y = np.where(slope * (field[2:-2, 2:-1] - field[2:-2, 1:-2]) > 0, 0, slope)
    result[...] = field[2:-2, 2:-2] - coefficient * (flux_x[1:] - flux_x[:-1] + flux_y[:, 1:] - flux_y[:, :-1])


def arc_distance(theta_1: Array, phi_1: Array, theta_2: Array, phi_2: Array) -> Array:
    t = np.sin((theta_2 - theta_1) / 2) ** 2 + np.cos(theta_1) * np.cos(theta_2) * np.sin((phi_2 - phi_1) / 2) ** 2
    return 2 * np.arctan2(np.sqrt(t), np.sqrt(1 - t))


def softmax(x: Array) -> Array:
    powers = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return powers / np.sum(powers, axis=-1, keepdims=True)


def perceptron(x: Array, w1: Array, b1: Array, w2: Array, b2: Array) -> Array:
    hidden = x @ w1 + b1
    hidden = 0.5 * hidden * (1 + np.tanh(0.7978846 * (hidden + 0.044715 * hidden * hidden * hidden)))
    return softmax(hidden @ w2 + b2)


def gemver(a: Array, u1: Array, v1: Array, u2: Array, v2: Array, w: Array, x: Array, y: Array) -> None:
    a += np.outer(u1, v1) + np.outer(u2, v2)
    x += 1.2 * y @ a
    w += 1.5 * a @ x


def n_body(position: Array, velocity: Array, mass: Array, steps: int) -> None:
    for _ in range(steps):
        x, y, z = position[:, 0:1], position[:, 1:2], position[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        squared = dx**2 + dy**2 + dz**2 + 0.01
        pull = 1 / (squared * np.sqrt(squared))
        velocity += 0.01 * np.hstack(((dx * pull) @ mass, (dy * pull) @ mass, (dz * pull) @ mass))
        position += 0.01 * velocity


def mandelbrot(real: Array, imaginary: Array, steps: int) -> Array:
    x, y, counts = np.zeros_like(real), np.zeros_like(real), np.zeros(real.shape, np.int64)
    for n in range(steps):
        inside = x * x + y * y < 4.0
        counts[inside] = n
        x[inside], y[inside] = (
            x[inside] ** 2 - y[inside] ** 2 + real[inside],
            2 * x[inside] * y[inside] + imaginary[inside],
        )
    return counts


def k_means(points: Array, centres: Array, steps: int) -> Array:
    for _ in range(steps):
        labels = ((points[:, None, :] - centres[None]) ** 2).sum(axis=2).argmin(axis=1)
        totals = np.zeros_like(centres)
        for axis in range(points.shape[1]):
            totals[:, axis] = np.bincount(labels, points[:, axis], len(centres))
        centres = totals / np.maximum(np.bincount(labels, minlength=len(centres)), 1)[:, None]
    return centres


def floyd_warshall(path: Array) -> None:
    for k in range(path.shape[0]):
        path[:] = np.minimum(path, np.add.outer(path[:, k], path[k, :]))


def cholesky(a: Array) -> None:
    """One element at a time, so nothing can gain."""
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


def uniform(*shapes: tuple[int, ...], dtype: type = np.float64) -> list[Array]:
    return [RNG.random(shape).astype(dtype) for shape in shapes]


PROGRAMS: dict[Callable[..., Any], Callable[[], list[Any]]] = {
    jacobi_2d: lambda: [40, *uniform(*[(500, 500)] * 2)],
    heat_3d: lambda: [15, *uniform(*[(70, 70, 70)] * 2)],
    fdtd_2d: lambda: uniform(*[(500, 600)] * 3, (30,)),
    poisson: lambda: [*uniform(*[(600, 600)] * 2), 1e-3],
    horizontal_diffusion: lambda: uniform((132, 132, 80), *[(128, 128, 80)] * 2),
    arc_distance: lambda: uniform(*[(1_000_000,)] * 4),
    softmax: lambda: uniform((16, 16, 128, 128), dtype=np.float32),
    perceptron: lambda: uniform((4096, 32), (32, 1024), (1024,), (1024, 32), (32,), dtype=np.float32),
    gemver: lambda: uniform((1500, 1500), *[(1500,)] * 7),
    n_body: lambda: [*uniform((700, 3), (700, 3), (700, 1)), 5],
    mandelbrot: lambda: [*np.meshgrid(np.linspace(-2, 0.5, 400), np.linspace(-1.2, 1.2, 400)), 40],
    k_means: lambda: [*uniform((20_000, 16), (16, 16)), 3],
    floyd_warshall: lambda: [RNG.integers(1, 999, (400, 400), np.int32)],
    cholesky: lambda: [np.cov(RNG.random((100, 300))) + np.eye(100)],
}


def outcome(function: Callable[..., Any], arguments: list[Any]) -> tuple[float, list[Any]]:
    """The seconds of one call on copies, and its results followed by its arguments."""
    copies = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
    started = time.perf_counter()
    result = function(*copies)
    return time.perf_counter() - started, [each for each in (*items_of(result), *copies) if each is not None]


def report(program: Callable[..., Any]) -> str:
    fused, arguments = perflab.fuse(program), PROGRAMS[program]()
    expected, spent, first = outcome(program, arguments)[1], 0.0, "never"
    while spent < SETTLING_SECONDS and fused.stats.fused_calls < 6:
        seconds, got = outcome(fused, arguments)
        for ours, theirs in zip(got, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3 if np.asarray(theirs).itemsize == 4 else 1e-9, atol=1e-9)
        if fused.stats.fused_calls and first == "never":
            first = f"{spent:.1f} s"
        spent += seconds
    before = fused.stats.fused_calls
    rounds = [[outcome(function, arguments)[0] for function in (program, fused)] for _ in range(ROUNDS)]
    plain, decorated = np.min(rounds, axis=0)
    extent = "none" if fused.stats.fused_calls == before else "partly" if fused.stats.fallbacks else "wholly"
    times = f"{plain * 1e3:9.1f}{decorated * 1e3:11.1f}{plain / decorated:7.2f}"
    return f"{program.__name__:<22}{times}  {extent:<8}{first:<8}{fused.stats.compiles}"


if __name__ == "__main__":
    print(f"{'':<22}{'NumPy ms':>9}{'fused ms':>11}{'gain':>7}  {'fused':<8}{'after':<8}loops")
    for each in PROGRAMS:
        if each.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(report(each), flush=True)

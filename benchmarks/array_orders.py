"""`python -m benchmarks.array_orders [WORD ...]`: fused loops on arrays in different orders, and on short axes.

Each case is checked, and then timed beside NumPy and beside a fused copy of as many bytes, which stands for the speed
of memory. The last column is its time over the price that `explain` gives. Words pick the cases that contain one.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import perflab
from perflab.measure.timing import Effort, best, time_calls

Array = np.ndarray
EFFORT = Effort(rounds=5, seconds=0.004)


def random(*shape: int, dtype: str = "float32") -> Array:
    return (200 * np.random.default_rng(shape).random(shape, np.float32)).astype(dtype)


def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp((x - x.max(axis, keepdims=True)) * 0.1)
    return powers / powers.sum(axis, keepdims=True)


def normalised(x: Array, axis: int = -1) -> Array:
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def distances(a: Array, b: Array) -> Array:
    return np.sqrt(((a[:, None] - b[None]) ** 2).sum(-1))


def reordered(x: Array, *axes: int) -> Array:
    return np.ascontiguousarray(x.transpose(axes))


def cases() -> dict[str, tuple[Callable[..., Any], Callable[[], list[Any]]]]:
    def given(*shapes: tuple[int, ...], dtype: str = "float32") -> Callable[[], list[Any]]:
        return lambda: [random(*shape, dtype=dtype) for shape in shapes]

    def image(*others: tuple[int, ...]) -> Callable[[], list[Any]]:
        return lambda: [random(1080, 1920, 3, dtype="uint8"), *(random(*shape) for shape in others)]

    rgb = (1080, 1920, 3)
    found: dict[str, tuple[Callable[..., Any], Callable[[], list[Any]]]] = {
        "a + b.T, 2048": (lambda a, b: a * 2 + b.T, given((2048, 2048), (2048, 2048))),
        "a + b.T, 1501 x 999": (lambda a, b: a * 2 + b.T, given((1501, 999), (999, 1501))),
        "a + b.T, 1000, float64": (lambda a, b: a * 2 + b.T, given((1000, 1000), (1000, 1000), dtype="float64")),
        "a + b.T, 200": (lambda a, b: a * 2 + b.T, given((200, 200), (200, 200))),
        "a + rot90(b)": (lambda a, b: a * 2 + b[:, ::-1].T, given((1200, 1200), (1200, 1200))),
        "a + b[::-1]": (lambda a, b: a * 2 + b[::-1], given((2_000_001,), (2_000_001,))),
        "two layouts": (lambda a, b: a * 2 + b.swapaxes(1, 3), given((2, 96, 56, 56), (2, 56, 56, 96))),
        "three orders": (lambda a, b, c: a * b.T + c.swapaxes(1, 2), given(*[(130, 130, 130)] * 3)),
        "RGB, normalised": (lambda x, mean, scale: (x - mean) * scale, given(rgb, (3,), (3,))),
        "RGB bytes, normalised": (lambda x, mean, scale: (x - mean) * scale, image((3,), (3,))),
        "RGB bytes, to planes": (lambda x, mean: reordered(x, 2, 0, 1) - mean, image((3, 1, 1))),
        "RGB bytes, grey": (lambda x, weights: (x * weights).sum(-1), image((3,))),
        "RGB, grey by slices": (lambda x: 0.3 * x[..., 0] + 0.6 * x[..., 1] + 0.1 * x[..., 2], given(rgb)),
        "RGB, from BGR": (lambda x: x[..., ::-1] * 0.5, given(rgb)),
        "RGBA, blended": (lambda x: x[..., :3] * x[..., 3:], given((1080, 1920, 4))),
        "RGB, mean colour": (lambda x: x.mean((0, 1)), given(rgb)),
        "3-vectors, lengths": (lambda x: np.sqrt((x * x).sum(-1)), given((1 << 20, 3))),
        "3-vectors, unit, float64": (
            lambda x: x / np.sqrt((x * x).sum(-1, keepdims=True)),
            given((500_000, 3), dtype="float64"),
        ),
        "3-vectors, distances": (distances, given((1500, 3), (1500, 3))),
        "softmax over 14 channels": (partial(softmax, axis=1), given((1, 14, 48, 64, 64))),
        "layer norm over 96 channels": (partial(normalised, axis=1), given((2, 96, 56, 56))),
        "layer norm over 768 channels": (partial(normalised, axis=1), given((4, 768, 14, 14))),
        "layer norm of 96": (normalised, given((6272, 96))),
        "sum over a middle axis": (lambda x: x.sum(1), given((200, 300, 40))),
        "sum of a * b.T": (lambda a, b: (a * b.T).sum(1), given((1500, 1500), (1500, 1500))),
        "argmax of 10": (lambda x: x.argmax(-1), given((200_000, 10))),
        "argmax of 1000": (lambda x: x.argmax(-1), given((2000, 1000))),
        "argmax over 21 channels": (lambda x: x.argmax(1), given((1, 21, 300, 300))),
        "argmax of all": (lambda x: x.argmax(), given((2000, 1000))),
        "pixel shuffle": (lambda x: reordered(x, 0, 3, 1, 4, 2), given((16, 2, 2, 128, 128))),
        "pixel shuffle, channels last": (lambda x: reordered(x, 0, 3, 1, 4, 2), given((128, 128, 16, 2, 2))),
        "tanh of 3,000": (lambda x: np.tanh(x) * x, given((3000,))),
        "tanh of 100,000": (lambda x: np.tanh(x) * x, given((100_000,))),
    }
    for n in 2, 5, 10, 20, 49, 197:
        found[f"softmax of {n}"] = softmax, given((2_000_000 // n, n))
    for n in 3, 12, 24, 64:
        found[f"{n} channels, to first"] = lambda x: reordered(x, 2, 0, 1), given((160, 160, n))
        found[f"{n} channels, to last"] = lambda x: reordered(x, 1, 2, 0), given((n, 160, 160))
        found[f"{n} channels, scaled"] = lambda x, scale: x * scale + 1, given((160, 160, n), (n,))
    return found


def report(name: str, function: Callable[..., Any], arguments: list[Any]) -> str:
    # A partial is not a Python function, so a lambda stands in front of it.
    fused = perflab.fuse(lambda *arrays: function(*arrays), strict=True)
    result = fused(*arguments)
    np.testing.assert_allclose(result, function(*arguments), rtol=2e-2, atol=1e-4, strict=True)
    half = np.ones((sum(each.nbytes for each in (*arguments, result)) + 7) // 8, np.float32)
    calls = {
        "fused": partial(fused, *arguments),
        "copy": partial(perflab.fuse(lambda x: x.copy(), strict=True), half),
    }
    ours, copy = map(best, time_calls(calls, EFFORT).values())
    (plain,) = map(best, time_calls({"numpy": partial(function, *arguments)}, Effort(rounds=2, seconds=0.001)).values())
    price = perflab.explain(fused, *arguments)["fused"].seconds
    return f"{name:<30}{ours * 1e3:9.3f}{plain / ours:9.1f}{ours / copy:9.2f}{ours / price:9.2f}"


if __name__ == "__main__":
    print(f"{'':<30}{'ms':>9}{'gain':>9}{'/ copy':>9}{'/ price':>9}")
    for label, (formula, make) in cases().items():
        if any(word in label for word in sys.argv[1:] or [""]):
            print(report(label, formula, make()), flush=True)

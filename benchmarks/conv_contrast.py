"""Seeded convs whose windows differ widely in size, and how near each comes to the promised error.

python -m benchmarks.conv_contrast 3000    # the worst share of the bound over so many seeds, by kernel
"""

import sys

import numpy as np

import perflab
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.conv.reference import reference

# Of the sum of an output's own terms' sizes.
BOUNDS = {"float32": 1e-4, "float64": 1e-12}


def background(rng, shape):
    return [
        lambda: rng.standard_normal(shape),
        lambda: np.maximum(rng.standard_normal(shape), 0),
        lambda: np.full(shape, rng.uniform(0.5, 2)),
        lambda: np.broadcast_to(rng.random(shape[2:]), shape).copy(),
        lambda: rng.standard_normal(shape) * (rng.random(shape) < 0.02),
        lambda: rng.standard_normal(shape) * (rng.random((shape[1], *[1] * len(shape[2:]))) < 0.2),
    ][rng.integers(6)]()


def hot_channels(rng, channels):
    return [np.s_[:], [0], [rng.integers(channels)], [0, min(channels, 64) - 1]][rng.integers(4)]


def contrasted_input(rng, shape, hot):
    """Spots, or a region, of a contrast between 1 and a million. The `hot` channels share each bright value."""
    x, image = background(rng, shape), shape[2:]
    places = rng.random(image) < 0.04 if rng.random() < 0.6 else np.indices(image)[-1] < rng.integers(image[-1])
    bright = 10 ** rng.uniform(0, rng.choice([2, 4, 6])) * (rng.uniform(-1, 1, image) if rng.random() < 0.7 else 1)
    x[:, hot] = np.where(places, bright, x[:, hot])
    return x


def awkward_filters(rng, shape, hot):
    filters, channels, *taps = shape
    weight = [
        lambda: rng.standard_normal(shape),
        lambda: rng.random(shape),
        lambda: np.ones(shape) * rng.random((filters, *[1] * len(shape[1:]))),
        lambda: np.ones(shape) * rng.standard_normal((filters, 1, *taps)),
        lambda: rng.standard_normal(shape) ** 5,
    ][rng.integers(5)]()
    weight *= [
        lambda: 1,
        lambda: 1,
        lambda: rng.random(shape) < 0.1,
        lambda: np.where(rng.random((filters, 1, *taps)) < 0.2, 1, 10.0 ** -rng.integers(1, 9)),
        lambda: np.eye(filters, channels).reshape(filters, channels, *[1] * len(taps)) * (rng.random(taps) < 0.3),
    ][rng.integers(5)]()
    if rng.random() < 0.4:
        # What the hot channels share then cancels in the sum.
        weight[:, hot] -= weight[:, hot].mean(1, keepdims=True)
    return weight


def case(seed, x_shape, weight_shape, dtype="float32"):
    """The input, the weights and the bias."""
    rng = np.random.default_rng(seed)
    hot = hot_channels(rng, weight_shape[1])
    x, weight = contrasted_input(rng, x_shape, hot), awkward_filters(rng, weight_shape, hot)
    if rng.random() < 0.3:
        scales = 10 ** rng.uniform(-6, 6, (weight_shape[1], *[1] * len(x_shape[2:])))
        x, weight = x * np.concatenate([scales] * (x_shape[1] // len(scales))), weight / scales ** rng.integers(2)
    if rng.random() < 0.2:
        x, weight = x * 10 ** rng.uniform(-22, 20), weight * 10 ** rng.uniform(-2, 2)
    bias = rng.standard_normal(len(weight)) * rng.choice([0, 0, 1e-3, 1])
    return x.astype(dtype), weight.astype(dtype), bias.astype(dtype)


def exact_and_sizes(x, weight, bias, stride=1, padding=0, dilation=1, groups=1):
    """The result in float64, and the sum of the sizes of each output's terms."""
    options = ConvOptions.checked(weight.shape, stride, padding, dilation, groups)
    problem = ConvProblem.of(options, x.shape, x.dtype, "channels_first", False)
    return reference(problem, x, weight, bias), reference(problem, abs(x), abs(weight), abs(bias))


def share_of_bound(result, exact, sizes):
    """That of the worst output. Terms that underflow are forgiven."""
    allowed = BOUNDS[result.dtype.name] * sizes + np.where(sizes > 0, float(np.finfo(result.dtype).tiny), 1e-300)
    return (abs(result - exact) / allowed).max()


def main(seeds):
    for kernel, stride in ("winograd_f4", 1), ("winograd_f2", 1), ("winograd_stride_2", 2), ("direct_channels", 1):
        shares = []
        for seed in range(seeds):
            channels = (3, 16, 64, 128)[seed % 4]
            arrays = case(seed, (1, channels, 24, 24), (16, channels, 3, 3))
            result = perflab.conv2d(*arrays, stride, 1, kernel=kernel)
            shares.append(share_of_bound(result, *exact_and_sizes(*arrays, stride, 1)))
        worst = np.argsort(shares)[::-1][:5]
        print(kernel, ", ".join(f"{shares[seed]:.2f} (seed {seed})" for seed in worst))


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Numba kernels for `perflab.diagnose`: slow ones, with each cause named in a comment on its line, and good ones."""

import inspect
import math

import numpy as np
from numba import njit, prange

import perflab

# Each kernel, with a function that makes its arguments from about how many elements they should have.
SLOW, GOOD = {}, {}


def given(table, make):
    def register(kernel):
        table[kernel.__name__] = kernel, make
        return kernel

    return register


def marked_causes(kernel):
    """Each cause and its line, in the kernel and in the helpers that it calls."""
    lines, start = inspect.getsourcelines(kernel.py_func)
    comments = [(line.partition("  # ")[2].strip(), number) for number, line in enumerate(lines, start)]
    helpers = [each for name in kernel.py_func.__code__.co_names if hasattr(each := globals().get(name), "py_func")]
    own = {(cause, number) for comment, number in comments if comment for cause in comment.split(", ")}
    return own.union(*map(marked_causes, helpers))


def vector(n, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).random(n) + 0.5).astype(dtype)


def square(n, dtype=np.float32, seed=0):
    side = math.isqrt(n)
    return vector(side * side, dtype, seed).reshape(side, side)


def in_and_out(n):
    return vector(n), vector(n, seed=1)


def two_in_and_out(n):
    return vector(n), vector(n, seed=1), vector(n, seed=2)


def cubic_work(n):
    return tuple(square(int(n ** (2 / 3)) * 8, seed=seed) for seed in range(3))


@given(SLOW, lambda n: (vector(n),))
@njit
def float_sum(x):
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i]  # reduction
    return total


@given(SLOW, lambda n: (vector(n, np.float64), vector(n, np.float64, 1)))
@njit
def squared_distance(x, y):
    i, total = 0, 0.0
    while i < len(x):
        gap = x[i] - y[i]
        total = total + gap * gap  # reduction
        i += 1
    return total


@given(SLOW, lambda n: (square(n), vector(math.isqrt(n)), vector(math.isqrt(n))))
@njit
def matrix_by_vector(a, x, out):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[i] += a[i, j] * x[j]  # reduction


@given(SLOW, lambda n: (square(n),))
@njit(parallel=True)
def threaded_row_sums(a):
    out = np.empty(len(a), a.dtype)
    for i in prange(len(a)):
        total = np.float32(0)
        for j in range(a.shape[1]):
            total += a[i, j]  # reduction
        out[i] = total
    return out


@given(SLOW, two_in_and_out)
@njit
def division(x, y, out):
    for i in range(len(x)):
        out[i] = x[i] / y[i]  # division check


@njit
def softsign(value):
    return value / (np.float32(1) + value * value)  # division check


@given(SLOW, in_and_out)
@njit
def divides_in_a_helper(x, out):
    for i in range(len(x)):
        out[i] = softsign(x[i])


@given(SLOW, lambda n: (square(n), (np.float32(1), np.float32(2))))
@njit
def contrast(image, ends):
    out = np.empty_like(image)
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            out[i, j] = (image[i, j] - ends[0]) / (image[i, j] + ends[1])  # division check
    return out


@given(SLOW, lambda n: (*in_and_out(n), 3))
@njit
def lagged(x, out, lag):
    for i in range(len(x) - lag):
        out[i] = x[i + lag] - x[i]  # negative index


@given(SLOW, lambda n: ((vector(n) * 100).astype(np.int32), np.arange(0, n, 500)))
@njit
def segment_sums(values, starts):
    out = np.zeros(len(starts) - 1, np.int64)
    for segment in range(len(out)):
        total = 0
        for j in range(starts[segment], starts[segment + 1]):
            total += values[j]  # negative index
        out[segment] = total
    return out


@given(SLOW, lambda n: (square(n), square(n), (2, 3)))
@njit
def shifted_image(image, out, shift):
    down, right = shift
    for row in range(len(image) - down):
        column = 0
        while column < image.shape[1] - right:
            out[row, column] = image[row + down, column + right]  # negative index
            column += 1


@given(SLOW, lambda n: (square(n), square(n)))
@njit
def down_the_columns(a, out):
    for j in range(a.shape[1]):
        for i in range(a.shape[0]):
            out[i, j] = a[i, j] * a[i, j]  # strided access


@given(SLOW, cubic_work)
@njit
def product(a, b, c):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]  # strided access


@given(SLOW, lambda n: ((square(n) * 100).astype(np.int32).T,))
@njit
def row_maxima(a):
    out = np.empty(len(a), a.dtype)
    for i in range(len(a)):
        largest = a[i, 0]
        for j in range(a.shape[1]):
            largest = max(largest, a[i, j])  # strided access
        out[i] = largest
    return out


@given(SLOW, lambda n: (square(n, np.float64),))
@njit
def column_norms(a):
    out = np.empty(a.shape[1])
    for j in range(a.shape[1]):
        total = 0.0
        for i in range(a.shape[0]):
            total += a[i, j] ** 2  # strided access, reduction
        out[j] = math.sqrt(total)
    return out


@given(SLOW, in_and_out)
@njit
def polynomial(x, out):
    for i in range(len(x)):
        v = x[i]
        out[i] = ((((0.1 * v + 0.2) * v + 0.3) * v + 0.4) * v + 0.5) * v + 0.6  # float64


@given(SLOW, lambda n: (*in_and_out(n), 0.1))
@njit
def root_of_scaled(x, out, scale):
    for i in range(len(x)):
        out[i] = math.sqrt(x[i] * scale)  # float64


def make_blend(weight):
    @njit(error_model="numpy")
    def blend(x, y, out):
        for i in range(len(x)):
            out[i] = (x[i] + weight) / (2 * y[i])  # float64

    return blend


given(SLOW, two_in_and_out)(make_blend(0.25))


@given(SLOW, in_and_out)
@njit
def exponentials(x, out):
    for i in range(len(x)):
        out[i] = math.exp(x[i])  # scalar maths


@given(SLOW, lambda n: (vector(n),))
@njit
def array_tanh(x):
    return x * np.tanh(x)  # scalar maths


@given(SLOW, lambda n: (vector(n, np.float64),))
@njit(fastmath=True)
def entropy(p):
    total = 0.0
    for value in p:  # unknown layout
        total -= value * np.log(value)  # scalar maths
    return total


@given(SLOW, in_and_out)
@njit(parallel=True)
def threaded_waves(x, out):
    for i in prange(len(x)):
        out[i] = np.sin(x[i]) * math.tanh(x[i])  # scalar maths


@given(SLOW, lambda n: (vector(3 * math.isqrt(n)).reshape(-1, 3),))
@njit
def distances(points):
    out = np.empty((len(points), len(points)), points.dtype)
    for i in range(len(points)):
        for j in range(len(points)):
            out[i, j] = np.sum((points[i] - points[j]) ** 2)  # allocation
    return out


@njit
def cross(a, b):
    out = np.zeros(3, a.dtype)  # allocation
    out[0], out[1] = a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2]
    return out


@given(SLOW, lambda n: (vector(n // 3 * 3).reshape(-1, 3),))
@njit
def allocates_in_a_helper(points):
    largest = np.float32(0)
    for i in range(1, len(points)):
        largest = max(largest, cross(points[i - 1], points[i])[0])
    return largest


@given(SLOW, in_and_out)
@njit
def windows(x, out):
    for i in range(len(x) - 4):
        window = x[i : i + 4].copy()  # allocation
        out[i] = window.max()


@given(SLOW, lambda n: (vector(n),))
@njit
def iterated_sum(x):
    total = 0.0  # float64
    for value in x:  # unknown layout
        total += value  # reduction
    return total


@given(SLOW, in_and_out)
@njit("void(float32[:], float32[:])")
def declared(x, out):
    for i in range(len(x)):
        out[i] = x[i] * x[i]  # unknown layout


@given(SLOW, lambda n: (square(n)[:, 1:-1], square(n)[:, 2:]))
@njit
def on_views(a, out):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[i, j] = a[i, j] + a[i, j]  # unknown layout


@given(SLOW, lambda n: ((vector(2 * n) * 100).astype(np.int16)[::2],))
@njit
def every_other(x):
    count = 0
    for i in range(len(x)):
        count += x[i] > 100  # unknown layout
    return count


@given(SLOW, lambda n: (vector(n, np.float64), vector(n, np.float64)))
@njit
def forgot_parallel(x, out):
    for i in prange(len(x)):  # one thread
        out[i] = math.gamma(x[i])


@given(SLOW, lambda n: (np.arange(1, n // 2),))
@njit
def collatz(starts):
    total = 0
    for i in range(len(starts)):  # one thread
        n = starts[i]
        while n != 1:
            n = 3 * n + 1 if n & 1 else n >> 1
            total += 1
    return total


@njit
def escape_time(c):
    z = 0j
    for step in range(100):
        z = z * z + c
        if z.real * z.real + z.imag * z.imag > 4:
            return step
    return 100


@given(SLOW, lambda n: (np.zeros((math.isqrt(n),) * 2, np.int32),))
@njit
def mandelbrot(image):
    for i in range(image.shape[0]):  # one thread
        row = image[i]
        for j in range(len(row)):
            row[j] = escape_time(complex(j * 0.01 - 2, (i - len(image) // 2) * 0.01))


@given(SLOW, lambda n: (vector(256), (vector(n) * 100).astype(np.uint8)))
@njit(boundscheck=True, fastmath=True)
def checked(table, codes):
    total = np.float32(0)
    for i in range(len(codes)):
        total += table[codes[i]]  # bounds check
    return total


@given(SLOW, lambda n: (*in_and_out(n), 3))
@njit
def all_at_once(x, y, lag):
    total = np.float32(0)
    for i in range(len(x) - lag):
        term = math.exp(x[i + lag] * 0.5)  # scalar maths, float64, negative index
        total += term / y[i]  # reduction, division check
    return total


@given(GOOD, lambda n: (np.float32(2), *in_and_out(n)))
@njit
def axpy(a, x, y):
    for i in range(len(x)):
        y[i] += a * x[i]


@given(GOOD, in_and_out)
@njit(fastmath=True)
def dot(x, y):
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@given(GOOD, lambda n: ((vector(n) * 100).astype(np.int32),))
@njit
def integer_sum(x):
    total = 0
    for i in range(len(x)):
        total += x[i]
    return total


@given(GOOD, two_in_and_out)
@njit(error_model="numpy")
def ratio(x, y, out):
    for i in range(len(x)):
        out[i] = x[i] / y[i]


@given(GOOD, lambda n: (vector(n, np.float64), vector(n, np.float64)))
@njit
def stencil(x, out):
    left, middle, right = x[:-2], x[1:-1], x[2:]
    for i in range(len(middle)):
        out[i] = 0.25 * (left[i] + right[i]) + 0.5 * middle[i]


@given(GOOD, in_and_out)
@njit(error_model="numpy")
def sigmoid(x, out):
    one = np.float32(1)
    for i in range(len(x)):
        out[i] = one / (one + perflab.maths.exp(-x[i]))


@given(GOOD, lambda n: (square(n), vector(math.isqrt(n))))
@njit
def column_sums(a, out):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[j] += a[i, j]


@given(GOOD, lambda n: (vector(n, np.float64), vector(n, np.float64)))
@njit
def running_sum(x, out):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
        out[i] = total


@given(GOOD, lambda n: ((vector(n) * 100).astype(np.uint8), np.zeros(256, np.int64)))
@njit
def histogram(x, counts):
    for value in x:
        counts[value] += 1


@given(GOOD, in_and_out)
@njit(parallel=True, fastmath=True)
def threaded_clip(x, out):
    for i in prange(len(x)):
        out[i] = min(max(x[i], np.float32(0.7)), np.float32(1.2))


@given(GOOD, lambda n: (square(n), square(n)))
@njit
def transposed(a, out):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[i, j] = a[j, i]

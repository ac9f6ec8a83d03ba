"""Small CUDA kernels, each with one thing for the launch-bounds lab to notice."""

import os
from importlib import import_module
from pathlib import Path

import pytest

PYTHON_KERNELS = Path(__file__).parent / "kernels"


def hungry(held=100, bound="", name="hungry"):
    """Keeps `held` floats live across its loop, whose body is on line 8."""
    return f"""extern "C" __global__ void {bound} {name}(float* x, int steps) {{
    float held[{held}];
    x += threadIdx.x * {held};
#pragma unroll
    for (int i = 0; i < {held}; ++i) held[i] = x[i];
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {{
        _Pragma("unroll") for (int i = 0; i < {held}; ++i) held[i] = held[i] * held[(i + 1) % {held}] + 1;
    }}
#pragma unroll
    for (int i = 0; i < {held}; ++i) x[i] = held[i];
}}
"""


def callers(held):
    """Kernels that leave their work to functions: to one, to a chain, and to one that recurses."""
    work = hungry(held, name="work").replace('extern "C" __global__', "__device__ __noinline__")
    return f"""{work}
#define K extern "C" __global__ void __launch_bounds__(1024)
#define F __device__ __noinline__
F void through(float* x, int n) {{ work(x, n); x[n] += 1; }}
F int fibonacci(int n) {{ return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }}
K direct(float* x, int n) {{ work(x, n); }}
K chained(float* x, int n) {{ through(x, n); }}
K recursive(int* x) {{ *x = fibonacci(*x); }}
K alone(double* x) {{ *x /= x[1]; }}
"""


BY_POINTER = """__device__ void (*table[])(float*, int) = {work, through};
K by_pointer(float* x, int n) { table[n & 1](x, n); }
"""
SAXPY = """extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
TRANSPOSE = """extern "C" __global__ void BOUND transpose(const float* x, float* y, int n) {
    __shared__ float tile[32][33];
    tile[threadIdx.y][threadIdx.x] = x[(blockIdx.y * 32 + threadIdx.y) * n + blockIdx.x * 32 + threadIdx.x];
    __syncthreads();
    y[(blockIdx.x * 32 + threadIdx.y) * n + blockIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
"""
GEMM = """extern "C" __global__ void __launch_bounds__(1024) gemm(const float* a, const float* b, float* c, int n) {
    float sums[8][8] = {};
    const int row = (blockIdx.y * blockDim.y + threadIdx.y) * 8, column = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
#pragma unroll 1
    for (int k = 0; k < n; ++k)
        for (int i = 0; i < 8; ++i)
            for (int j = 0; j < 8; ++j) sums[i][j] += a[(row + i) * n + k] * b[k * n + column + j];
    for (int i = 0; i < 8; ++i)
        for (int j = 0; j < 8; ++j) c[(row + i) * n + column + j] = sums[i][j];
}
"""
# One kernel to a line. Those from `clean_` on look like the others in some way, and are not at fault.
HABITS = """#define K extern "C" __global__ void
#define EACH(T) _Pragma("unroll 1") for (T i = threadIdx.x; i < n; i += blockDim.x)
K histogram(int* x, int n) { int bins[1024]; EACH(int) bins[x[i]]++; x[0] = bins[n]; }
K scaled(float* x) { x[threadIdx.x] *= 0.1; }
K ramp(float* x) { x[threadIdx.x] = threadIdx.x * 0.1; }
K divides(int* x, int n, int width) { EACH(int) x[i] /= width; }
K wraps(long long* x, long long n) { EACH(long long) x[i] %= x[i + 1]; }
K clean_doubles(double* y, const float* x) { y[threadIdx.x] += x[threadIdx.x] * 0.1; }
K clean_sine(float* x, int n) { EACH(int) x[i] = sinf(x[i]) / x[i + 1]; }
K clean_constant(unsigned* x, int n) { EACH(int) x[i] = x[i] / 7 + __umulhi(x[i], n); }
K clean_hoisted(int* x, int n, int width) { int row = threadIdx.x / width; EACH(int) x[i] += row; }
K clean_prints(float* x) { printf("%f %d", x[0], threadIdx.x); }
K clean_prints_sine(float* x) { printf("%f %f %d", sinf(x[0]), cosf(x[1]), threadIdx.x); }
"""


def needs(package):
    """Skips a file of tests without the package, unless CI has said that it must be there."""
    return import_module(package) if "PERFLAB_TEST_PYTHON_KERNELS" in os.environ else pytest.importorskip(package)


def line_of(path, comment):
    """Where the file has that comment, as a finding names it."""
    (number,) = (n for n, line in enumerate(path.read_text().splitlines(), start=1) if line.endswith(f"# {comment}"))
    return f"{path.name}:{number}"

"""Triton kernels for the tests of launch bounds."""

import triton
import triton.language as tl

TILES = [
    triton.Config({"TILE": 32, "DEPTH": 32}, num_warps=2, num_stages=2),
    triton.Config({"TILE": 64, "DEPTH": 128}, num_warps=4, num_stages=5),
]


@triton.autotune(TILES, key=["size"])
@triton.jit
def product(a, b, out, size, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, size, DEPTH):
        terms = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows[:, None] * size + terms[None, :])
        right = tl.load(b + terms[:, None] * size + columns[None, :])
        sums = tl.dot(left, right, sums)
    tl.store(out + rows[:, None] * size + columns[None, :], sums.to(tl.float16))


product_arguments = "float16[512, 512], float16[512, 512], float16[512, 512], 512"


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr = 1024):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(x + places, columns < width, float("-inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + places, powers / tl.sum(powers), columns < width)


@triton.jit
def attention(queries, keys, values, out, length, scale, TILE: tl.constexpr = 64, HEAD: tl.constexpr = 32):
    tile = tl.arange(0, TILE)[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    own = tl.program_id(0) * TILE * HEAD + tile
    query = tl.load(queries + own)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    blend = tl.zeros((TILE, HEAD), tl.float32)
    for start in range(0, length, TILE):
        scores = tl.dot(query, tl.trans(tl.load(keys + start * HEAD + tile))) * scale
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        decay = tl.exp(peak - higher)
        total = total * decay + tl.sum(weights, 1)
        blend = blend * decay[:, None] + tl.dot(weights.to(tl.float16), tl.load(values + start * HEAD + tile))
        peak = higher
    tl.store(out + own, blend / total[:, None])


@triton.jit
def wrapped(places, period):
    return places % period  # divides


@triton.jit
def gather(x, out, count, period, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for step in range(count):
        sums += tl.load(x + wrapped(step * BLOCK + tl.arange(0, BLOCK), period))
    tl.store(out + tl.arange(0, BLOCK), sums)

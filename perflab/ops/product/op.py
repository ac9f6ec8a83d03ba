"""Both as operations: their references, and the problems that they are checked and calibrated on."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from perflab.core.arguments import frozen
from perflab.core.operation import Operation
from perflab.core.sampling import log_uniform
from perflab.ops.product import gemm_attention, gemm_stacked
from perflab.ops.product.problem import AttentionOptions, AttentionProblem, ProductProblem
from perflab.runtime.call import call

SAMPLES = 30
# Multiply-adds in a sample.
MAX_WORK = 1 << 27
FLOAT32 = np.dtype(np.float32)


def product(left: Any, right: Any, *, out: Any = None, kernel: str | None = None, device: str | None = None) -> Any:
    return call(PRODUCT, (left, right), frozen(), out, kernel, device)


def attention(
    *arrays: Any, options: AttentionOptions, out: Any = None, kernel: str | None = None, device: str | None = None
) -> Any:
    """The arrays are the query, the key, the value and any mask."""
    return call(ATTENTION, arrays, frozen(options), out, kernel, device)


def attention_reference(problem: AttentionProblem, *arrays: np.ndarray) -> np.ndarray:
    query, key, value, *mask = (array.astype(np.float64) for array in arrays)
    scale, is_causal, zeroes_blind_queries = problem.settings
    with np.errstate(invalid="ignore"):
        scores = scale * query @ key.swapaxes(-1, -2) + sum(mask)
        if is_causal:
            scores = np.where(np.tri(problem.queries, problem.keys, dtype=bool), scores, -np.inf)
        most = scores.max(-1, keepdims=True)
        weights = np.exp(scores - most)
        weights /= weights.sum(-1, keepdims=True)
        return (np.where(most == -np.inf, 0, weights) if zeroes_blind_queries else weights) @ value


def product_samples(rng: np.random.Generator, device: str) -> Iterator[ProductProblem]:
    for _ in range(SAMPLES if device == "cpu" else 0):
        m, n, k = (log_uniform(rng, 8, 512) for _ in range(3))
        yield ProductProblem((log_uniform(rng, 1, min(MAX_WORK // (m * n * k), 16)),), m, n, k, FLOAT32)


def attention_samples(rng: np.random.Generator, device: str) -> Iterator[AttentionProblem]:
    for _ in range(SAMPLES if device == "cpu" else 0):
        queries, keys, depth = log_uniform(rng, 16, 1024), log_uniform(rng, 16, 512), 8 * log_uniform(rng, 1, 16)
        heads = log_uniform(rng, 1, min(MAX_WORK // (2 * queries * keys * depth), 32))
        is_masked, options = rng.random() < 0.3, AttentionOptions(depth**-0.5)
        yield AttentionProblem((heads,), queries, keys, depth, depth, is_masked, options, FLOAT32)


def awkward_attention() -> Iterator[AttentionProblem]:
    for is_masked in (False, True):
        options = AttentionOptions(0.7, is_causal=is_masked)
        yield AttentionProblem((2, 3), 67, 401, 5, 19, is_masked, options, FLOAT32)


PRODUCT = Operation(
    function=product,
    arrays=("left", "right"),
    problem=ProductProblem.of_arguments,
    kernels=(gemm_stacked.KERNEL,),
    reference=lambda problem, left, right: left.astype(np.float64) @ right.astype(np.float64),
    samples=product_samples,
    awkward=lambda: (ProductProblem((2, 3), m, n, 261, FLOAT32) for m, n in ((19, 67), (67, 3))),
    call=lambda problem, inputs: partial(product, *inputs),
)
ATTENTION = Operation(
    function=attention,
    arrays=("query", "key", "value", "mask"),
    problem=AttentionProblem.of_arguments,
    kernels=(gemm_attention.KERNEL,),
    reference=attention_reference,
    samples=attention_samples,
    awkward=awkward_attention,
    call=lambda problem, inputs: partial(attention, *inputs, options=problem.settings),
)

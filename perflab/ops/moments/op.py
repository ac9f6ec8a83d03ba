"""Both stages as operations: their references, and the problems that they are checked and calibrated on."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from perflab.core.arguments import frozen
from perflab.core.layout import LAYOUTS
from perflab.core.operation import Operation
from perflab.core.sampling import log_uniform
from perflab.ops.moments.cpu import OF_BLOCKS, OF_GROUPS
from perflab.ops.moments.problem import BlockMoments, GroupMoments
from perflab.runtime.call import call

SAMPLES = 20
FLOAT32 = np.dtype(np.float32)


def block_moments(x: Any, *, out: Any = None, kernel: str | None = None, device: str | None = None) -> Any:
    return call(BLOCK_MOMENTS, (x,), frozen(), out, kernel, device)


def group_moments(
    blocks: Any, groups: int, eps: float, *, out: Any = None, kernel: str | None = None, device: str | None = None
) -> Any:
    return call(GROUP_MOMENTS, (blocks,), frozen(groups, eps), out, kernel, device)


def of_blocks(problem: BlockMoments, x: np.ndarray) -> np.ndarray:
    (rows, columns), found = problem.block, []
    for plane, i, j in np.ndindex(*problem.counts):
        block = x[:, :, plane, i * rows : (i + 1) * rows, j * columns : (j + 1) * columns].astype(np.float64)
        counts = np.ones_like(block).sum((2, 3))
        found += [counts, block.mean((2, 3)), block.var((2, 3)) * counts]
    return np.stack(found, axis=1)


def of_groups(problem: GroupMoments, blocks: np.ndarray) -> np.ndarray:
    batch, _, channels = blocks.shape
    by_group = blocks.astype(np.float64).reshape(batch, -1, 3, problem.groups, channels // problem.groups)
    (counts, means, squares), total = np.moveaxis(by_group, 2, 0), partial(np.sum, axis=(1, 3), keepdims=True)
    mean = total(counts * means) / total(counts)
    variance = total(squares + counts * (means - mean) ** 2) / total(counts)
    both = np.concatenate([mean, 1 / np.sqrt(variance + problem.eps)], axis=1)
    return np.repeat(both[..., 0], channels // problem.groups, axis=2)


def samples(rng: np.random.Generator, device: str) -> Iterator[BlockMoments]:
    for _ in range(SAMPLES if device == "cpu" else 0):
        channels, side = 8 * log_uniform(rng, 1, 32), log_uniform(rng, 6, 96)
        planes = log_uniform(rng, 1, max(min(side, (4 << 20) // (channels * side**2)), 1))
        yield BlockMoments((1, channels, planes, side, side), FLOAT32, LAYOUTS[rng.integers(2)])


def group_samples(rng: np.random.Generator, device: str) -> Iterator[GroupMoments]:
    for first in samples(rng, device):
        shape = first.outputs[0].shape
        yield GroupMoments(shape, int(rng.choice([1, 8, shape[2]])), 1e-5, FLOAT32)


BLOCK_MOMENTS = Operation(
    function=block_moments,
    arrays=("x",),
    problem=BlockMoments.of_arguments,
    kernels=(OF_BLOCKS,),
    reference=of_blocks,
    samples=samples,
    awkward=lambda: (BlockMoments((2, 19, 2, 41, 27), FLOAT32, layout) for layout in LAYOUTS),
    call=lambda problem, inputs: partial(block_moments, *inputs),
)
GROUP_MOMENTS = Operation(
    function=group_moments,
    arrays=("blocks",),
    problem=GroupMoments.of_arguments,
    kernels=(OF_GROUPS,),
    reference=of_groups,
    samples=group_samples,
    awkward=lambda: (GroupMoments((2, 15, 18), groups, 1e-5, FLOAT32) for groups in (1, 3, 18)),
    call=lambda problem, inputs: partial(group_moments, *inputs, *problem.options),
)

"""A product of two stacks of matrices, and attention over such stacks, without their arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from perflab.core.errors import InputError
from perflab.core.layout import Shape
from perflab.core.problem import Problem, Spec


def _check(specs: list[Spec], shapes: list[Shape]) -> None:
    if {spec.dtype.name for spec in specs} not in ({"float32"}, {"float64"}):
        raise TypeError("the matrices must all be float32 or all be float64")
    if (given := [spec.shape for spec in specs]) != shapes:
        raise InputError(f"the shapes {given} do not fit one another")


@dataclass(frozen=True)
class ProductProblem(Problem):
    """From (*batch, m, k) and (*batch, k, n) to (*batch, m, n)."""

    batch: Shape
    m: int
    n: int
    k: int
    dtype: np.dtype

    operation = "product"

    @staticmethod
    def of_arguments(left: Spec, right: Spec) -> ProductProblem:
        *batch, m, k = left.shape
        problem = ProductProblem(tuple(batch), m, right.shape[-1], k, left.dtype)
        _check([left, right], [spec.shape for spec in problem.inputs])
        return problem

    @cached_property
    def inputs(self) -> tuple[Spec, ...]:
        return tuple(Spec.dense((*self.batch, *size), self.dtype) for size in ((self.m, self.k), (self.k, self.n)))

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec.dense((*self.batch, self.m, self.n), self.dtype),)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.batch) * self.m * self.n * self.k


class AttentionOptions(NamedTuple):
    """If it `is_causal`, no query sees a later key. A query that sees no key at all gives NaN, as a softmax does,
    unless it `zeroes_blind_queries`."""

    scale: float
    is_causal: bool = False
    zeroes_blind_queries: bool = False


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """`softmax(scale * query @ key.T + mask) @ value`, for each item of the batch.

    A query and a key have `depth` elements, and a value has `width`. The mask is an input only if it `is_masked`.
    """

    batch: Shape
    queries: int
    keys: int
    depth: int
    width: int
    is_masked: bool
    settings: AttentionOptions
    dtype: np.dtype

    operation = "attention"

    @staticmethod
    def of_arguments(query: Spec, key: Spec, value: Spec, *rest: Any) -> AttentionProblem:
        """The rest are any mask, and the options."""
        *mask, settings = rest
        *batch, queries, depth = query.shape
        keys, width = value.shape[-2:]
        problem = AttentionProblem(tuple(batch), queries, keys, depth, width, bool(mask), settings, query.dtype)
        _check([query, key, value, *mask], [spec.shape for spec in problem.inputs])
        return problem

    @cached_property
    def inputs(self) -> tuple[Spec, ...]:
        sizes = [(self.queries, self.depth), (self.keys, self.depth), (self.keys, self.width)]
        if self.is_masked:
            sizes.append((self.queries, self.keys))
        return tuple(Spec.dense((*self.batch, *size), self.dtype) for size in sizes)

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec.dense((*self.batch, self.queries, self.width), self.dtype),)

    @property
    def options(self) -> tuple[Any, ...]:
        return (self.settings,)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.batch) * self.queries * self.keys * (self.depth + self.width)

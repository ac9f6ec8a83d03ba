"""A call without its arrays: what kernels are planned and built for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from perflab.core.layout import Layout, Shape, compute_type, dense_strides, layout_of
from perflab.core.target import Gpu, Target


class Spec(NamedTuple):
    """An array without its contents. As in NumPy, `strides` count bytes."""

    shape: Shape
    strides: Shape
    dtype: np.dtype

    @staticmethod
    def of(array: Any) -> Spec:
        return Spec(array.shape, array.strides, array.dtype.newbyteorder("="))

    @staticmethod
    def dense(shape: Shape, dtype: np.dtype, layout: Layout = "channels_first") -> Spec:
        return Spec(shape, tuple(step * dtype.itemsize for step in dense_strides(shape, layout)), dtype)

    @property
    def steps(self) -> Shape:
        """The strides in elements."""
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    @property
    def layout(self) -> Layout:
        return layout_of(self.shape, self.strides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Facts(NamedTuple):
    """A problem as a tuning sees it.

    Problems of one `kind` share a model, which reads their `numbers`. A kernel that was checked on one problem is
    trusted on another only if their `details` agree too.
    """

    kind: str
    numbers: dict[str, float]
    details: dict[str, str]


class Problem:
    """Each operation has a frozen dataclass of this kind, with validated shapes, types and options as its fields.

    An argument may lack leading axes of length one that its entry in `inputs` has. The results then lack them too.
    """

    dtype: np.dtype

    @property
    def operation(self) -> str:
        raise NotImplementedError

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """As plans assume that they lie, and as benchmarks make them."""
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """As new results lie."""
        raise NotImplementedError

    @property
    def flops(self) -> int:
        raise NotImplementedError

    @property
    def least_bytes(self) -> int:
        return sum(spec.nbytes for spec in (*self.inputs, *self.outputs))

    @property
    def options(self) -> tuple[Any, ...]:
        """What a user's kernel is given after the arrays."""
        return ()

    @property
    def arguments(self) -> Mapping[str, Any]:
        """What a user's `rejects` and `work` are given."""
        return {"problem": self}

    @property
    def constants(self) -> int:
        """How many of the last inputs stay the same from call to call, so that their packed forms are kept."""
        return 0

    @property
    def is_cold(self) -> bool:
        """Whether its constants have left the caches since the last call, as they do in a large model."""
        return False

    def facts(self, target: Target | Gpu) -> Facts:
        """A kernel's best tiles follow every length and the thread count, so each problem is a kind of its own."""
        where = target.name if isinstance(target, Gpu) else f"{target.threads} thread(s)"
        return Facts(f"{self.to_dict()} on {where}", {}, {})

    def random_inputs(self, seed: int = 0) -> list[np.ndarray]:
        rng, arrays = np.random.default_rng(seed), []
        for shape, strides, dtype in self.inputs:
            values = (rng.random(math.prod(shape), compute_type(dtype)) - 0.5).astype(dtype, copy=False)
            arrays.append(np.ndarray(shape, dtype, values, 0, strides))
        return arrays

    def finish(self, result: np.ndarray) -> None:
        """Do in a pass of its own what our kernels do in their epilogue, for the result of any other kernel."""

    def to_dict(self) -> dict[str, Any]:
        """The fields, as plain data."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.repr}  # type: ignore[arg-type]
        return {name: v if isinstance(v, int | float | tuple | None) else str(v) for name, v in values.items()}

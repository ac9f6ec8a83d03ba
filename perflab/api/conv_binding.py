"""The arguments of a conv, validated once and bound to a compiled plan."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from perflab.api.arrays import (
    Frozen,
    Spec,
    check_same_type,
    checked_out,
    element_strides,
    frozen,
)
from perflab.api.planner import PLANS_KEPT, build, build_on_gpu, plan_for
from perflab.backends.cpu.memory import check_fits, output_allocator
from perflab.backends.cuda.device import Device
from perflab.core.errors import InputError
from perflab.core.layout import Layout, Shape, arranged, compute_type, dense_strides, layout_of
from perflab.ops.conv.cpu.setting import Epilogue, Packing, Program, Strides
from perflab.ops.conv.cuda.setting import GpuConv
from perflab.ops.conv.problem import ConvOptions, ConvProblem


class ConvLayer:
    """All of a call but its input, validated. Equal arguments give the same object, which hashes quickly."""

    def __init__(self, weight: Spec, bias: tuple[Shape, np.dtype] | None, options: Frozen) -> None:
        self.options = ConvOptions.checked(weight[0], *options[0])
        self.dtype = np.dtype(weight[2].name)
        self.weight_layout = _weight_layout(weight[0], weight[1])
        if bias is not None:
            check_same_type("bias", bias[1], "weight", self.dtype)
            if bias[0] != weight[0][:1]:
                raise InputError(f"bias has shape {bias[0]}, but weight of shape {weight[0]} needs {weight[0][:1]}")
        self.shift_type = compute_type(self.dtype)

    @staticmethod
    def of(weights: np.ndarray, bias: np.ndarray | None, *options: Any) -> ConvLayer:
        specs = (weights.shape, weights.strides, weights.dtype), None if bias is None else (bias.shape, bias.dtype)
        return _cached_layer(*specs, frozen(*options))

    def shifts(self, bias: np.ndarray | None) -> np.ndarray:
        if bias is None:
            return np.zeros(self.options.weight_shape[0], self.shift_type)
        return np.ascontiguousarray(bias, self.shift_type)

    def problem(self, x: Spec, prepared: bool) -> ConvProblem:
        check_same_type("x", x[2], "weight", self.dtype)
        shape, strides = _batched(x[0], 1), _batched(x[1], 0)
        layout = layout_of(shape, strides) if len(shape) == 4 else "channels_first"
        return ConvProblem.of(self.options, shape, self.dtype, layout, prepared)

    def checked_out(self, out: Any, image: np.ndarray) -> np.ndarray:
        shape = self.problem((image.shape, image.strides, image.dtype), False).output_shape
        return checked_out(out, shape[-image.ndim :], self.dtype)


_cached_layer = lru_cache(PLANS_KEPT)(ConvLayer)


class _Call(NamedTuple):
    """A plan compiled for one set of strides. An empty batch has no program."""

    program: Program | None
    allocate: Callable[[], np.ndarray]

    def run(
        self, image: np.ndarray, pack: Callable[[Packing], np.ndarray], shifts: np.ndarray, out: np.ndarray | None
    ) -> np.ndarray:
        program = self.program
        if out is None:
            out = self.allocate()
        while program and program.job.run(image, pack(program.packing), shifts, out) and program.fallback:
            program = program.fallback()
        return out


@lru_cache(PLANS_KEPT)
def bind(
    layer: ConvLayer, prepared: bool, x: Spec, out_strides: Shape | None, epilogue: Epilogue | None,
    kernel: str | None, device: str | None, epoch: int,
) -> _Call:  # fmt: skip
    (shape, strides, dtype), problem = x, layer.problem(x, prepared)
    out_shape = problem.output_shape
    if out_strides is None:
        check_fits("the output", out_shape, dtype)
        out_steps = dense_strides(out_shape, problem.layout)
    else:
        out_steps = element_strides(_batched(out_strides, 0), dtype)
    plan = plan_for(problem, kernel, device)
    steps = Strides(element_strides(_batched(strides, 0), dtype), out_steps, layer.weight_layout, epilogue)
    allocate = output_allocator(out_shape[-len(shape) :], dtype, out_steps[-len(shape) :])
    return _Call(build(plan, steps) if out_shape[0] else None, allocate)


@lru_cache(PLANS_KEPT)
def bind_on_gpu(
    layer: ConvLayer, prepared: bool, x: Spec, kernel: str | None, device: str | None, gpu: Device, epoch: int
) -> tuple[ConvProblem, GpuConv | None]:
    """For arrays on `gpu`. There is no program if the caller asks for the CPU."""
    problem = layer.problem(x, prepared)
    plan = plan_for(problem, kernel, device, resident=True)
    return problem, build_on_gpu(plan) if plan.device == "cuda" else None


def _batched(axes: Shape, first: int) -> Shape:
    return (first, *axes) if len(axes) == 3 else axes


def _weight_layout(shape: Shape, strides: Shape) -> Layout:
    """With one channel or one tap the two orders are the same, and count as channels-first."""
    return layout_of(shape, strides) if shape[1] > 1 else "channels_first"


def without_gaps(weights: np.ndarray) -> np.ndarray:
    if weights.ndim != 4 or weights.transpose(0, 2, 3, 1).flags.c_contiguous:
        return weights
    return arranged(weights, _weight_layout(weights.shape, weights.strides))

"""This process's dispatch state: the thread count, the cost model and the plans made so far."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from perflab.backends.cpu import pool
from perflab.backends.cpu.host import has_feature, host_target, is_arm
from perflab.core.errors import ArgumentKindError
from perflab.core.kernel import Kernel, Problem
from perflab.dispatch.plan import Plan, forced, make_plan
from perflab.dispatch.rates import Calibration, CostModel, Rates, cost_model, stored_calibration
from perflab.ops import OPERATIONS

PLANS_KEPT = 512


class State:
    """`epoch` changes whenever a plan might, so caches of bound calls carry it in their keys."""

    epoch = 0
    calibration: Calibration | None = None
    loaded = False
    # The rates of users' own kernels, by name.
    registered: Rates = MappingProxyType({})


def set_num_threads(n: int) -> None:
    """Use at most `n` threads in each call, the calling thread among them."""
    pool.POOL.resize(pool.checked_thread_count(n, "n"))
    State.epoch += 1


def get_num_threads() -> int:
    """The most threads that a call uses: at first `PERFLAB_NUM_THREADS`, or else the usable cores."""
    return pool.thread_count()


def own_calibration() -> Calibration | None:
    if not State.loaded:
        State.loaded = True
        State.calibration = stored_calibration(host_target())
    return State.calibration


def use_calibration(calibration: Calibration | None) -> None:
    State.calibration, State.loaded = calibration, True
    State.epoch += 1


def add_kernel(operation: str, kernel: Kernel[Any], rates: Mapping[str, float]) -> None:
    """In place of any registered kernel of the same name."""
    remove_kernel(kernel.name)
    State.registered = {**State.registered, kernel.name: rates}
    OPERATIONS[operation] = replace(OPERATIONS[operation], kernels=(*OPERATIONS[operation].kernels, kernel))
    State.epoch += 1


def remove_kernel(name: str) -> None:
    for key, operation in OPERATIONS.items():
        OPERATIONS[key] = replace(operation, kernels=tuple(k for k in operation.kernels if k.name != name))
    State.registered = {other: rates for other, rates in State.registered.items() if other != name}
    State.epoch += 1


def check_names(kernel: object, device: object) -> None:
    if not (kernel is None or isinstance(kernel, str)) or not (device is None or isinstance(device, str)):
        raise ArgumentKindError(f"kernel and device are names or None, got kernel={kernel!r} and device={device!r}")


def check_device(device: object) -> None:
    if device == "cuda":
        raise ValueError("device='cuda' is not available: this version of perflab has only CPU kernels")
    if device not in (None, "cpu"):
        raise ValueError(f"device must be 'cpu' or 'cuda', got {device!r}")


def plan_for(problem: Problem, kernel: object = None, device: object = None) -> Plan:
    check_device(device)
    if problem.dtype.itemsize == 2 and not (is_arm() or has_feature("f16c")):
        raise TypeError("dtype float16 needs a processor that can convert it (F16C on x86)")
    return forced(_cheapest(problem, State.epoch), kernel)


def build(plan: Plan, strides: Any) -> Any:
    assert not isinstance(plan.problem, str)
    kernel = OPERATIONS[plan.problem.operation].kernel(plan.chosen)
    return kernel.build(plan.problem, host_target(plan.threads), strides)


@lru_cache(PLANS_KEPT)
def _cheapest(problem: Problem, epoch: int) -> Plan:
    return make_plan(problem, OPERATIONS[problem.operation].kernels, host_target(get_num_threads()), _model(epoch))


@lru_cache(1)
def _model(epoch: int) -> CostModel:
    model = cost_model(own_calibration(), get_num_threads())
    return replace(model, rates={**model.rates, **State.registered})

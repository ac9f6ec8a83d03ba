"""This process's dispatch state: the thread count, the cost model and the plans made so far."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from perflab.backends.cpu import pool
from perflab.backends.cpu.host import has_feature, host_target, is_arm
from perflab.backends.cuda import device as cuda
from perflab.core.errors import ArgumentKindError, InputError
from perflab.core.kernel import Kernel, Problem
from perflab.core.operation import Operation
from perflab.core.target import Gpu
from perflab.dispatch.gpu_costs import gpu_candidates, gpu_model
from perflab.dispatch.plan import Plan, forced, make_plan, priced
from perflab.dispatch.rates import Calibration, CostModel, Rates, cost_model, stored_calibration
from perflab.ops import OPERATIONS
from perflab.ops.offload import offloaded

PLANS_KEPT = 512
DEVICES = "cpu", "cuda"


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
    known = OPERATIONS[operation]
    OPERATIONS[operation] = _with_kernels(known, [*known.all_kernels, kernel])
    State.epoch += 1


def remove_kernel(name: str) -> None:
    for key, known in OPERATIONS.items():
        OPERATIONS[key] = _with_kernels(known, [k for k in known.all_kernels if k.name != name])
    State.registered = {other: rates for other, rates in State.registered.items() if other != name}
    State.epoch += 1


def _with_kernels(operation: Operation, kernels: list[Kernel[Any]]) -> Operation:
    on_cpu, on_gpu = (tuple(kernel for kernel in kernels if kernel.device == device) for device in DEVICES)
    return replace(operation, kernels=on_cpu, gpu_kernels=on_gpu)


def check_names(kernel: object, device: object) -> None:
    if not (kernel is None or isinstance(kernel, str)) or not (device is None or isinstance(device, str)):
        raise ArgumentKindError(f"kernel and device are names or None, got kernel={kernel!r} and device={device!r}")


def check_device(device: object) -> None:
    if device not in (None, *DEVICES):
        raise InputError(f"device must be 'cpu' or 'cuda', got {device!r}")


def plan_for(
    problem: Problem, kernel: object = None, device: object = None, *, resident: bool = False, gpu: Gpu | None = None
) -> Plan:
    """`resident` says that the arrays are on the GPU. `gpu` plans for that one, in place of this machine's."""
    check_device(device)
    operation = OPERATIONS[problem.operation]
    if device is None and kernel is not None:
        device = next((k.device for k in operation.all_kernels if k.name == kernel), None)
    if device == "cuda" or (resident and device is None):
        return forced(_cheapest(problem, False, gpu or cuda.current().gpu, resident, State.epoch), kernel)
    if problem.dtype.itemsize == 2 and not (is_arm() or has_feature("f16c")):
        raise TypeError("dtype float16 needs a processor that can convert it (F16C on x86)")
    rival = None if device == "cpu" else gpu or _gpu_worth_asking(problem)
    return forced(_cheapest(problem, True, rival, False, State.epoch), kernel)


def build(plan: Plan, strides: Any) -> Any:
    """For arrays on the host."""
    assert not isinstance(plan.problem, str)
    if plan.device == "cuda":
        return offloaded(cuda.current(), build_on_gpu(plan), plan.problem, strides)
    kernel = OPERATIONS[plan.problem.operation].kernel(plan.chosen)
    return kernel.build(plan.problem, host_target(plan.threads), strides)


def build_on_gpu(plan: Plan) -> Any:
    assert not isinstance(plan.problem, str)
    return OPERATIONS[plan.problem.operation].kernel(plan.chosen).build(plan.problem, cuda.current().gpu, None)


def _gpu_worth_asking(problem: Problem) -> Gpu | None:
    """The calibrated GPU, if it is still there. Starting one takes a second, so that waits until it would win."""
    own = own_calibration()
    if not (own and own.gpu):
        return None
    if _cheapest(problem, True, own.gpu.spec, False, State.epoch).device == "cpu":
        return own.gpu.spec
    return None if cuda.why_unavailable() or not own.gpu.covers(cuda.current().gpu) else cuda.current().gpu


@lru_cache(PLANS_KEPT)
def _cheapest(problem: Problem, on_cpu: bool, gpu: Gpu | None, resident: bool, epoch: int) -> Plan:
    operation, threads = OPERATIONS[problem.operation], get_num_threads()
    candidates, sources = [], []
    if on_cpu:
        target, model = host_target(threads), _model(epoch)
        candidates += [priced(problem, kernel, target, model) for kernel in operation.kernels]
        sources.append(model.source)
    if gpu:
        own = own_calibration()
        model = gpu_model(gpu, [k.name for k in operation.gpu_kernels], own.gpu if own else None, State.registered)
        uploads, downloads = ([], []) if resident else _copies(problem)
        candidates += gpu_candidates(problem, operation.gpu_kernels, gpu, model, uploads, downloads)
        sources.append(model.source)
    return make_plan(problem, candidates, threads, " and ".join(sources))


def _copies(problem: Problem) -> tuple[list[int], list[int]]:
    """The bytes that go to the GPU, and those that come back. A Conv2d leaves its weights there."""
    shapes = list(OPERATIONS[problem.operation].input_shapes(problem))
    if getattr(problem, "prepared", False):
        del shapes[1]
    *uploads, download = (math.prod(shape) * problem.dtype.itemsize for shape in (*shapes, problem.output_shape))
    return uploads, [download]


@lru_cache(1)
def _model(epoch: int) -> CostModel:
    model = cost_model(own_calibration(), get_num_threads())
    return replace(model, rates={**model.rates, **State.registered})

"""From a problem to a plan, for any operation: which devices are asked, and what prices their kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from perflab.backends.cpu.host import has_feature, host_target, is_arm
from perflab.backends.cpu.pool import working_threads
from perflab.backends.cuda import device as cuda
from perflab.backends.cuda.work import HOST, host_work
from perflab.core.errors import InputError
from perflab.core.example import REFERENCE
from perflab.core.kernel import Kernel, plain_name
from perflab.core.operation import OPERATIONS, Operation
from perflab.core.problem import Problem
from perflab.core.target import Gpu, Target
from perflab.dispatch.plan import Candidate, Plan, make_plan
from perflab.dispatch.rates import costs, cpu_rates, gpu_rates, with_defaults_named
from perflab.runtime.state import State, get_num_threads, own_calibration
from perflab.runtime.tuned_prices import TunedPrices

DEVICES = "cpu", "cuda"


class _Place(NamedTuple):
    """Where kernels could run. `resident` says that the arrays are on the GPU, and `obstacle` why none can."""

    target: Target | Gpu
    resident: bool = False
    obstacle: str | None = None


def check_device(device: object) -> None:
    if device not in (None, *DEVICES):
        raise InputError(f"device must be 'cpu' or 'cuda', got {device!r}")


def plan_for(
    problem: Problem,
    kernel: str | None = None,
    device: str | None = None,
    resident: bool = False,
    gpu: Gpu | None = None,
    *,
    operation: Operation | None = None,
) -> Plan:
    """`resident` says that the arrays are on the GPU. `gpu` plans for that one, in place of this machine's.

    The `operation` is by default the one of ours that the problem names.
    """
    check_device(device)
    operation = operation or OPERATIONS[problem.operation]
    candidates: list[Candidate] = []
    sources, notes = [], []
    for place in _places(operation, problem, kernel, device, resident, gpu):
        if operation.has_rates:
            listed, source = _all_by_rates(operation, problem, place)
        else:
            listed = [_unpriced(each, problem, place.target, device) for each in operation.kernels]
            source = "nothing: it has not been tuned as it now stands"
        tuning = TunedPrices(operation, listed, problem, place.target)
        if operation.has_rates:
            listed, kernel = _with_settings(operation, problem, place, listed, tuning.best_settings(), kernel)
        if tuning.tuned or not operation.has_rates:
            listed = tuning.applied(listed, kernel)
        candidates += listed
        sources.append(f"a tuning on {tuning.tuned.measured_on}" if tuning.tuned else source)
        notes += tuning.notes

    # With no prices the reference, which is first, is chosen. It runs even when another device was asked for.
    first = candidates[0] if candidates else None
    has_price = any(candidate.seconds < math.inf for candidate in candidates)
    if first and first.name == REFERENCE and first.rejected and kernel is None and not has_price:
        candidates[0] = replace(first, rejected=None)
        notes.append(
            f"No candidate of {operation.name} was checked on such a call on {device!r}, so the reference runs."
        )
    plan = make_plan(problem, candidates, kernel, get_num_threads(), " and ".join(sources))
    return replace(plan, notes=tuple(notes))


def plan_on(problem: Problem, target: Target | Gpu) -> Plan:
    """By the rates alone, for arrays that are on the target. Its thread count need not be the current one."""
    place = _Place(target, resident=isinstance(target, Gpu))
    candidates, source = _all_by_rates(OPERATIONS[problem.operation], problem, place)
    return make_plan(problem, candidates, None, get_num_threads(), source)


def _places(
    operation: Operation, problem: Problem, named: str | None, device: str | None, resident: bool, gpu: Gpu | None
) -> list[_Place]:
    cpu = _Place(host_target(working_threads()))
    if not operation.has_rates:
        # A user's kernels are all timed as their caller sees them, on whichever device they work.
        return [cpu]
    if device is None and named is not None:
        device = next((k.device for k in operation.kernels if plain_name(k.name) == plain_name(named)), None)
    if device == "cuda" or (resident and device is None):
        return [_Place(gpu or cuda.current().gpu, resident)]
    if problem.dtype.name == "float16" and not (is_arm() or has_feature("f16c")):
        raise TypeError("dtype float16 needs a processor that can convert it (F16C on x86)")
    if problem.dtype.name == "bfloat16":
        raise TypeError("dtype bfloat16 runs only on a GPU; on the CPU, convert to float32")
    if device == "cpu":
        return [cpu]
    return [cpu, _Place(gpu)] if gpu else [cpu, *_calibrated_gpu()]


def _calibrated_gpu() -> list[_Place]:
    """The GPU that host arrays could go to. They never start CUDA, which would leave a later fork without it."""
    own = own_calibration()
    if not (own and own.gpu):
        return []
    if not cuda.is_started():
        obstacle = "CUDA has not started in this process; a call with device='cuda' starts it"
        return [_Place(own.gpu.spec, obstacle=obstacle)]
    if reason := cuda.why_unavailable():
        return [_Place(own.gpu.spec, obstacle=reason)]
    return [_Place(cuda.current().gpu)] if own.gpu.covers(cuda.current().gpu) else []


def _unpriced(kernel: Kernel, problem: Problem, target: Target | Gpu, device: str | None) -> Candidate:
    refusal = None if device in (None, kernel.device) else f"it does not run on device {device!r}"
    return Candidate(kernel.name, kernel.summary, math.inf, {}, refusal, kernel.device, True, (kernel, problem, target))


def _with_settings(
    operation: Operation,
    problem: Problem,
    place: _Place,
    listed: Sequence[Candidate],
    best_settings: Sequence[str],
    named: str | None,
) -> tuple[list[Candidate], str | None]:
    """Adds a candidate for each name that sets parameters. Also gives the `named` one as its candidate spells it."""
    settings = {}
    for kernel, plain in zip(_kernels_at(operation, place), listed, strict=True):
        for name in filter(None, (*best_settings, named)):
            if not name.startswith(f"{kernel.name}["):
                continue
            tuned = kernel if plain.rejected else kernel.tuned(name, problem, place.target)
            if tuned is not kernel:
                settings[tuned.name] = tuned
            if name == named:
                named = tuned.name
    added = _by_rates(list(settings.values()), problem, place)[0] if settings else []
    return [*listed, *added], named


def _kernels_at(operation: Operation, place: _Place) -> list[Kernel]:
    return operation.kernels_on("cuda" if isinstance(place.target, Gpu) else "cpu")


def _all_by_rates(operation: Operation, problem: Problem, place: _Place) -> tuple[list[Candidate], str]:
    return State.cache.found((problem, *place), partial(_by_rates, _kernels_at(operation, place), problem, place))


def _by_rates(kernels: Sequence[Kernel], problem: Problem, place: _Place) -> tuple[list[Candidate], str]:
    """Also says where the rates come from. On a GPU the host's call counts too, and the copies of host arrays."""
    target, resident, obstacle = place
    own, host = own_calibration(), {}
    if isinstance(target, Target):
        rates, source = State.cache.found(target, lambda: cpu_rates(own, target.threads))
        by_rates = {plain_name(kernel.name) for kernel in kernels if kernel.rates is None}
        source = with_defaults_named(source, own, target.threads, by_rates)
    else:
        rates, source = gpu_rates(own, target, [plain_name(kernel.name) for kernel in kernels])
        moved = problem.inputs[: len(problem.inputs) - problem.constants], problem.outputs
        uploads, downloads = ([spec.nbytes for spec in specs if spec.shape and not resident] for specs in moved)
        host = costs(host_work(uploads, downloads), rates[HOST])
        if sum(uploads + downloads) > target.memory_bytes:
            obstacle = "the arrays do not fit the GPU's memory"
        if own and own.gpu and own.gpu.covers(target):
            kernels = [own.gpu.as_tuned(kernel, problem, target) for kernel in kernels]
    return [Candidate.priced(kernel, problem, target, rates, host, obstacle) for kernel in kernels], source

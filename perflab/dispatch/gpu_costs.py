"""Prices GPU kernels beside the CPU's: the kernel, the host's call, and the copies that host arrays need."""

from collections.abc import Mapping, Sequence
from typing import Any

from perflab.backends.cuda.work import HOST, host_work, modelled_host_rates, modelled_kernel_rates
from perflab.core.kernel import Kernel, Problem
from perflab.core.target import Gpu
from perflab.dispatch.plan import Candidate, priced
from perflab.dispatch.rates import CostModel, GpuCalibration, Rates


def gpu_model(gpu: Gpu, names: Sequence[str], measured: GpuCalibration | None, registered: Rates) -> CostModel:
    """Rates worked out from the specification stand in for any that were not measured on this kind of GPU."""
    rates: dict[str, Mapping[str, float]] = dict.fromkeys(names, modelled_kernel_rates(gpu))
    rates[HOST] = modelled_host_rates(gpu)
    if not (measured and measured.covers(gpu)):
        return CostModel({**rates, **registered}, f"the specification of the {gpu.name}, with nothing measured")
    rates = {name: {**terms, **measured.rates.get(name, {})} for name, terms in rates.items()}
    return CostModel({**rates, **registered}, f"this machine's calibration of the {gpu.name}")


def gpu_candidates(
    problem: Problem,
    kernels: Sequence[Kernel[Any]],
    gpu: Gpu,
    model: CostModel,
    uploads: list[int],
    downloads: list[int],
) -> list[Candidate]:
    host = model.costs(HOST, host_work(uploads, downloads))
    too_large = "the arrays do not fit the GPU's memory" if sum(uploads + downloads) > gpu.memory_bytes else None
    return [priced(problem, kernel, gpu, model, host, too_large) for kernel in kernels]

"""A graph's loop as an operation. `fuse` calls it for each part of a trace."""

from functools import partial
from typing import Any

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda.executable import CudaRoutine
from perflab.core.kernel import Executable, Kernel, Packing
from perflab.core.layout import Shape
from perflab.core.operation import Operation
from perflab.fusion.gpu_loop import GpuLoop
from perflab.fusion.graph import Graph
from perflab.fusion.loop import Loop
from perflab.ops.fusion.problem import FusedProblem
from perflab.ops.fusion.samples import awkward, samples
from perflab.runtime.call import call


def fused(
    graph: Graph, shape: Shape, *operands: Any, out: Any = None, kernel: str | None = None, device: str | None = None
) -> Any:
    on_gpu = frozenset(
        place for place, array in enumerate(operands) if not array.ndim and arrays.is_device_array(array)
    )
    return call(FUSED, operands, ((graph, shape, on_gpu), ""), out, kernel, device)


def _geometry(problem: FusedProblem, strides: Any) -> list[tuple[Shape, Shape]]:
    specs = (*problem.inputs, *problem.outputs)
    return [
        (spec.shape, tuple(s * spec.dtype.itemsize for s in steps)) for spec, steps in zip(specs, strides, strict=True)
    ]


def _build(problem: FusedProblem, target: Any, strides: Any) -> Executable:
    geometry, count = _geometry(problem, strides), len(problem.inputs)
    loop = Loop(problem.graph, problem.shape, tuple(geometry[:count]), tuple(s for _, s in geometry[count:]), target)
    job = loop.job(tuple(range(len(geometry))))
    return Executable(lambda *arrays: job.run(arrays))


def _gpu_loop(problem: FusedProblem, strides: Any = None) -> GpuLoop:
    geometry, count = (
        _geometry(problem, strides or [s.steps for s in (*problem.inputs, *problem.outputs)]),
        len(problem.inputs),
    )
    operands = tuple(g if g[0] or place in problem.on_gpu else None for place, g in enumerate(geometry[:count]))
    return GpuLoop(problem.graph, problem.shape, operands, tuple(s for _, s in geometry[count:]))


def _gpu_build(problem: FusedProblem, gpu: Any, strides: Any) -> Executable:
    launch = _gpu_loop(problem, strides).launch
    fetch = Packing("", lambda a: arrays.upload(a) if isinstance(a, np.ndarray) and a.ndim else a)
    return Executable(launch, [CudaRoutine(launch, gpu)], dict.fromkeys(range(len(problem.inputs)), fetch))


FUSED = Operation(
    function=fused,
    arrays=(),
    problem=FusedProblem.of_arguments,
    kernels=(
        Kernel(
            "fused",
            "one compiled loop",
            lambda p, t: p.costs.fused,
            _build,
            rates=dict.fromkeys(("calls", "memory traffic", "transcendentals"), 1.0),
        ),
        Kernel("cuda_fused", "one compiled loop", lambda p, gpu: _gpu_loop(p).work(gpu), _gpu_build, device="cuda"),
    ),
    reference=lambda problem, *inputs: problem.graph.evaluate([array.astype(np.float64) for array in inputs])[0],
    samples=samples,
    awkward=awkward,
    call=lambda problem, inputs: partial(fused, problem.graph, problem.shape, *inputs),
    peers=lambda problem, inputs, cleanup: problem.formula.peers([array for array in inputs if array.ndim], cleanup),
    elementwise=True,
)

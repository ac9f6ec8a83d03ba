"""A graph's loop as an operation. `fuse` calls it for each part of a trace."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from perflab.backends.cuda.arrays import is_device_array
from perflab.core.arguments import Frozen
from perflab.core.kernel import Kernel
from perflab.core.layout import Shape
from perflab.core.operation import Operation
from perflab.fusion.gpu_loop import GpuLoop
from perflab.fusion.graph import Graph
from perflab.fusion.loop import Loop
from perflab.fusion.problem import FusedProblem
from perflab.fusion.samples import awkward, samples
from perflab.runtime.call import call


def fused(graph: Graph, shape: Shape, *operands: Any, kernel: str | None = None, device: str | None = None) -> Any:
    return call(FUSED, operands, options_of(graph, shape, operands), None, kernel, device)


def options_of(
    graph: Graph,
    shape: Shape,
    operands: Sequence[Any],
    axes: Shape = (),
    kept: frozenset[int] = frozenset(),
    one_thread: bool = False,
) -> Frozen:
    on_gpu = frozenset(place for place, array in enumerate(operands) if not array.ndim and is_device_array(array))
    return (graph, shape, on_gpu, axes, kept, one_thread), ""


ON_CPU = Kernel(
    "fused",
    "one compiled loop",
    lambda problem, target: problem.costs.fused,
    lambda *arguments: Loop(*arguments).build(),
    # Its work is counted in seconds.
    rates=dict.fromkeys(("calls", "memory traffic", "transcendentals"), 1.0),
    code=Loop,
)
ON_GPU = Kernel(
    "cuda_fused",
    "one compiled loop",
    lambda *arguments: GpuLoop(*arguments).work(),
    lambda *arguments: GpuLoop(*arguments).build(),
    device="cuda",
    code=GpuLoop,
)
FUSED = Operation(
    function=fused,
    arrays=(),
    problem=FusedProblem.of_arguments,
    kernels=(ON_CPU, ON_GPU),
    reference=lambda problem, *inputs: problem.formula.function(*(a.astype(np.float64) for a in inputs if a.ndim)),
    samples=samples,
    awkward=awkward,
    call=lambda problem, inputs: partial(fused, problem.graph, problem.shape, *inputs),
    peers=lambda problem, inputs, cleanup: problem.formula.peers([array for array in inputs if array.ndim], cleanup),
    elementwise=True,
)

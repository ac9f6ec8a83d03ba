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
from perflab.core.problem import Spec
from perflab.fusion.gpu_loop import GpuLoop
from perflab.fusion.graph import Graph
from perflab.fusion.loop import Loop
from perflab.fusion.problem import FusedProblem
from perflab.fusion.samples import awkward, samples
from perflab.runtime.call import call


def fused(
    graph: Graph,
    shape: Shape,
    *operands: Any,
    axes: Shape = (),
    kept: frozenset[int] = frozenset(),
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    return call(FUSED, operands, options_of(graph, shape, operands, axes, kept), None, kernel, device)


def options_of(
    graph: Graph,
    shape: Shape,
    operands: Sequence[Any],
    axes: Shape = (),
    kept: frozenset[int] = frozenset(),
    one_thread: bool = False,
    results: tuple[Spec, ...] = (),
) -> Frozen:
    on_gpu = frozenset(place for place, array in enumerate(operands) if not array.ndim and is_device_array(array))
    return (graph, shape, on_gpu, axes, kept, one_thread, results), ""


ON_CPU = Kernel(
    "fused",
    "one compiled loop",
    lambda *arguments: Loop(*arguments).work(),
    lambda *arguments: Loop(*arguments).build(),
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
    call=lambda p, inputs: partial(fused, p.graph, p.shape, *inputs, axes=p.axes, kept=p.kept),
    peers=lambda problem, inputs, cleanup: problem.formula.peers([array for array in inputs if array.ndim], cleanup),
    elementwise=True,
)

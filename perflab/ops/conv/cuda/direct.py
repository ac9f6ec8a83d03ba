"""Plans direct.cu."""

from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Kernel, Work
from perflab.core.layout import ceil_divide
from perflab.core.target import Gpu
from perflab.ops.conv.cuda.setting import GpuConv, conv_of, filter_by_filter, source_for, terms_of, threads_of
from perflab.ops.conv.problem import ConvProblem

FILTERS = 4
# Finding a term's place in the window costs about this many multiply-adds.
_INDEXING = 12


def _threads(problem: ConvProblem) -> dict[str, int]:
    batch, _, *size = problem.output_shape
    return threads_of(batch, problem.groups * ceil_divide(problem.filters, FILTERS), *size)


def work(problem: ConvProblem, gpu: Gpu) -> Work:
    return grid_work(
        gpu,
        problem.dtype,
        _threads(problem)["count"],
        multiply_adds=problem.depth * (FILTERS + _INDEXING),
        loads=problem.depth * (FILTERS + 1),
        round_trips=problem.depth / 4,
        memory_bytes=problem.least_bytes,
    )


def build(problem: ConvProblem, gpu: Gpu, strides: None) -> GpuConv:
    threads, source = _threads(problem), source_for("direct.cu", problem, filters=FILTERS)
    constants = conv_of(problem), threads, terms_of(problem), ceil_divide(problem.filters, FILTERS)
    return GpuConv(Launch.of(source, "direct", threads["count"], *constants), filter_by_filter(problem))


KERNEL = Kernel(
    "cuda_direct", "the plain sum, four filters to a thread", lambda problem, gpu: None, work, build, "cuda"
)

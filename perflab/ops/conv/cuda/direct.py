"""Plans direct.cu."""

from perflab.backends.cuda.executable import on_dense_arrays
from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Executable, Kernel, Parameter, Work
from perflab.core.layout import ceil_divide
from perflab.core.target import Gpu
from perflab.ops.conv.cuda.arguments import conv_of, filter_by_filter, source_for, terms_of, threads_of, with_residual
from perflab.ops.conv.problem import ConvProblem

FILTERS = 4
# Finding a term's place in the window costs about this many multiply-adds.
_INDEXING = 12


def _threads(problem: ConvProblem, filters: int) -> dict[str, int]:
    batch, _, *size = problem.output_shape
    return threads_of(batch, problem.groups * ceil_divide(problem.filters, filters), *size)


def work(problem: ConvProblem, gpu: Gpu, filters: int = FILTERS) -> Work:
    return grid_work(
        gpu,
        problem.dtype,
        _threads(problem, filters)["count"],
        multiply_adds=problem.depth * (filters + _INDEXING),
        loads=problem.depth * (filters + 1),
        round_trips=problem.depth / 4,
        memory_bytes=problem.least_bytes,
    )


def build(problem: ConvProblem, gpu: Gpu, strides: object, filters: int = FILTERS) -> Executable:
    threads, source = _threads(problem, filters), source_for("direct.cu", problem, filters=filters)
    constants = conv_of(problem), threads, terms_of(problem), ceil_divide(problem.filters, filters)
    launch = Launch.of(source, "direct", threads["count"], *constants)
    return on_dense_arrays(problem, gpu, with_residual(launch), launch, axes=filter_by_filter(problem))


def parameters(problem: ConvProblem, gpu: Gpu) -> dict[str, Parameter]:
    return {"filters": Parameter(FILTERS, (1, 2, 4, 8), "filters to a thread, which share each input that it loads")}


KERNEL = Kernel(
    "cuda_direct", "the plain sum, a few filters to a thread", work, build, parameters=parameters, device="cuda"
)

"""Three operations at growing sizes, timed on a GPU and on the CPU, to find where the GPU takes the lead."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from perflab.core.problem import Problem, Spec
from perflab.fusion.samples import FORMULAS
from perflab.measure.journal import Journal
from perflab.measure.layers import Benchmark, measure_layers
from perflab.measure.limits import FLOAT32
from perflab.measure.records import Measurement
from perflab.measure.timing import Effort
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.workloads.workload import Layer

WORKLOAD = "crossover"
TITLES = {"conv2d": "3x3 conv of 64 channels", "upsample_trilinear": "upsample by 2", "fused": "fused GELU"}


def cases(most_bytes: float) -> list[Layer]:
    """For each operation, sizes that grow about four times a step. The smallest is always there."""

    def case(size: str, problem: Problem) -> Layer:
        return Layer(f"{TITLES[problem.operation]}: {size}", 1, problem)

    def conv(step: int) -> Layer:
        options, side = ConvOptions.checked((64, 64, 3, 3), 1, 1, 1, 1), 8 << step
        return case(f"{side} px", ConvProblem.of(options, (1, 64, side, side), FLOAT32, "channels_last", prepared=True))

    def upsample(step: int) -> Layer:
        side = round(4 * 4 ** (step / 3))
        volume = Spec.dense((1, 8, side, side, side), FLOAT32)
        return case(f"{side} voxels a side", UpsampleProblem.forward_of(volume, None, 2, False, False))

    def fused(step: int) -> Layer:
        return case(f"{2048 * 4**step:,} elements", FORMULAS["gelu"].problem(2048 * 4**step))

    return [
        layer
        for make in (conv, upsample, fused)
        for layer in (make(0), *takewhile(lambda each: each.problem.least_bytes <= most_bytes, map(make, range(1, 20))))
    ]


def measure(layers: Sequence[Layer], effort: Effort) -> Iterator[Measurement]:
    benchmark, journal = Benchmark(WORKLOAD, len(layers), effort, "cuda", peers=True, transfers=True), Journal()
    for layer in layers:
        yield from measure_layers([layer], benchmark, journal)

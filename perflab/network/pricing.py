"""What a conv's prologue and epilogue add to its price. They cost every kernel alike, so none counts them as work."""

import math

from perflab.backends.cpu.traffic import threads_for
from perflab.core.problem import Problem
from perflab.core.target import Target
from perflab.dispatch.rates import cpu_rates
from perflab.fusion.graph import TRANSCENDENTAL, Graph
from perflab.network.nodes import Conv, Node
from perflab.ops.conv.problem import ConvProblem
from perflab.runtime.state import State, own_calibration

# For one vector, in multiply-adds of a GEMM, so that they follow the machine's calibration: its load and its store in a
# sweep over a finished block, an arithmetic step, and a transcendental one.
SWEEP, STEP, TRANSCENDENTAL_STEP = 4, 0.5, 12


def formula_seconds(node: Node, problem: Problem, target: Target) -> dict[str, float]:
    """By term. A residual and a clamp that stay in registers are free, and a kernel counts its own packing."""
    if not (isinstance(node, Conv) and isinstance(problem, ConvProblem)):
        return {}
    epilogue, multiply_adds = node.with_epilogue(problem, target).epilogue, {}
    if epilogue and not epilogue.inline:
        multiply_adds["epilogue"] = math.prod(problem.output_shape) * (SWEEP + _arithmetic(epilogue.graph))
    if problem.prologue:
        multiply_adds["prologue"] = math.prod(problem.input_shape) * _arithmetic(problem.prologue.graph)
    rates, _ = State.cache.found(target, lambda: cpu_rates(own_calibration(), target.threads))
    lanes = target.lanes(problem.dtype)
    threads = threads_for(problem.flops / 2 / lanes, problem.least_bytes, target)
    return {term: count / lanes / threads * rates["gemm_1x1"]["multiply-adds"] for term, count in multiply_adds.items()}


def _arithmetic(graph: Graph) -> float:
    functions = [step.function for step in graph.steps if step.function != "operand"]
    return sum(TRANSCENDENTAL_STEP if function in TRANSCENDENTAL else STEP for function in functions)

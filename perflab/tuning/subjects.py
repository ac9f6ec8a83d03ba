"""What a search works on: a user's operation over its sizes, or one of ours on a workload's layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from perflab.core.errors import InputError
from perflab.core.example import Example, Formula, Tolerance
from perflab.core.kernel import Kernel, plain_name
from perflab.core.layout import Shape
from perflab.core.operation import Operation
from perflab.core.problem import Problem
from perflab.measure.devices import Device
from perflab.measure.inputs import Inputs, Outcome, host_array
from perflab.measure.layers import check_memory
from perflab.ops.conv.problem import ConvProblem
from perflab.runtime.foreign import Variant, signature_of
from perflab.runtime.planner import plan_on
from perflab.tuning.problem import UserProblem, user_kernel
from perflab.tuning.sizes import Point, Sizes
from perflab.workloads.workload import Workload

# A kernel of ours is tried only if the rates put it within this factor of the fastest.
WORTH_TRYING = 2.0


@dataclass(frozen=True)
class Definition:
    """All that a user has defined. The reference is the first of the `variants`."""

    name: str
    inputs: Callable[..., Any]
    sizes: Sizes
    tolerance: Tolerance
    writes: tuple[str, ...]
    variants: tuple[Variant, ...]

    @property
    def identity(self) -> object:
        """A stopped search resumes only if this is the same."""
        return self.sizes.awkward()

    def problem(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> UserProblem:
        return UserProblem(self.name, signature_of(self.variants[0].function), self.writes, args, keywords)

    def problem_at(self, values: Mapping[str, Any]) -> UserProblem | None:
        """None if `inputs` has no arguments for these sizes."""
        given = self.inputs(**values)
        return None if given is None else self.problem(given if isinstance(given, tuple) else (given,), {})

    def example(self, point: Point) -> Example | None:
        return self.example_at(self.sizes.values(point))

    def example_at(self, values: Mapping[str, Any]) -> Example | None:
        usual_shapes = self._usual_shapes
        if not (first := self.problem_at(values)):
            return None
        # These are copies, since the second call may draw its values into the same arrays.
        redrawn, facts = {name: host_array(array).copy() for name, array in first.arrays.items()}, first.facts(None)
        problem = self.problem_at(values) or first

        @cache
        def call(name: str) -> Callable[[], Any]:
            return partial(self.kernel(problem, name).build(problem, None, None).run, *problem.args)

        return Example(
            problem,
            problem.arrays,
            call=call,
            call_afresh=call,
            # Values that were drawn for other scalars may not suit these.
            redrawn=redrawn if facts == problem.facts(None) else {},
            tolerance=self.tolerance,
            formula=Formula(self._outcome_of_reference, problem.args),
            written=problem.written,
            usual_shapes=usual_shapes,
        )

    def contenders(self, problem: Problem) -> list[str]:
        """The first is the baseline."""
        return [variant.name for variant in self.variants]

    def kernel(self, problem: Problem, name: str) -> Kernel:
        return user_kernel(next(variant for variant in self.variants if variant.name == name))

    def _outcome_of_reference(self, *args: Any) -> Outcome:
        problem = self.problem(args, {})
        return Inputs(problem.arrays, problem.written).run(partial(self.variants[0].function, *args))

    @cached_property
    def _usual_shapes(self) -> dict[str, Shape]:
        """The arrays' shapes at the middle of the sizes. If `inputs` fails there, that size's own trial says so."""
        with suppress(Exception):
            if problem := self.problem_at(self.sizes.values(self.sizes.middle)):
                return {name: tuple(array.shape) for name, array in problem.arrays.items()}
        return {}


class Layers:
    """A workload's layers of one of our operations. Its one size is `layer`."""

    def __init__(self, operation: Operation, workload: Workload, device: Device) -> None:
        self.name = operation.name
        self.device = device
        self._operation = operation
        layers = [
            replace(layer, problem=problem)
            for layer in workload.layers
            for problem in _readings(layer.problem)
            if problem.operation == operation.name
        ]
        if not layers:
            others = ", ".join(sorted({layer.problem.operation for layer in workload.layers}))
            raise InputError(f"workload {workload.name!r} has no layer of {operation.name}; its layers are of {others}")
        check_memory(layers)
        self._problems: dict[str, Any] = {layer.name: layer.problem for layer in layers}
        # A layer keeps its packed weights and a plain call does not, so each has its own best kernel.
        self._problems |= {
            f"{name}, weights not kept": replace(problem, prepared=False)
            for name, problem in self._problems.items()
            if problem.constants
        }
        self.sizes = Sizes({"layer": list(self._problems)})
        self.identity = self._problems, device.target

    def example(self, point: Point) -> Example:
        return self._operation.example(self._problems[point["layer"]], self.device.place)

    def contenders(self, problem: Problem) -> list[str]:
        """The first is the baseline: what the rates choose."""
        plan = plan_on(problem, self.device.target)
        limit = WORTH_TRYING * plan[plan.chosen].seconds
        near = [
            each.name for each in plan.candidates if each.repeatable and not each.rejected and each.seconds <= limit
        ]
        return list(dict.fromkeys([plan.chosen, *near]))

    def kernel(self, problem: Problem, name: str) -> Kernel:
        kernels = {kernel.name: kernel for kernel in self._operation.kernels_on(self.device.name)}
        return kernels.get(name) or kernels[plain_name(name)].tuned(name, problem, self.device.target)


def _readings(problem: Problem) -> Iterator[Problem]:
    """A workload keeps a conv over one axis as an image one row high, so such a layer is also one of conv1d."""
    yield problem
    if isinstance(problem, ConvProblem) and problem.rank == 2:
        (batch, channels, rows, length), (*filters, _, taps) = problem.input_shape, problem.weight_shape
        if rows == 1 and problem.padding[0] == (0, 0):
            options = {name: getattr(problem, name)[1:] for name in ("stride", "padding", "dilation")}
            yield replace(problem, input_shape=(batch, channels, length), weight_shape=(*filters, taps), **options)


Subject = Definition | Layers

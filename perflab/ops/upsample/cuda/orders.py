"""Gives a GPU kernel its two arrays with no gaps, and with their axes in any order."""

from collections.abc import Callable
from dataclasses import dataclass

from perflab.backends.cuda.executable import on_dense_arrays
from perflab.backends.cuda.launch import Launch
from perflab.core.kernel import Executable
from perflab.core.layout import Shape
from perflab.core.problem import Problem, Spec
from perflab.core.target import Gpu
from perflab.ops.upsample.volumes import Resampled


@dataclass(frozen=True)
class _Transposed(Problem):
    """A problem whose result has been transposed into C order."""

    source: Spec
    result: Spec

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return (self.source,)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (self.result,)


def order_of_layout(problem: Resampled) -> Shape:
    """The order of the result's axes in which it is a batch of volumes in their layout. It is the result's own,
    unless an axis that does not change lies between two that do."""
    volumes = problem.volumes
    batch, channels, *spatial = volumes.places
    places = (batch, *spatial, channels) if volumes.layout == "channels_last" else volumes.places
    of_one = [axis for axis in range(len(problem.inputs[0].shape)) if axis not in places]
    order = *of_one, *(place for place in places if place is not None)
    return tuple(max(axis - 1, 0) for axis in order if axis != 1) if volumes.takes_argmax else order


def in_orders(
    problem: Resampled, gpu: Gpu, run: Callable[..., None], launch: Launch, source_order: Shape, result_order: Shape
) -> Executable:
    """Each order lists an array's axes from the slowest. An array that lies otherwise goes through a copy."""
    (source,), (result,) = problem.inputs, problem.outputs
    transposed = _Transposed(source, Spec.dense(tuple(result.shape[axis] for axis in result_order), result.dtype))
    dense = on_dense_arrays(transposed, gpu, run, launch, axes={0: source_order})
    return dense._replace(run=lambda x, out: dense.run(x, out.transpose(result_order)))

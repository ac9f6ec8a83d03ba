"""Launches as an executable: arrays brought to the GPU and into order, and code that can be read without one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from perflab.backends.cuda import arrays, device
from perflab.backends.cuda.device import DeviceArray
from perflab.backends.cuda.launch import Launch, loaded
from perflab.backends.cuda.resources import disassembled, reporting_options
from perflab.backends.cuda.rtc import nvrtc
from perflab.core.kernel import Executable, Packing
from perflab.core.layout import Shape, arranged
from perflab.core.problem import Problem, Spec
from perflab.core.target import Gpu


class CudaRoutine(NamedTuple):
    launch: Launch
    gpu: Gpu

    @property
    def name(self) -> str:
        return self.launch.name

    def source(self) -> str:
        return self.launch.source.text

    def load(self) -> None:
        loaded(device.current(), self.launch.source, self.name)

    def machine_code(self) -> str:
        file, text, options = self.launch.source
        compiled = nvrtc().compile(
            text, file, [*reporting_options(nvrtc()), *options, f"-arch={self.gpu.architecture}"]
        )
        return disassembled(compiled.binary) or compiled.ptx


def on_dense_arrays(
    problem: Problem, gpu: Gpu, run: Callable[..., None], *launches: Launch, axes: Mapping[int, Shape] | None = None
) -> Executable:
    """`run` gets its arrays on the GPU, aligned, and lying as the problem's do. An input that was left out is None.

    For an input whose place is in `axes`, it gets that transpose, in C order. An epilogue's arrays follow the inputs,
    and lie as the output does.
    """
    (result,), first_constant = problem.outputs, len(problem.inputs) - problem.constants

    def fetched(place: int, spec: Spec, array: Any) -> DeviceArray:
        if array is None:
            return None
        array, layout = array.reshape(spec.shape), spec.layout
        if axes and place in axes:
            array, layout = array.transpose(axes[place]), "channels_first"
        if arrays.is_device_array(array):
            return arrays.dense(array, layout)
        return arrays.upload(arranged(array, layout), kept=place >= first_constant)

    def run_into(*given: Any) -> None:
        out, count = given[-1].reshape(result.shape), len(problem.inputs)
        inputs = *given[:count], *(arrays.dense(each, result.layout) for each in given[count:-1])
        if arrays.is_dense(out, result.layout):
            return run(*inputs, out)
        run(*inputs, dense := arrays.empty(result.shape, result.dtype, result.steps))
        arrays.copy(dense, out)

    packings = {
        place: Packing((axes or {}).get(place, spec.layout), partial(fetched, place, spec))
        for place, spec in enumerate(problem.inputs)
    }
    distinct = {launch.source: CudaRoutine(launch, gpu) for launch in reversed(launches)}
    return Executable(run_into, list(distinct.values()), packings)

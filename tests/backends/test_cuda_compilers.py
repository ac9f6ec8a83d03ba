"""Every CUDA source, generated ones included, through NVIDIA's compiler and through AMD's."""

import os
from dataclasses import replace
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
import pytest

from perflab.backends.cuda import arrays, device, launch, source
from perflab.backends.cuda.device import OPTIONS
from perflab.backends.cuda.resources import reporting_options, resources_in
from perflab.backends.cuda.rtc import RuntimeCompiler, has_nvrtc, nvrtc
from perflab.backends.cuda.source import HEADERS, Source
from perflab.backends.cuda.specs import published_gpu
from perflab.core.files import PACKAGE
from perflab.core.layout import LAYOUTS
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Spec
from perflab.fusion.gpu_loop import GpuLoop
from perflab.fusion.problem import FusedProblem
from perflab.fusion.samples import FORMULAS
from perflab.fusion.tracing.trace import single_loop
from perflab.ops.conv.activation import Activation
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.upsample.interpolate_problem import ArgmaxProblem, InterpolateProblem
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.ops.upsample.zoom_problem import ZoomProblem
from perflab.runtime.planner import plan_for
from tests.fusion.helpers import exact_functions, transcendentals
from tests.helpers import python


def problems(dtype, layout):
    for side, stride, groups in ((3, 1, 1), (1, 1, 1), (3, 1, 16), (3, 2, 16), (5, 1, 16), (5, 2, 16)):
        options = ConvOptions.checked((16, 16 // groups, side, side), stride, side // 2, 1, groups)
        yield ConvProblem.of(options, (2, 16, 11, 13), dtype, layout, False)
    if dtype == "float32":
        yield ConvProblem.of(ConvOptions.checked((16, 16, 3, 3, 3), 1, 1, 1, 1), (2, 16, 5, 7, 9), dtype, layout, False)
    for backward in (False, True):
        yield UpsampleProblem(backward, (2, 4, 5, 7, 9), (7, 5, 18), None, False, np.dtype(dtype), layout)
    x = Spec.dense((2, 4, 7, 9), np.dtype(dtype), layout)
    yield InterpolateProblem.of(x, 11, None, "nearest", None)
    yield ArgmaxProblem.of_logits(x, 11, None, False)
    yield ZoomProblem.of(x, (1, 1, 2, 2), np.int16, 1, "constant", 0, True, False)


def generated(function, dtype):
    part = single_loop(function, list(np.ones((2, 9, 8), dtype)))
    operands = part.arrays([np.ones((9, 8), dtype), np.ones((8, 9), dtype).T])
    problem = FusedProblem(part.graph, part.shape, tuple(map(Spec.of, operands)))
    return GpuLoop(problem, published_gpu("H100")).launch.source


@pytest.fixture
def sources(emulator, monkeypatch):
    """Each source that the planners ask for, and whether it is a tuned float32 one."""
    found, is_tuned, gpu = {}, True, device.current().gpu
    plan = launch.Launch.of
    pytest.importorskip("ml_dtypes")

    def recording(text, *arguments, **options):
        found.setdefault(text, is_tuned and text.name != "voxel.cu")
        return plan(text, *arguments, **options)

    monkeypatch.setattr(launch.Launch, "of", recording)
    for formula in FORMULAS.values():
        plan_for(formula.problem(1000), device="cuda")["cuda_fused"].build()
    for dtype, layout in (*product(["float32"], LAYOUTS), ("float16", "channels_last"), ("float64", "channels_first")):
        is_tuned = dtype == "float32"
        with monkeypatch.context() as patch:
            if dtype == "float64":
                patch.setattr(source, "_MAX_NARROW", 0)
            for problem in problems(dtype, layout):
                if is_tuned or getattr(problem, "stride", (1, 1)) == (1, 1):
                    for kernel in OPERATIONS[problem.operation].kernels_on("cuda"):
                        if not kernel.rejects(problem, gpu):
                            kernel.build(problem, replace(gpu, multiprocessors=1), None)
    with_activation = replace(
        next(problems("float32", "channels_last")),
        epilogue=Activation(lambda y: y / (1 + np.exp(-y)), np.dtype("f4")).epilogue(),
    )
    for problem in (with_activation, *islice(problems("bfloat16", "channels_first"), 0, None, 7)):
        is_tuned = problem.dtype == np.float32
        for kernel in OPERATIONS[problem.operation].kernels_on("cuda"):
            if not kernel.rejects(problem, gpu):
                kernel.build(problem, gpu, None)
    arrays._copier.__wrapped__((3, 5), (2, 6), np.dtype("f2"), (20, 4), np.dtype("f4"))
    for function, dtype in ((transcendentals, "f4"), *((exact_functions(t), t) for t in ("f2", "f8", "i1", "u8", "?"))):
        generated(function, dtype)
    found |= {Source.read(HEADERS / "delay.cu"): False, Source.read(HEADERS / "peak.cu", chains=8): True}
    assert {text.name for text in found} == {"fused.cu", *(path.name for path in PACKAGE.rglob("*.cu"))}
    return found


def pairings(sources, architectures):
    """A file's many variants take the architectures in turn, unless all pairs are asked for."""
    for name in dict.fromkeys(text.name for text in sources):
        variants = [text for text in sources if text.name == name]
        if "PERFLAB_TEST_ARCHITECTURES" in os.environ:
            yield from product(variants, architectures)
        else:
            yield from islice(zip(cycle(variants), cycle(architectures)), max(len(variants), len(architectures)))


@pytest.mark.slow
@pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")
@pytest.mark.parametrize("architectures", [("sm_70", "sm_80"), ("sm_90", "sm_120")], ids=",".join)
def test_nvrtc_compiles_everything_and_tuned_kernels_do_not_spill(sources, architectures):
    spilling = []
    for text, architecture in pairings(sources, architectures):
        log = (
            nvrtc()
            .compile(text.text, text.name, [*reporting_options(nvrtc()), *text.options, f"-arch={architecture}"])
            .log
        )
        assert resources_in(log)
        for name, used in resources_in(log).items():
            if sources[text] and (used.stack_bytes or used.spill_store_bytes):
                spilling.append((name, architecture, used, text.text.partition("//")[0]))
    assert spilling == []


@pytest.mark.skipif("PERFLAB_TEST_HIPRTC" not in os.environ, reason="set PERFLAB_TEST_HIPRTC to libhiprtc.so")
def test_hiprtc_compiles_everything(sources):
    hiprtc = RuntimeCompiler(Path(os.environ["PERFLAB_TEST_HIPRTC"]), "hiprtc")
    for text, architecture in pairings(sources, ("gfx900", "gfx90a")):
        options = [*OPTIONS, *source.for_rocm(text.options), f"--offload-arch={architecture}"]
        assert hiprtc.compile(text.text, text.name, options).binary[:4] == b"\x7fELF", text.name


@pytest.mark.slow
@pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")
def test_compiling_leaves_the_encoding_of_files_alone():
    """NVRTC 12.4, the oldest allowed, would change it."""
    code = "import locale; from perflab.backends.cuda.rtc import nvrtc; before = locale.getencoding()"
    compiled = "nvrtc().compile('__global__ void f() {}', 'f.cu', ['-arch=sm_80'])"
    assert python(f"{code}; {compiled}; print(locale.getencoding() == before)") == "True"

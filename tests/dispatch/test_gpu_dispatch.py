"""Plans across devices, a GPU's calibration and benchmarks, and machines whose CuPy is broken."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

import perflab
from perflab.backends.cuda import device
from perflab.backends.cuda.specs import gpu_from_properties, published_gpu, published_gpus
from perflab.backends.cuda.work import HOST, grid_work
from perflab.cli import main
from perflab.core.operation import OPERATIONS
from perflab.dispatch.rates import Calibration, calibration_path
from perflab.fusion.samples import FORMULAS
from perflab.measure import gpu as gpu_timing
from perflab.measure.checking import check_kernels
from perflab.runtime import state
from tests.gpu_cases import SMALL
from tests.helpers import assert_close, awkward_problems, calibrate_as_free, ones, python

LARGE = ones(8, 256, 56, 56), ones(256, 256, 3, 3)


@pytest.mark.parametrize("name", published_gpus())
def test_a_named_gpu_wins_only_large_problems_and_is_labelled_modelled(name):
    small, large = (perflab.explain(perflab.conv2d, *arguments, gpu=name) for arguments in (SMALL, LARGE))
    assert (small.device, large.device) == ("cpu", "cuda")
    assert {"upload bytes", "download bytes", "launches"} <= set(large.candidates[0].terms)
    assert "modelled" in str(large)
    assert f"specification of the {name}" in large.to_dict()["rates"]


def test_an_unknown_gpu_lists_the_known(capsys):
    assert main(["explain", "resnet18", "--gpu", "H1000"]) == 2
    assert "Titan V, T4, A100, RTX 4090, H100" in capsys.readouterr().err


def test_one_block_more_than_a_wave_costs_a_whole_wave():
    gpu, counts = published_gpu("A100"), {"multiply_adds": 1, "loads": 1, "round_trips": 1, "memory_bytes": 0}
    work = [grid_work(gpu, np.dtype("f4"), 256 * blocks, **counts)["multiply-adds"] for blocks in (1, 108, 109)]
    assert work == [256, 256, 512]


def test_a_device_describes_itself_as_the_table_does():
    properties = {"name": b"A100", "major": 8, "minor": 0, "multiProcessorCount": 108, "memoryBusWidth": 5120}
    properties |= {"totalGlobalMem": 40 << 30, "l2CacheSize": 40 << 20}
    found = gpu_from_properties(properties, {"ClockRate": 1_410_000, "MemoryClockRate": 1_215_000}, True)
    assert found.memory_bandwidth == pytest.approx(1555e9, rel=1e-3)
    assert replace(found, memory_bandwidth=1555e9) == published_gpu("A100")


def test_host_arrays_go_to_the_gpu_only_once_it_is_calibrated(gpu):
    assert perflab.explain(perflab.conv2d, *LARGE).device == "cpu"
    calibrate_as_free(replace(gpu.gpu, name="another"))
    assert perflab.explain(perflab.conv2d, *LARGE).device == "cpu"
    calibrate_as_free(gpu.gpu)
    assert perflab.explain(perflab.conv2d, *SMALL).chosen == "cuda_direct"
    assert_close(perflab.conv2d(*SMALL), np.full((1, 4, 4, 4), 36.0))


def test_a_calibrated_gpu_that_is_gone_leaves_the_cpu(monkeypatch):
    monkeypatch.setattr(device, "is_started", lambda: True)
    monkeypatch.setattr(device, "_open", lambda number: "it was unplugged")
    calibrate_as_free(published_gpu("T4"))
    assert_close(perflab.conv2d(*SMALL), np.full((1, 4, 4, 4), 36.0))


def test_calibration_covers_the_gpu_and_is_stored(gpu, cache, brief, monkeypatch):
    convs = [replace(next(awkward_problems()), input_shape=(1, 19, 3, width)) for width in range(1, 10)]
    problems = [*convs, *(FORMULAS["gelu"].problem(1 << power) for power in range(3, 12))]
    monkeypatch.setattr("perflab.measure.calibration.calibration_problems", lambda device: problems)
    monkeypatch.setattr("perflab.measure.tiles.tuning_problems", lambda device: {})
    monkeypatch.setattr(gpu_timing, "COPY_BYTES", (64, 16 << 20))
    perflab.calibrate(device="cuda", progress=False)
    stored = Calibration.read(calibration_path())
    assert stored == state.own_calibration()
    assert stored.gpu.spec == gpu.gpu
    assert {"cuda_direct", "cuda_fused"} < set(stored.gpu.rates)
    assert stored.gpu.rates[HOST]["upload bytes"] > 0
    assert "calibration of the" in perflab.explain(perflab.conv2d, *SMALL, device="cuda").rates

    content = json.loads(calibration_path().read_text())
    content["gpu"]["spec"]["multiprocessors"] = 0
    calibration_path().write_text(json.dumps(content))
    with pytest.raises(ValueError, match="multiprocessors is 0"):
        Calibration.read(calibration_path())


@pytest.mark.slow
def test_a_benchmark_records_hot_cold_and_whole_call_times(gpu, brief, tmp_path):
    (tmp_path / "layers.csv").write_text("in_channels,height,width,out_channels,kernel_h,kernel_w\n5,9,9,7,3,3")
    path = tmp_path / "results.jsonl"
    assert (
        main(["bench", str(tmp_path / "layers.csv"), "--device", "cuda", "--effort", "quick", "--out", str(path)]) == 0
    )
    table = perflab.load_results(path)
    assert {"cuda_direct", "cuda_implicit_gemm_64"} < set(table.contender)
    assert table.chosen.sum() == 1
    assert table.machine[0]["name"] == gpu.gpu.name
    assert {kind: len(samples) for kind, samples in table.gpu[0].items()} == {"cold": 3, "call": 3}


@pytest.mark.slow
def test_doctor_checks_the_gpu_kernels_too(gpu, monkeypatch):
    for operation in OPERATIONS.values():
        monkeypatch.setattr(operation, "kernels", operation.kernels_on("cuda"))
    checks = [check for operation in OPERATIONS.values() for check in check_kernels(operation)]
    assert [check for check in checks if not check.passed] == []
    assert {"cuda_depthwise_5x5", "cuda_scatter"} < {check.kernel for check in checks}


BROKEN_CUPY = """
from unittest.mock import MagicMock
cuda, RawModule, ndarray = MagicMock(), MagicMock(), type("ndarray", (), {})
cuda.runtime.getDevice.return_value = 0
cuda.runtime.getDeviceProperties.return_value = dict.fromkeys(
    ["major", "minor", "multiProcessorCount", "totalGlobalMem", "memoryBusWidth", "l2CacheSize"], 8
) | {"name": b"mock"}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        "raise ImportError('the planted fault')",
        "cuda.alloc.side_effect = RuntimeError('the planted fault')",
        "RawModule.side_effect = OSError('the planted fault')",
    ],
    ids=["import", "first allocation", "NVRTC"],
)
def test_a_broken_cupy_leaves_the_cpu_working(tmp_path, fault):
    (tmp_path / "cupy.py").write_text(BROKEN_CUPY + fault)
    code = """
        import numpy as np, perflab
        from perflab.cli.printing import print_machine
        x = np.ones((1, 1, 2, 2), "f4")
        try:
            perflab.conv2d(x, x, device="cuda")
        except perflab.GpuUnavailableError as error:
            print(error)
        print_machine()
        print(perflab.conv2d(x, x).item())
    """
    raised, *report, answer = python(code, env=os.environ | {"PYTHONPATH": str(tmp_path)}).splitlines()
    assert "the planted fault" in raised
    assert "the planted fault" in next(line for line in report if line.startswith("GPU:"))
    assert answer == "4.0"

"""GPUs as data: from the table of published specifications, or from what a device says of itself."""

import csv
from collections.abc import Mapping
from functools import cache
from typing import Any

from perflab.core.arguments import did_you_mean
from perflab.core.errors import InputError
from perflab.core.files import bundled
from perflab.core.target import Gpu

# Devices do not report their link. PCIe 4 is assumed until calibration measures it.
_USUAL_LINK = 31.5e9
_FAST_FLOAT64 = 60, 70, 80, 90, 100
# Dense 16-bit multiply-adds with float32 sums, per multiprocessor per cycle. Consumer parts have the last figure.
_TENSOR_LANES, _LEAST_TENSOR_LANES = {"sm_70": 512, "sm_75": 512, "sm_80": 1024, "sm_90": 2048, "sm_100": 4096}, 256


@cache
def published_gpus() -> dict[str, Gpu]:
    with (bundled("data") / "gpus.csv").open(newline="") as file:
        return {row["name"]: _from_row(row) for row in csv.DictReader(file)}


def published_gpu(name: object) -> Gpu:
    gpus = published_gpus()
    for gpu in gpus.values():
        if isinstance(name, str) and _plain(name) == _plain(gpu.name):
            return gpu
    raise InputError(f"gpu={name!r} is not in the table.{did_you_mean(str(name), gpus)} It has {', '.join(gpus)}")


def gpu_from_properties(properties: Mapping[str, Any], attributes: Mapping[str, int], has_cublas: bool) -> Gpu:
    """CUDA 13 dropped the clocks from the properties, so those come from the attributes."""
    capability = 10 * properties["major"] + properties["minor"]
    lanes = 64 if capability <= 80 else 128
    return Gpu(
        name=properties["name"].decode(),
        architecture=f"sm_{capability}",
        multiprocessors=properties["multiProcessorCount"],
        hertz=1e3 * (attributes.get("ClockRate") or 1.5e6),
        float32_lanes=lanes,
        float64_lanes=lanes // 2 if capability in _FAST_FLOAT64 else 2,
        memory_bytes=properties["totalGlobalMem"],
        memory_bandwidth=2e3 * (attributes.get("MemoryClockRate") or 2e6) * properties["memoryBusWidth"] / 8,
        l2_bytes=properties["l2CacheSize"],
        link_bandwidth=_USUAL_LINK,
        has_cublas=has_cublas,
    )


def tensor_lanes(gpu: Gpu) -> int:
    return _TENSOR_LANES.get(gpu.architecture, _LEAST_TENSOR_LANES)


def _from_row(row: Mapping[str, str]) -> Gpu:
    return Gpu(
        name=row["name"],
        architecture=row["architecture"],
        multiprocessors=int(row["multiprocessors"]),
        hertz=1e6 * float(row["megahertz"]),
        float32_lanes=int(row["float32_lanes"]),
        float64_lanes=int(row["float64_lanes"]),
        memory_bytes=int(row["memory_gb"]) << 30,
        memory_bandwidth=1e9 * float(row["memory_gb_per_second"]),
        l2_bytes=int(float(row["l2_mb"]) * 2**20),
        link_bandwidth=1e9 * float(row["link_gb_per_second"]),
    )


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))

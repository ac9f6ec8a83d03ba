"""Reads this machine: its vector unit, caches, usable cores and memory."""

import math
import os
import platform
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from perflab.core.target import Target

_CGROUP = Path("/sys/fs/cgroup")
_TYPICAL_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}


@cache
def features() -> str:
    """The instruction sets that LLVM may use, as it spells them."""
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        return ""


def has_feature(name: str) -> bool:
    return f"+{name}" in features().split(",")


def is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")


@cache
def host_target(threads: int = 1) -> Target:
    if threads != 1:
        return replace(host_target(), threads=threads)
    if has_feature("avx512f"):
        vector_bytes, registers = 64, 32
    elif has_feature("avx"):
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 32 if is_arm() else 16
    caches = _TYPICAL_CACHES | _cache_sizes()
    return Target(_model_name(), vector_bytes, registers, caches[1], caches[2], caches[3], threads)


def usable_cores() -> int:
    """Cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    version_1 = [_read(_CGROUP / "cpu" / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    for quota in [*(text.split() for text in _cgroup_values("cpu.max")), version_1]:
        if len(quota) == 2 and all(part.isdigit() for part in quota):
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def available_memory() -> int:
    import psutil

    limits = [*_cgroup_values("memory.max"), _read(_CGROUP / "memory" / "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(int(text) for text in limits if text.isdigit())])


def _cgroup_values(name: str) -> list[str]:
    """A setting of this process's control group and of each group above it."""
    lines = _read(Path("/proc/self/cgroup")).splitlines()
    group = Path(next((line[4:] for line in lines if line.startswith("0::/")), "."))
    return [_read(_CGROUP / folder / name) for folder in (group, *group.parents)]


def _model_name() -> str:
    name = _sysctl("machdep.cpu.brand_string")
    for line in _read(Path("/proc/cpuinfo"), 4096).splitlines():
        if line.startswith("model name"):
            name = line.partition(":")[2].strip()
    return f"{name or platform.machine()} ({llvm.get_host_cpu_name()})"


def _cache_sizes() -> dict[int, int]:
    # On Apple silicon the plain names describe the efficiency cores. Level 0 is the fast ones, which share an L2.
    names = {1: "l1dcachesize", 2: "l2cachesize", 3: "l3cachesize"}
    reported = {level: _sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}") for level, name in names.items()}
    sizes = {level: int(text) for level, text in reported.items() if text.isdigit()}
    if 2 in sizes and 3 not in sizes and (sharers := _sysctl("hw.perflevel0.cpusperl2")).isdigit():
        sizes |= {2: sizes[2] // int(sharers), 3: sizes[2]}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        level, kibibytes = _read(folder / "level"), _read(folder / "size").removesuffix("K")
        if _read(folder / "type") != "Instruction" and level.isdigit() and kibibytes.isdigit():
            sizes[int(level)] = int(kibibytes) << 10
    return {level: size for level, size in sizes.items() if size}


def _sysctl(name: str) -> str:
    if sys.platform != "darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def _read(path: Path, limit: int = -1) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(limit).strip()
    except OSError:
        return ""

"""Reads this machine: its vector unit, caches, usable cores and memory."""

import math
import os
import platform
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from perflab.core.target import Target

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_TYPICAL_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}


class _MemoryFiles(NamedTuple):
    """What one version of control groups calls a group's figures. `reclaimable` are counters in memory.stat."""

    controller: str
    limit: str
    usage: str
    reclaimable: tuple[str, ...]


# Shared memory counts as cache too, but cannot be dropped, and is on neither list of file pages.
_MEMORY_FILES = (
    _MemoryFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    _MemoryFiles("", "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
)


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


def allowed_processors() -> int:
    """How many of this process's threads can run at one moment."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def fast_cores() -> int:
    """Of the usable ones. A core's second thread shares its vector units, and a Mac's efficiency cores are slow."""
    if sys.platform == "linux":
        lists = {number: _CPUS / f"cpu{number}/topology/thread_siblings_list" for number in os.sched_getaffinity(0)}
        cores = len({_read(siblings) or number for number, siblings in lists.items()})
    else:
        import psutil

        cores = int(_sysctl("hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or 1)
    return min(cores, usable_cores())


def usable_cores() -> int:
    """Processors that this process can keep busy, within its container's quota."""
    cores = allowed_processors()
    version_1 = [_read(_CGROUP / "cpu" / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    version_2 = [_read(group / "cpu.max").split() for group in _cgroups("")]
    for quota in [*version_2, version_1]:
        if len(quota) == 2 and all(part.isdigit() for part in quota):
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def available_memory() -> int:
    """Bytes that this process could still fill, within the machine and within each container that it is in."""
    import psutil

    machine = psutil.virtual_memory()
    rooms = [machine.available]
    for files in _MEMORY_FILES:
        for group in _cgroups(files.controller):
            limit = _read(group / files.limit)
            if limit.isdigit() and int(limit) < machine.total:
                rooms.append(int(limit) - _memory_in_use(group, files))
    return max(min(rooms), 0)


def _memory_in_use(group: Path, files: _MemoryFiles) -> int:
    """A group's usage includes caches, which the system gives up before it kills a process."""
    counters = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    reclaimable = sum(int(counters.get(name, 0)) for name in files.reclaimable)
    return max(int(_read(group / files.usage) or 0) - reclaimable, 0)


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's control group and of each group above it. Version 2's `controller` is ""."""
    lines = (line.split(":", 2) for line in _read(_OWN_CGROUPS).splitlines())
    group = Path(next((path for _, controllers, path in lines if controller in controllers.split(",")), "").lstrip("/"))
    return [_CGROUP / controller / folder for folder in (group, *group.parents)]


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
    for folder in _CPUS.glob("cpu0/cache/index*"):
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

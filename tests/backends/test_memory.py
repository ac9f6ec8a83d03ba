"""Free memory inside a container, from control groups' files that each test writes."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import perflab
from perflab.backends.cpu import host, memory

MIB = 1 << 20


@pytest.fixture(params=[1, 2], ids=["version 1", "version 2"])
def write_group(request, tmp_path, monkeypatch):
    """This process is in the group pod/job, on a machine with 60,000 MiB free. Figures are in MiB."""
    own = {1: "5:cpu,cpuacct:/other\n4:memory:/pod/job\n0::/\n", 2: "0::/pod/job\n"}[request.param]
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64_000 * MIB, available=60_000 * MIB))
    monkeypatch.setattr(memory, "_spare", {})

    def write(group, limit, used, active=0, inactive=0, shared=0):
        cached = active + inactive + shared
        if request.param == 1:
            folder = tmp_path / "memory" / group
            files = {"limit_in_bytes": limit * MIB if limit else 9223372036854771712, "usage_in_bytes": used * MIB}
            counters = {"total_cache": cached, "total_active_file": active, "total_inactive_file": inactive}
        else:
            folder = tmp_path / group
            files = {"max": limit * MIB if limit else "max", "current": used * MIB}
            counters = {"file": cached, "active_file": active, "inactive_file": inactive}
        files["stat"] = "\n".join(f"{name} {size * MIB}" for name, size in counters.items())
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / f"memory.{name}").write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("groups", "free"),
    [
        ([], 60_000),
        ([("pod/job", None, 1000)], 60_000),
        ([("pod/job", 1024, 1000)], 24),
        ([("", 1024, 1000)], 24),
        ([("pod/job", 1024, 1030)], 0),
        ([("pod/job", 1024, 1000, 300, 400)], 724),
        ([("pod/job", 1024, 1000, 0, 0, 700)], 24),
        ([("pod/job", 1024, 100), ("pod", 2048, 2000)], 48),
    ],
    ids=["no group", "no limit", "in use", "at the root", "over", "page cache", "shared memory", "a full parent"],
)
def test_free_memory_is_the_limit_less_what_cannot_be_reclaimed(write_group, groups, free):
    for group in groups:
        write_group(*group)
    assert host.available_memory() == free * MIB


@pytest.mark.parametrize("depth", [32, 512])
def test_an_output_that_does_not_fit_beside_what_is_in_use_is_refused(write_group, depth):
    write_group("pod/job", 1024, 1000)
    with pytest.raises(MemoryError, match=f"needs {depth} MiB, and 24 MiB are free"):
        perflab.upsample_trilinear(np.ones((1, 1, 2, 2, 2), np.float32), (depth, 512, 512))


def test_the_memory_of_dropped_results_is_reused_or_given_back_before_a_refusal(monkeypatch):
    def allocate(mebibytes):
        return memory.output_allocator((mebibytes * MIB,), np.dtype(np.uint8), (1,))()

    monkeypatch.setattr(memory, "_spare", {})
    monkeypatch.setattr(memory, "available_memory", lambda: 50 * MIB - sum(memory._spare))
    assert [len(allocate(mebibytes)) // MIB for mebibytes in (30, 30, 40)] == [30, 30, 40]
    with pytest.raises(MemoryError, match="50 MiB are free"):
        allocate(60)

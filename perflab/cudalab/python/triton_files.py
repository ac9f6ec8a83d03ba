"""A cubin or PTX that Triton made. Its launch asks for its shared memory, so the file itself does not say how much."""

import json
from pathlib import Path

from perflab.core.errors import InputError
from perflab.cudalab.builds import Build

# Triton's PTX fixes the block, and takes the address of this array. A cubin with source lines holds its PTX.
_MARKS = b".reqntid", b", global_smem;"


def with_launch_memory(build: Build, path: Path, ptx: str, stated_bytes: int) -> Build:
    """With the figure from the metadata that Triton's cache keeps beside `path`. Other builds are as they were."""
    shared = _recorded_bytes(path.with_suffix(".json")) if path.suffix in (".cubin", ".ptx") else None
    code = ptx.encode(errors="replace") or build.cubin.binary
    if shared is None and not all(mark in code for mark in _MARKS):
        return build
    if stated_bytes:
        return build._replace(language="triton")
    if shared is None:
        raise InputError(
            f"{path} is from Triton, and does not hold the size of its shared memory. Give the kernel as FILE.py:NAME, "
            f"or keep {path.stem}.json from Triton's cache beside it, or give dynamic_shared_bytes"
        )
    kernels = [each._replace(resources=each.resources._replace(shared_bytes=shared)) for each in build.cubin.kernels]
    return build._replace(cubin=build.cubin._replace(kernels=kernels), language="triton")


def _recorded_bytes(metadata: Path) -> int | None:
    try:
        recorded = json.loads(metadata.read_bytes())
        return int(recorded["shared"]) if "triton_version" in recorded else None
    except (OSError, ValueError, KeyError, TypeError):
        return None

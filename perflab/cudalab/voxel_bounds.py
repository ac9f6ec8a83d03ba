"""The launch-bounds study of our own trilinear kernels: the voxel kernels, and the cures other than a bound."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays, device
from perflab.backends.cuda.source import type_constants
from perflab.core.files import bundled
from perflab.core.layout import FLOAT_TYPES
from perflab.cudalab.records import BoundRecord, write_bound_records
from perflab.cudalab.sweep import WRITTEN, Request
from perflab.cudalab.sweep import sweep as compile_sweep
from perflab.measure.checking import TOLERANCES, check_answer
from perflab.measure.timing import Call
from perflab.ops.upsample.cuda import sweep, voxel
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.ops.upsample.reference import reference

BOUNDS = 1024, 768, 512, 256, 128
TUNED_BOUND = 256
# Many channels, since the voxel kernels' loop runs over them.
TIMED_SHAPE = 2, 32, 32, 32, 32


class Subject(NamedTuple):
    """A file, and the index type that it is compiled with."""

    file: Path
    offset: str

    def defines(self, dtype: str) -> dict[str, str]:
        types = type_constants(np.dtype(dtype), 0) | {"offset": self.offset}
        return {f"PERFLAB_{name.upper()}": value for name, value in types.items()}

    def holds(self, record: BoundRecord, dtype: str) -> bool:
        spelled = " ".join(f"{name}={value}" for name, value in self.defines(dtype).items())
        return (record.source, record.defines) == (self.file.name, spelled)


ORIGINAL, NARROW, TUNED = Subject(voxel.FILE, "long long"), Subject(voxel.FILE, "int"), Subject(sweep.FILE, "int")


def study(
    subject: Subject, architectures: Sequence[str], dtype: str, limits: Sequence[int | str], **others: Any
) -> list[BoundRecord]:
    """Both directions. They are also timed if this machine's GPU has one of the architectures.

    `others` are fields of a Request. The compiler is NVRTC unless they choose one, since that builds what we run.
    """
    timed = not device.why_unavailable() and device.current().gpu.architecture in architectures
    runner = partial(_checked_call, subject, dtype) if timed else None
    settings = others | {"defines": subject.defines(dtype) | others.get("defines", {})}
    settings["compiler"] = others.get("compiler") or "nvrtc"
    return compile_sweep(subject.file, Request(None, architectures, limits, **settings), runner)


def subjects(limits: Sequence[int] = BOUNDS) -> dict[Subject, list[int | str]]:
    """Each with the bounds that the whole study gives it."""
    return {ORIGINAL: [WRITTEN, *limits], NARROW: [max(limits)], TUNED: [TUNED_BOUND]}


def whole_study(architectures: Sequence[str], dtype: str, limits: Sequence[int] = BOUNDS) -> list[BoundRecord]:
    return [record for subject, own in subjects(limits).items() for record in study(subject, architectures, dtype, own)]


def shipped_sweep() -> Path:
    """For machines without NVRTC."""
    return bundled("data") / "launch_bounds.jsonl"


def record_shipped_sweep() -> None:
    architectures = "sm_70", "sm_80", "sm_90", "sm_120"
    write_bound_records(shipped_sweep(), [r for dtype in FLOAT_TYPES for r in whole_study(architectures, dtype)])


def _checked_call(subject: Subject, dtype: str, record: BoundRecord, binary: bytes, symbol: str) -> Call:
    backward, gpu = symbol.endswith("backward"), device.current().gpu
    size = tuple(2 * side for side in TIMED_SHAPE[2:])
    problem = UpsampleProblem(backward, TIMED_SHAPE, size, None, False, np.dtype(dtype), "channels_first")
    if subject == TUNED:
        program = sweep.build(problem, gpu, None)
    else:
        program = voxel.build(problem, gpu, None, record.threads, subject.offset)
    (source,) = problem.random_inputs()
    resident, out = arrays.upload(source), arrays.empty(problem.output_shape, problem.dtype)

    def call() -> device.DeviceArray:
        program.run(resident, out)
        return out

    # One volume stands for all, because the reference is slow. The variants are compared whole with each other.
    one = UpsampleProblem(backward, (1, 1, *TIMED_SHAPE[2:]), size, None, False, problem.dtype, problem.layout)
    expected = reference(one, source[-1:, -1:])
    check_answer(
        f"{symbol} at a bound of {record.bound}", arrays.download(call()[-1:, -1:]), expected, TOLERANCES[dtype]
    )
    return call

"""What a sweep has compiled or read, and the rows that come of it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from perflab.backends.cuda.occupancy import Occupancy, occupancy
from perflab.backends.cuda.resources import BuiltKernel, Cubin
from perflab.backends.cuda.sass import local_traffic
from perflab.cudalab.findings import findings
from perflab.cudalab.records import BoundRecord, Language, Written

USUAL_BOUNDS = 1024, 512, 256


class Build(NamedTuple):
    """With no `bound`, it is as written. `is_shown` is false when that only serves the advice.

    `exceeds` names a limit that its launch is over, other than those of occupancy. With an `error` it has no code.
    """

    cubin: Cubin
    defines: str = ""
    options: str = ""
    bound: tuple[int, ...] = ()
    is_shown: bool = True
    language: Language = "cuda"
    configuration: str = ""
    signature: str = ""
    exceeds: str = ""
    error: str = ""


class Launch(NamedTuple):
    """What the user says of it."""

    block_size: int | None
    dynamic_shared_bytes: int


def records_of(source: str, builds: Sequence[Build], launch: Launch) -> Iterator[tuple[BoundRecord, Build, str]]:
    """Each with its build and its symbol. Overloads are named by their symbols."""
    overloads = Counter(name for name, _ in {(k.name, k.symbol) for build in builds for k in build.cubin.kernels})
    made = []
    for build in builds:
        for kernel in build.cubin.kernels:
            name = kernel.symbol if overloads[kernel.name] > 1 else kernel.name
            made.append((_record(source, name, kernel, build, launch), build, kernel))
    written = {
        r.group: Written(r.bound, r.min_blocks, r.registers, r.spill_bytes, r.occupancy)
        for r, _, _ in made
        if r.as_written and not r.error
    }
    for record, build, kernel in made:
        if build.is_shown:
            yield replace(record, written=written.get(record.group)), build, kernel.symbol


def _record(source: str, name: str, kernel: BuiltKernel, build: Build, launch: Launch) -> BoundRecord:
    architecture, used = build.cubin.architecture, kernel.resources
    bound, least = (*build.bound, None)[:2] if build.bound else (kernel.bound, kernel.min_blocks)
    shared = used.shared_bytes + launch.dynamic_shared_bytes
    fit = partial(occupancy, architecture, registers=used.registers, shared_bytes=shared)
    if bound or launch.block_size:
        threads = min(size for size in (bound, launch.block_size) if size)
    else:
        threads = max(USUAL_BOUNDS, key=lambda size: fit(size).share)
    resident = fit(threads)
    if obstacle := "compile error" if build.error else build.exceeds:
        resident = Occupancy(0, 0.0, (obstacle,))
    loads, stores = local_traffic(kernel.code.inner_loop) if kernel.code else (None, None)
    return BoundRecord(
        source=source,
        kernel=name,
        arch=architecture,
        defines=build.defines,
        bound=bound,
        min_blocks=least,
        **used._asdict(),
        dynamic_shared_bytes=launch.dynamic_shared_bytes,
        blocks=resident.blocks,
        occupancy=resident.share,
        limited_by=" and ".join(resident.limits),
        loop_local_loads=loads,
        loop_local_stores=stores,
        compiler=build.cubin.compiler,
        threads=threads,
        as_written=not build.bound,
        block_size=launch.block_size,
        options=build.options,
        findings=findings(kernel, build.language, build.signature),
        missing_functions=kernel.missing_functions,
        language=build.language,
        configuration=build.configuration,
        signature=build.signature,
        error=build.error,
        code=kernel.code,
    )

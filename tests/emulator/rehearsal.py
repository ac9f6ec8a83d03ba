"""`python -m tests.emulator.rehearsal small|full MODULE ...`: a job of the GPU check, over the stand-in.

The emulator is far too slow for real sizes, so even a full rehearsal shrinks the arrays. It has every
test and every kernel, and several layers of each workload. A small one has one of each.
"""

import contextlib
import sys
from dataclasses import replace

from tests.emulator.bare_host import hide_other_packages

# Every record names its GPU, and every figure that is drawn from one.
GPU_NAME = b"REHEARSAL on an emulator, not a GPU"


class Selection:
    """A pytest plugin that keeps the stand-in's twin of each test for hardware, or only the first in each file."""

    def __init__(self, is_small):
        self._is_small = is_small

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if "gpu" in item.fixturenames and item.get_closest_marker("emulated")]
        if self._is_small:
            items[:] = {item.path: item for item in reversed(items)}.values()


def shrunk(layers, count):
    """The cheapest few of each operation, on two images of a few pixels."""

    def small(layer):
        problem, changes = layer.problem, {}
        if hasattr(problem, "input_shape"):
            batch, channels, *sides = problem.input_shape
            changes["input_shape"] = min(batch, 2), channels, *(min(side, 4) for side in sides)
        if hasattr(problem, "size"):
            changes["size"] = tuple(min(side, 8) for side in problem.size)
        return replace(layer, problem=replace(problem, **changes))

    by_operation = {}
    for layer in sorted(map(small, layers), key=lambda layer: layer.problem.least_bytes):
        by_operation.setdefault(layer.problem.operation, []).append(layer)
    return [layer for each in by_operation.values() for layer in each[:count]]


def shrink_records(patch, is_small):
    from benchmarks import gpu_record
    from perflab.core.operation import OPERATIONS
    from perflab.cudalab import voxel_bounds
    from perflab.measure import calibration, gpu, tiles

    layers_of, count = gpu_record.layers_of, 1 if is_small else 3
    patch.setattr(gpu_record, "layers_of", lambda workload: shrunk(layers_of(workload), count))
    patch.setattr(voxel_bounds, "TIMED_SHAPE", (1, 2, 3, 4, 5))
    briefly = {"WARM_UP_SECONDS": 0, "PEAK_STEPS": 1, "PEAK_THREADS_PER_MULTIPROCESSOR": 256, "COPY_BYTES": (64, 1024)}
    for name, value in briefly.items():
        patch.setattr(gpu, name, value)
    for operation in OPERATIONS.values():
        problems = list(operation.awkward())[: 1 if is_small else None] if operation.kernels_on("cuda") else []
        patch.setattr(operation, "awkward", problems.__iter__)
        patch.setattr(operation, "samples", lambda rng, device, problems=problems: problems)
    if is_small:
        first_samples, first_tiles = calibration.calibration_problems("cuda")[:1], tiles.tuning_problems
        patch.setattr(calibration, "calibration_problems", lambda device: first_samples)
        patch.setattr(tiles, "tuning_problems", lambda device: dict(list(first_tiles(device).items())[:1]))
        patch.setattr(voxel_bounds, "subjects", lambda: {voxel_bounds.ORIGINAL: [voxel_bounds.WRITTEN, 512]})


def shrink_scaling(patch, is_small):
    from benchmarks import scaling

    if is_small:
        patch.setattr(scaling, "CASES", {name: make for name, make in scaling.CASES.items() if "depthwise" in name})
    return scaling


@contextlib.contextmanager
def on_the_stand_in(is_small):
    import pytest

    from tests.emulator import driver, torch_cuda

    with pytest.MonkeyPatch.context() as patch, driver.installed(patch), torch_cuda.installed(patch):
        patch.setitem(driver.PROPERTIES, "name", GPU_NAME)
        shrink_records(patch, is_small)
        yield


def main(size, module, *arguments):
    hide_other_packages()
    import pytest

    is_small, patch = size == "small", pytest.MonkeyPatch()
    if module == "benchmarks.gpu_tests":
        from benchmarks import gpu_tests

        return gpu_tests.main(arguments, "emulated", [Selection(is_small)])
    if module == "benchmarks.scaling":
        patch.setattr(sys, "argv", [module, *arguments, "--rounds", "1"])
        return shrink_scaling(patch, is_small).main()
    if module == "benchmarks.gpu_summary":
        from benchmarks import gpu_summary

        return gpu_summary.main(arguments)
    from benchmarks import gpu_record

    if arguments[1] == "compile_scaling":
        shrink_scaling(patch, is_small)
    with on_the_stand_in(is_small):
        return gpu_record.main(arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

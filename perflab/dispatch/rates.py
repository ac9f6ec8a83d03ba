"""The cost model, and the calibration file that stores it."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from perflab.core.errors import CalibrationWarning
from perflab.core.files import bundled, cache_folder, write_atomically
from perflab.core.kernel import Work
from perflab.core.target import Gpu, Target, fingerprint
from perflab.core.version import VERSION

FORMAT = 1
# Seconds per unit of work, by kernel and then by term.
Rates = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class CostModel:
    rates: Rates
    source: str

    def costs(self, kernel: str, work: Work) -> dict[str, float]:
        rates = self.rates.get(kernel, {})
        return {term: count * rates.get(term, 0.0) for term, count in work.items() if count}


@dataclass(frozen=True)
class GpuCalibration:
    spec: Gpu
    rates: Rates

    def covers(self, gpu: Gpu) -> bool:
        return (gpu.name, gpu.multiprocessors) == (self.spec.name, self.spec.multiprocessors)


@dataclass(frozen=True)
class Calibration:
    """One machine's rates, by thread count, and its GPU's."""

    machine: Mapping[str, Any]
    rates: Mapping[int, Rates]
    gpu: GpuCalibration | None = None

    def nearest(self, threads: int) -> int:
        """Work is counted per thread, so rates carry over, except between one thread and several."""
        return min(self.rates, key=lambda n: ((n == 1) != (threads == 1), abs(math.log(n / threads))))

    def write(self, path: Path) -> None:
        content = {"format": FORMAT, "perflab": VERSION, "machine": self.machine, "rates": self.rates}
        if self.gpu:
            content["gpu"] = asdict(self.gpu)
        write_atomically(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())

    @staticmethod
    def read(path: Path) -> Calibration:
        """Raises ValueError with the cause if the file is not a whole calibration."""
        raw = path.read_bytes()
        if not raw.strip():
            raise ValueError("it is empty")
        try:
            content = json.loads(raw.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text") from None
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"it is truncated or not JSON ({error})") from None
        if (version := _mapping(content, "the file").get("format")) != FORMAT:
            raise ValueError(f"its format is {version!r}, and this version of perflab reads {FORMAT}")
        rates, only_gpu = {}, "gpu" in content and content.get("rates") == {}
        for threads, kernels in ({} if only_gpu else _mapping(content.get("rates"), "rates")).items():
            if not threads.isdecimal() or int(threads) < 1:
                raise ValueError(f"{threads!r} is not a thread count")
            rates[int(threads)] = _rates(kernels, f"rates for {threads} thread(s)")
        gpu = _gpu_calibration(_mapping(content["gpu"], "gpu")) if "gpu" in content else None
        return Calibration(_mapping(content.get("machine"), "machine"), rates, gpu)


def _rates(value: object, what: str) -> Rates:
    kernels = _mapping(value, what)
    for kernel, terms in kernels.items():
        for term, rate in _mapping(terms, kernel).items():
            if type(rate) not in (int, float) or not 0 <= rate < 1e6:
                raise ValueError(f"the rate of {term!r} in {kernel} is {json.dumps(rate)}")
    return kernels


def _gpu_calibration(content: Mapping[str, Any]) -> GpuCalibration:
    spec = _mapping(content.get("spec"), "the GPU's spec")
    for field in fields(Gpu):
        value = spec.get(field.name)
        is_number = type(value) in (int, field.type) and field.type in (int, float) and 0 < spec[field.name] < 1e18
        if not (is_number or (field.type in (str, bool) and type(value) is field.type)):
            raise ValueError(f"the GPU's {field.name} is {json.dumps(value)}")
    gpu = Gpu(**{field.name: spec[field.name] for field in fields(Gpu)})
    return GpuCalibration(gpu, _rates(content.get("rates"), "the GPU's rates"))


def _mapping(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        raise ValueError(f"{what} must be a non-empty JSON object")
    return value


def calibration_path() -> Path:
    return cache_folder() / "calibration.json"


def shipped_calibration() -> Calibration:
    return Calibration.read(bundled("data") / "default_rates.json")


def stored_calibration(target: Target) -> Calibration | None:
    """This machine's calibration. A file that cannot serve gets a warning that names the cause."""
    path = calibration_path()
    try:
        calibration = Calibration.read(path)
        ours = fingerprint(target)
        if different := [f"{k} {calibration.machine.get(k)!r}" for k in ours if calibration.machine.get(k) != ours[k]]:
            raise ValueError(f"it comes from another machine, with {', '.join(different)}")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        message = f"Using default rates, not {path}: {error}. Run `perflab calibrate` to replace it."
        warnings.warn(message, CalibrationWarning, stacklevel=2)
        return None
    return calibration


def cost_model(own: Calibration | None, threads: int) -> CostModel:
    """Shipped rates stand in for any kernel or term that `own` was made too early to know."""
    shipped = shipped_calibration()
    defaults = shipped.rates[shipped.nearest(threads)]
    if own is None or not own.rates:
        return CostModel(defaults, f"default rates measured on {shipped.machine['name']}")
    nearest = own.nearest(threads)
    measured = own.rates[nearest]
    rates = {kernel: {**defaults.get(kernel, {}), **measured.get(kernel, {})} for kernel in {*defaults, *measured}}
    return CostModel(rates, f"this machine's calibration at {nearest} thread(s)")

"""The cost model, and the calibration file that stores it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import re
import socket
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from perflab.backends.cpu.host import host_target
from perflab.backends.cuda.work import HOST, modelled_host_rates, modelled_kernel_rates
from perflab.core.errors import CalibrationWarning, InputError
from perflab.core.files import bundled, cache_folder, locked, write_atomically
from perflab.core.kernel import Kernel, Work, spelled
from perflab.core.problem import Problem
from perflab.core.target import Gpu, fingerprint
from perflab.core.version import VERSION

FORMAT = 2
_BUSY = ", taken while the host was busy"
# Seconds per unit of work, by kernel and then by term.
Rates = Mapping[str, Mapping[str, float]]
Tiles = Mapping[str, Mapping[str, Mapping[str, int]]]


def tile_class(problem: Problem) -> str:
    """Problems that share a kernel's best tile."""
    return f"{problem.dtype} {problem.outputs[0].layout}"


def costs(work: Work, rates: Mapping[str, float]) -> dict[str, float]:
    """Seconds by term. A missing rate is never zero, or the kernel would win for being unknown."""
    return {term: count * rates.get(term, math.inf) for term, count in work.items() if count}


@dataclass(frozen=True)
class GpuCalibration:
    """`tiles` has the parameters that beat a kernel's own choice: by kernel, and then by `tile_class`."""

    spec: Gpu
    rates: Rates
    tiles: Tiles = field(default_factory=dict)

    def as_tuned(self, kernel: Kernel, problem: Problem, gpu: Gpu) -> Kernel:
        """Under its plain name. A value that this problem does not allow is left out."""
        found = self.tiles.get(kernel.name, {}).get(tile_class(problem))
        known = kernel.parameters(problem, gpu) if found and not kernel.rejects(problem, gpu) else {}
        chosen = {name: value for name, value in (found or {}).items() if name in known and value in known[name].values}
        return replace(kernel.tuned(spelled(kernel.name, chosen), problem, gpu), name=kernel.name) if chosen else kernel

    def covers(self, gpu: Gpu) -> bool:
        return (gpu.name, gpu.multiprocessors) == (self.spec.name, self.spec.multiprocessors)


@dataclass(frozen=True)
class Calibration:
    """One machine's rates, by thread count, and its GPU's.

    `code` has the digest of each kernel when it was measured. `busy` lists what was measured while other work took
    the cores: thread counts, and "cuda".
    """

    machine: Mapping[str, Any]
    rates: Mapping[int, Rates]
    gpu: GpuCalibration | None = None
    code: Mapping[str, str] = field(default_factory=dict)
    busy: Sequence[int | str] = ()

    def lapsed(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        """Those whose code has changed since they were measured."""
        tables = {"cpu": list(self.rates.values()), "cuda": [self.gpu.rates] if self.gpu else []}
        measured = [k for k in kernels if k.rates is None and any(k.name in rates for rates in tables[k.device])]
        return [k for k in measured if code_key(k) in self.code and self.code[code_key(k)] != k.digest]

    def without(self, kernels: Sequence[Kernel]) -> Calibration:
        def rest(rates: Mapping[str, Any], device: str) -> Any:
            return {name: terms for name, terms in rates.items() if (name, device) not in dropped}

        dropped = {(kernel.name, kernel.device) for kernel in kernels}
        rates = {threads: kept for threads, rates in self.rates.items() if (kept := rest(rates, "cpu"))}
        gpu = self.gpu and GpuCalibration(self.gpu.spec, rest(self.gpu.rates, "cuda"), rest(self.gpu.tiles, "cuda"))
        return replace(self, rates=rates, gpu=gpu)

    def updated(self, fresh: Calibration) -> Calibration:
        """What `fresh` did not measure keeps its rates."""
        rates = {threads: {**self.rates.get(threads, {}), **kernels} for threads, kernels in fresh.rates.items()}
        measured = [*fresh.rates, "cuda"] if fresh.gpu else [*fresh.rates]
        busy = (*(part for part in self.busy if part not in measured), *fresh.busy)
        code = {**self.code, **fresh.code}
        return Calibration(fresh.machine, {**self.rates, **rates}, fresh.gpu or self.gpu, code, busy)

    def nearest(self, threads: int) -> int:
        """Work is counted per thread, so rates carry over, except between one thread and several."""
        return min(self.rates, key=lambda n: ((n == 1) != (threads == 1), abs(math.log(n / threads))))

    def write(self, path: Path) -> None:
        content = {"format": FORMAT, "perflab": VERSION, "machine": self.machine, "rates": self.rates}
        content |= {"code": self.code, "busy": self.busy}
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
        if (version := _mapping(content, "the file").get("format")) not in (1, FORMAT):
            raise ValueError(f"its format is {version!r}, and this version of perflab reads 1 and {FORMAT}")
        rates, only_gpu = {}, "gpu" in content and content.get("rates") == {}
        for threads, kernels in ({} if only_gpu else _mapping(content.get("rates"), "rates")).items():
            if not threads.isdecimal() or int(threads) < 1:
                raise ValueError(f"{threads!r} is not a thread count")
            rates[int(threads)] = _rates(kernels, f"rates for {threads} thread(s)")
        gpu = _gpu_calibration(_mapping(content["gpu"], "gpu")) if "gpu" in content else None
        machine = _mapping(content.get("machine"), "machine")
        if version == 1:
            # It does not say what code it measured, so all its rates lapse.
            keys = [f"cpu/{name}" for kernels in rates.values() for name in kernels]
            keys += [f"cuda/{name}" for name in gpu.rates] if gpu else []
            return Calibration(machine, rates, gpu, dict.fromkeys(keys, "unknown"))
        if not (isinstance(content.get("code"), dict) and isinstance(content.get("busy"), list)):
            raise ValueError("code must be a JSON object, and busy a list")
        return Calibration(machine, rates, gpu, content["code"], tuple(content["busy"]))


def code_key(kernel: Kernel) -> str:
    return f"{kernel.device}/{kernel.name}"


def _rates(value: object, what: str) -> Any:
    kernels = _mapping(value, what)
    for kernel, terms in kernels.items():
        for term, rate in _mapping(terms, kernel).items():
            if type(rate) not in (int, float) or not 0 <= rate < 1e6:
                raise ValueError(f"the rate of {term!r} in {kernel} is {json.dumps(rate)}")
    return kernels


def _gpu_calibration(content: Mapping[str, Any]) -> GpuCalibration:
    spec = _mapping(content.get("spec"), "the GPU's spec")
    for part in fields(Gpu):
        value = spec.get(part.name)
        is_number = type(value) in (int, part.type) and part.type in (int, float) and 0 < spec[part.name] < 1e18
        if not (is_number or (part.type in (str, bool) and type(value) is part.type)):
            raise ValueError(f"the GPU's {part.name} is {json.dumps(value)}")
    gpu = Gpu(**{part.name: spec[part.name] for part in fields(Gpu)})
    rates = _rates(content.get("rates"), "the GPU's rates")
    # Format 1 gave the fused loop one name on both devices.
    rates = {"cuda_fused" if name == "fused" else name: terms for name, terms in rates.items()}
    tiles = content.get("tiles") and _mapping(content["tiles"], "the GPU's tiles")
    return GpuCalibration(
        gpu, rates, {name: _rates(each, f"the tiles of {name}") for name, each in (tiles or {}).items()}
    )


def _mapping(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        raise ValueError(f"{what} must be a non-empty JSON object")
    return value


def calibration_path() -> Path:
    """Where this machine stores its own. No other writes there, even one of its kind, whose GPU may differ."""
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())
    return _folder_of_this_kind() / f"{host}.json"


def path_in_use() -> Path:
    """This machine's own, or else the newest of its kind, since a container has a new host name each time."""
    if calibration_path().is_file():
        return calibration_path()
    of_this_kind = [path for path in _folder_of_this_kind().glob("*.json") if path.is_file()]
    # Version 0.1 kept one file for all machines.
    return max(of_this_kind, key=lambda path: path.stat().st_mtime, default=cache_folder() / "calibration.json")


def _folder_of_this_kind() -> Path:
    kind = hashlib.sha256(json.dumps(fingerprint(host_target()), sort_keys=True).encode()).hexdigest()
    return cache_folder() / "calibrations" / kind[:12]


def _read_for_this_machine(path: Path) -> Calibration:
    calibration, ours = Calibration.read(path), fingerprint(host_target())
    if different := [f"{k} {calibration.machine.get(k)!r}" for k in ours if calibration.machine.get(k) != ours[k]]:
        raise ValueError(f"it comes from another machine, with {', '.join(different)}")
    return calibration


def store_calibration(fresh: Calibration, kernels: Iterable[Kernel]) -> Calibration:
    """Adds to what is stored now, which another process may have changed while `fresh` was measured."""
    with locked(calibration_path()):
        whole = fresh
        with contextlib.suppress(FileNotFoundError, ValueError):
            stored = _read_for_this_machine(path_in_use())
            whole = stored.without(stored.lapsed(kernels)).updated(fresh)
        whole.write(calibration_path())
    return whole


def check_replaceable(path: Path) -> None:
    """A calibration replaces an earlier one, and nothing else."""
    if path.exists() and path.stat().st_size:
        try:
            Calibration.read(path)
        except ValueError as error:
            raise InputError(f"--out would overwrite {path}, which is not a calibration: {error}") from None


def shipped_calibration() -> Calibration:
    return Calibration.read(bundled("data") / "default_rates.json")


def stored_calibration(kernels: Iterable[Kernel]) -> Calibration | None:
    """This machine's calibration. A file that cannot serve gets a warning that names the cause."""
    path = calibration_path()
    try:
        path = path_in_use()
        calibration = _read_for_this_machine(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        message = f"Using default rates, not {path}: {error}. Run `perflab calibrate` to measure this machine."
        warnings.warn(message, CalibrationWarning, stacklevel=2)
        return None
    if lapsed := calibration.lapsed(kernels):
        message = f"These kernels have changed since {path} was measured, so they get default rates: "
        names = ", ".join(kernel.name for kernel in lapsed)
        warnings.warn(f"{message}{names}. Run `perflab calibrate` to measure them again.", CalibrationWarning, 2)
    return calibration


def cpu_rates(own: Calibration | None, threads: int) -> tuple[Rates, str]:
    """The rates, and where they come from. Shipped rates stand in for any kernel or term that `own` lacks."""
    shipped = shipped_calibration()
    defaults = shipped.rates[shipped.nearest(threads)]
    if own is None or not own.rates:
        return defaults, f"default rates measured on {shipped.machine['name']}"
    nearest = own.nearest(threads)
    source = f"this machine's calibration at {nearest} thread(s)" + (_BUSY if nearest in own.busy else "")
    return _overlaid(defaults, own.rates[nearest]), source


def with_defaults_named(source: str, own: Calibration | None, threads: int, kernels: Collection[str]) -> str:
    """`source`, from `cpu_rates`, made true of these `kernels`: a calibration may lack some, or all of them."""
    if own is None or not own.rates:
        return source
    lacking = sorted(name for name in kernels if not own.rates[own.nearest(threads)].get(name))
    if not lacking:
        return source
    if len(lacking) == len(kernels):
        return cpu_rates(None, threads)[1]
    return f"{source}, with default rates for {len(lacking)} of the {len(kernels)} kernels"


def gpu_rates(own: Calibration | None, gpu: Gpu, names: Iterable[str]) -> tuple[Rates, str]:
    """Rates worked out from the specification stand in for any that were not measured on this kind of GPU."""
    measured: Rates = {}
    source = f"the specification of the {gpu.name}, with nothing measured"
    if own and own.gpu and own.gpu.covers(gpu):
        measured = own.gpu.rates
        source = f"this machine's calibration of the {gpu.name}" + (_BUSY if "cuda" in own.busy else "")
    host = {**modelled_host_rates(gpu), **measured.get(HOST, {})}
    return _overlaid(dict.fromkeys(names, modelled_kernel_rates(gpu) | host) | {HOST: host}, measured), source


def _overlaid(defaults: Rates, measured: Rates) -> Rates:
    return {kernel: {**defaults.get(kernel, {}), **measured.get(kernel, {})} for kernel in {*defaults, *measured}}

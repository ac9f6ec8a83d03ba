"""NVIDIA's own compiler, from the path or from its wheels, and what to install when a part of it is missing."""

from __future__ import annotations

import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from perflab.backends.cuda.rtc import Compiled
from perflab.core.errors import CompileError

INSTALL_NVCC = "pip install nvidia-cuda-nvcc nvidia-cuda-cccl"
# The wheels of version 12 hold no nvcc, and version 13 has no sm_70.
INSTALL_NVCC_12 = "conda install -c conda-forge cuda-nvcc=12.9"
_WHEELS_BY_HEADER = {
    "cublas": "nvidia-cublas",
    "cudnn": "nvidia-cudnn",
    "cufft": "nvidia-cufft",
    "curand": "nvidia-curand",
    "cusolver": "nvidia-cusolver",
    "cusparse": "nvidia-cusparse",
    "cupti": "nvidia-cuda-cupti",
    "cuda_profiler_api|cudaProfiler": "nvidia-cuda-profiler-api",
    "nccl": "nvidia-nccl",
    "npp": "nvidia-npp",
    "nvjpeg": "nvidia-nvjpeg",
    "nvml": "nvidia-nvml-dev",
    "nvrtc": "nvidia-cuda-nvrtc",
    "nvtx3/": "nvidia-nvtx",
    "(cub|cuda|nv|thrust)/": "nvidia-cuda-cccl",
}
_TORCH_CUDA_SETTINGS = "c10/cuda/impl/cuda_cmake_macros.h"
_WITHOUT_TORCH_CUDA_SETTINGS = "-D C10_CUDA_NO_CMAKE_CONFIGURE_FILE"
_MISSING_HEADER = re.compile(
    r"""fatal error: (\S+): No such file|[Cc]annot open (?:source|include) file:? ["'](\S+?)["']"""
)


class Nvcc:
    def __init__(self, program: str) -> None:
        self.program = program
        release = re.search(r"release (\d+)\.(\d+)", run_tool([program, "--version"]))
        if not release:
            raise CompileError(f"{program} is not nvcc: it does not say which release it is")
        self.release = int(release[1]), int(release[2])
        self.major, self.version = self.release[0], f"nvcc {release[1]}.{release[2]}"
        self._capabilities = [int(n) for n in re.findall(r"sm_(\d+)", run_tool([program, "--list-gpu-code"]))]

    def capabilities(self) -> list[int]:
        return self._capabilities

    def compile(self, path: Path, options: Sequence[str], folder: Path | None = None) -> Compiled:
        """The device code of a CUDA or PTX file. Relative paths in `options` start from `folder`."""
        with tempfile.TemporaryDirectory() as scratch:
            cubin = Path(scratch, "kernels.cubin")
            outputs = "--cubin", "--keep", "--keep-dir", scratch, "-Xptxas", "-v", "-o", cubin
            log = run_tool([self.program, *outputs, *options, *self._wheel_headers(), path], folder)
            if not cubin.exists():
                raise CompileError(f"{self.version} made no machine code with the options {' '.join(options)}\n{log}")
            ptx = next(Path(scratch).glob("*.ptx"), path).read_text(errors="replace")
            return Compiled(log, cubin.read_bytes(), (), ptx)

    def _wheel_headers(self) -> list[str]:
        """Libraries installed by pip, such as cuBLAS. They come after nvcc's own headers."""
        libraries = [f"cu{self.major}", "cudnn", "nccl"]
        if self.major < 13:
            libraries += [wheel[7:].replace("-", "_") for wheel in _WHEELS_BY_HEADER.values() if "cccl" not in wheel]
        folders = (Path(root, "nvidia", library, "include") for root in sys.path for library in libraries)
        return [part for folder in folders if folder.is_dir() for part in ("-isystem", str(folder.absolute()))]


def run_tool(command: Sequence[str | Path], folder: Path | None = None) -> str:
    """What one of the toolkit's programs prints. If it fails, that is the error's message."""
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    printed = done.stdout.decode(errors="replace").strip()
    if done.returncode:
        raise CompileError(printed or f"{command[0]} failed with status {done.returncode}")
    return printed


def programs(name: str) -> list[str]:
    """One of the toolkit's programs: from NVIDIA's wheels or an installed toolkit, and then from the path."""
    from cuda.pathfinder import find_nvidia_binary_utility

    found = find_nvidia_binary_utility(name), shutil.which(name)
    return list(dict.fromkeys(str(Path(path).absolute()) for path in found if path))


def cuobjdump(*arguments: str | Path, folder: Path | None = None) -> str:
    if not (found := programs("cuobjdump")):
        raise CompileError("reading a binary needs cuobjdump. To install it: pip install nvidia-cuda-cuobjdump")
    return run_tool([found[0], *arguments], folder)


nvcc_at = cache(Nvcc)


def installed_nvccs() -> list[Nvcc]:
    """The one on the path comes first, since it is the one that the user's own build runs."""
    working = []
    for program in filter(None, (shutil.which("nvcc"), *programs("nvcc"))):
        try:
            working.append(nvcc_at(program))
        except (OSError, CompileError):
            continue
    return working


def remedy(log: str, major: int = 13) -> str | None:
    """What supplies the header or the host compiler that a failed compile lacked, if it lacked one that we know."""
    if "Failed to preprocess host compiler" in log or "Cannot find compiler" in log:
        return "nvcc needs a host C++ compiler. On Debian or Ubuntu: apt install g++"
    missing = _MISSING_HEADER.search(log)
    header = (missing[1] or missing[2]) if missing else ""
    for start, wheel in _WHEELS_BY_HEADER.items():
        if re.match(start, header):
            suffix = f"-cu{major}" if major < 13 or start in ("cudnn", "nccl") else ""
            return f"To install {header}: pip install {wheel}{suffix}"
    if header == _TORCH_CUDA_SETTINGS:
        return f"A PyTorch built without CUDA lacks {header}. To do without it, add: {_WITHOUT_TORCH_CUDA_SETTINGS}"
    if re.match(r"(torch|ATen|c10)/|Python\.h", header):
        if not (torch := importlib.util.find_spec("torch")):
            return f"To install {header}: pip install torch"
        root = Path(str(torch.origin)).parent / "include"
        folders = root, root / "torch/csrc/api/include", sysconfig.get_path("include")
        return "For PyTorch's headers, add: " + " ".join(f"-I {folder}" for folder in folders)
    return None

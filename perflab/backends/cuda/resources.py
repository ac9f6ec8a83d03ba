"""What a compiled kernel uses: from the assembler's report, and from its machine code."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from perflab.backends.cuda.rtc import toolkit_files
from perflab.core.errors import CompileError

# CuPy's own, so that the figures are those of the code that it would run. A cached compile prints no report.
REPORTING_OPTIONS = "--std=c++17", "-ftz=true", "--ptxas-options=-v", "--no-cache"


class Resources(NamedTuple):
    registers: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    shared_bytes: int


def resources_in(log: str) -> dict[str, Resources]:
    """By each kernel's mangled name."""
    found = {}
    for symbol, report in re.findall(r"entry function '([^']+)'(.*?)(?=entry function '|\Z)", log, re.DOTALL):
        registers = re.search(r"Used (\d+) registers", report)
        frame = re.search(
            rf"for {re.escape(symbol)}\s[^\n]*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill",
            report,
        )
        if not (registers and frame):
            raise CompileError(f"the compiler did not report what {symbol} uses:\n{log}")
        shared = re.search(r"(\d+) bytes smem", report)
        stack, stores, loads = map(int, frame.groups())
        found[symbol] = Resources(int(registers[1]), stack, stores, loads, int(shared[1]) if shared else 0)
    return found


def disassembled(binary: bytes) -> str | None:
    """None if no disassembler here reads it. Version 13 refuses sm_70."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(binary)
        for program in filter(None, (*toolkit_files("bin/nvdisasm", "bin/nvdisasm.exe"), shutil.which("nvdisasm"))):
            try:
                return subprocess.run([str(program), "-c", path], capture_output=True, text=True, check=True).stdout
            except (OSError, subprocess.CalledProcessError):
                continue
    return None


def local_traffic_in_loop(assembly: str, symbol: str) -> tuple[int, int]:
    """Loads and stores of local memory in the kernel's innermost loop: of several, the one that has the most."""
    section = re.search(rf"^\.text\.{re.escape(symbol)}:$(.*?)(?=^\.text\.|\Z)", assembly, re.DOTALL | re.MULTILINE)
    code = section[1] if section else ""
    labels = {found[1]: found.start() for found in re.finditer(r"^(\.L\w+):", code, re.MULTILINE)}
    # A loop runs from a label to the last branch back to it.
    ends = {labels[b[1]]: b.end() for b in re.finditer(r"\bBRA\b[^;]*`\((\.L\w+)\)", code) if labels[b[1]] < b.start()}
    innermost = [
        code[start:end] for start, end in ends.items() if not any(start < s and e <= end for s, e in ends.items())
    ]
    counts = [(len(re.findall(r"\bLDL\b", loop)), len(re.findall(r"\bSTL\b", loop))) for loop in innermost]
    return max(counts, key=sum, default=(0, 0))

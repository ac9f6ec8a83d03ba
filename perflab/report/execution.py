"""Executes one notebook through papermill, saying what it is doing, and keeps what ran however it ends."""

import contextlib
import json
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from papermill.engines import NBClientEngine, papermill_engines
from traitlets.config import Config

from perflab.lab.base.notebook import IN_REPORT

CELL_SECONDS = 3600
# The longest that the terminal stays silent.
SILENT_SECONDS = 15
_PROGRESS = re.compile(r"^.+: \d+ of \d+\n", re.MULTILINE)


class Execution:
    """`notebook` has the outputs so far, and `failure` says why it stopped short, if it did."""

    def __init__(self, name: str, source: Path) -> None:
        self.notebook, self.failure = nbformat.read(source, 4), ""
        self._name, self._source, self._last_word = name, source, time.monotonic()

    def run(self, values: Mapping[str, Any]) -> None:
        self.write(f"Running {self._name}\n")
        try:
            with _own_kernel() as config, self._heartbeat():
                papermill.execute_notebook(
                    self._source,
                    None,
                    dict(values),
                    "perflab",
                    kernel_name="python3",
                    progress_bar=False,
                    execution_timeout=CELL_SECONDS,
                    stderr_file=self,
                    config=config,
                    execution=self,
                )
        except papermill.PapermillExecutionError as error:
            self.failure = f"{error.ename}: {error.evalue}"
        except DeadKernelError:
            self.failure = f"its process died{self._place()}"
        except CellTimeoutError:
            self.failure = f"a cell took over {CELL_SECONDS} s{self._place()}"
        except KeyboardInterrupt:
            self.failure = f"it was interrupted{self._place()}"
            raise
        finally:
            self._drop_progress()

    def write(self, text: str) -> None:
        """The notebook's standard error, which has its progress, is passed on as it comes."""
        self._last_word = time.monotonic()
        print(text, end="", file=sys.stderr, flush=True)

    def flush(self) -> None:
        """papermill takes this object for a file."""

    def _place(self) -> str:
        begun = [cell for cell in self.notebook.cells if cell.metadata.get("papermill", {}).get("start_time")]
        texts = (cell.source for cell in begun if cell.cell_type == "markdown")
        headings = [heading for text in texts for heading in re.findall(r"\A#+ (.+)", text)]
        return f' under "{headings[-1]}"' if headings else ""

    @contextlib.contextmanager
    def _heartbeat(self) -> Iterator[None]:
        start, done = time.monotonic(), threading.Event()

        def beat() -> None:
            while not done.wait(max(self._last_word + SILENT_SECONDS - time.monotonic(), 0)):
                if (now := time.monotonic()) - self._last_word >= SILENT_SECONDS:
                    self.write(f"{self._name}: working{self._place()}, after {now - start:.0f} s\n")

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _drop_progress(self) -> None:
        """The kernel sends its output on a timer, which may cut a line in two. So the parts are joined first."""
        for cell in self.notebook.cells:
            if "outputs" not in cell:
                continue
            kept = []
            for is_stderr, outputs in groupby(cell.outputs, lambda output: output.get("name") == "stderr"):
                if not is_stderr:
                    kept += list(outputs)
                elif text := _PROGRESS.sub("", "".join(output.text for output in outputs)):
                    kept.append(nbformat.v4.new_output("stream", name="stderr", text=text))
            cell.outputs = kept


class _Engine(NBClientEngine):
    """papermill gives no notebook back when a kernel dies, so this takes hold of it first."""

    @classmethod
    def execute_managed_notebook(cls, manager: Any, kernel_name: str, *, execution: Execution, **options: Any) -> Any:
        execution.notebook = manager.nb
        return super().execute_managed_notebook(manager, kernel_name, **options)


papermill_engines.register("perflab", _Engine)


@contextlib.contextmanager
def _own_kernel() -> Iterator[Config]:
    """Makes "python3" mean this interpreter, whatever other kernels the user has installed."""
    before = os.environ.get("JUPYTER_PATH", "")
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "kernels", "python3", "kernel.json")
        spec.parent.mkdir(parents=True)
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        kernel = {"argv": command, "display_name": "Python 3", "language": "python", "env": {IN_REPORT: "1"}}
        spec.write_text(json.dumps(kernel))
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [folder, before]))
        try:
            # A socket in a private folder, where the default is a TCP port that other users can see.
            private = {"transport": "ipc", "ip": str(Path(folder, "k"))} if os.name == "posix" else {}
            yield Config({"KernelManager": private})
        finally:
            os.environ["JUPYTER_PATH"] = before

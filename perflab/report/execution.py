"""Executes one notebook through papermill, saying what it is doing, and keeps what ran however it ends."""

import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from types import FrameType
from typing import Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from papermill.engines import NBClientEngine, papermill_engines
from papermill.translators import PythonTranslator, papermill_translators
from traitlets.config import Config

from perflab.measure.reporting import SAMPLES_FILE

CELL_SECONDS = 3600
# The longest that the terminal stays silent.
SILENT_SECONDS = 15
# Whatever the user's own environment says, figures must become outputs for the page to have them.
_FIGURES_AS_OUTPUTS = {
    "PLOTLY_RENDERER": "plotly_mimetype",
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",
}
_PROGRESS = re.compile(r"^.+: \d+ of \d+\n", re.MULTILINE)


class Terminated(SystemExit):
    """A signal asked this process to end. Its status is the one that a shell would give."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.name = signal.Signals(number).name


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """SIGTERM, as a CI runner sends at its time limit, unwinds as Ctrl-C does, so that the run is kept."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise Terminated(number)

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


class Execution:
    """`notebook` has the outputs so far, and `failure` says why it stopped short, if it did."""

    def __init__(self, name: str, source: Path) -> None:
        self.notebook, self.failure = nbformat.read(source, 4), ""
        self._name, self._source, self._last_word = name, source, time.monotonic()
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, values: Mapping[str, Any], samples: Path) -> None:
        """The kernel adds to the file `samples` what the notebook's own calls measure."""
        self.write(f"Running {self._name}\n")
        try:
            with _own_kernel(self._source.parent, samples) as config, self._heartbeat():
                papermill.execute_notebook(
                    # papermill takes a path for a format string.
                    str(self._source).replace("{", "{{").replace("}", "}}"),
                    None,
                    dict(values),
                    "perflab",
                    kernel_name="python3",
                    language="python",
                    kernel_manager_class=self._manager_class(),
                    progress_bar=False,
                    execution_timeout=CELL_SECONDS,
                    stderr_file=self,
                    config=config,
                    execution=self,
                )
        except papermill.PapermillExecutionError as error:
            self.failure = f"{error.ename}: {error.evalue}"
        except DeadKernelError:
            self.failure = f"its process {self._ending()}{self._place()}"
        except CellTimeoutError:
            self.failure = f"a cell took over {CELL_SECONDS} s{self._place()}"
        except KeyboardInterrupt:
            self.failure = f"it was interrupted{self._place()}"
            raise
        except Terminated as stop:
            self.failure = f"it was stopped by {stop.name}{self._place()}"
            raise
        except Exception as error:
            self.failure = f"it could not be run. {type(error).__name__}: {error}"
            raise
        finally:
            self._drop_progress()

    def write(self, text: str) -> None:
        """The notebook's standard error, which has its progress, is passed on as it comes."""
        self._last_word = time.monotonic()
        print(text, end="", file=sys.stderr, flush=True)

    def flush(self) -> None:
        """papermill takes this object for a file."""

    def _manager_class(self) -> type[AsyncKernelManager]:
        """nbclient says only that a kernel died, so this keeps hold of its process."""
        execution = self

        class Manager(AsyncKernelManager):
            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                await super().start_kernel(**options)
                execution._process = getattr(self.provisioner, "process", None)

        return Manager

    def _ending(self) -> str:
        status = self._process.poll() if self._process else None
        if status is None:
            return "died"
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by {signal.Signals(-status).name} ({signal.strsignal(-status)})"

    def _place(self) -> str:
        """The cell that began last, counted from the top of the user's own file, and the heading that it is under."""
        own = [cell for cell in self.notebook.cells if "injected-parameters" not in cell.metadata.get("tags", ())]
        begun = [cell for cell in own if cell.metadata.get("papermill", {}).get("start_time")]
        if not begun:
            return ""
        texts = (cell.source for cell in begun if cell.cell_type == "markdown")
        headings = [heading for text in texts for heading in re.findall(r"\A#+ (.+)", text)]
        return f" in cell {len(begun)}" + (f' under "{headings[-1]}"' if headings else "")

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


class _Translator(PythonTranslator):
    """papermill would write a tuple, and each key of a dict, as text."""

    @classmethod
    def translate_dict(cls, value: Mapping[Any, Any]) -> str:
        return f"dict({cls.translate_list(value.items())})"

    @classmethod
    def translate(cls, value: Any) -> str:
        return f"tuple({cls.translate_list(value)})" if isinstance(value, tuple) else super().translate(value)


# It reads the cell of parameters by patterns, and would warn that those which it misses are unknown.
logging.getLogger("papermill").setLevel(logging.ERROR)
papermill_engines.register("perflab", _Engine)
papermill_translators.register("python3", _Translator)


@contextlib.contextmanager
def _own_kernel(notebook_folder: Path, samples: Path) -> Iterator[Config]:
    """Makes "python3" mean this interpreter, whatever other kernels the user has installed."""
    before = os.environ.get("JUPYTER_PATH", "")
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "kernels", "python3", "kernel.json")
        spec.parent.mkdir(parents=True)
        # As in JupyterLab, the notebook can import the modules beside it.
        imports = f"import sys; sys.path.append({str(notebook_folder)!r}); del sys"
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        command.append(f"--IPKernelApp.exec_lines={imports}")
        settings = {SAMPLES_FILE: str(samples), **_FIGURES_AS_OUTPUTS}
        kernel = {"argv": command, "display_name": "Python 3", "language": "python", "env": settings}
        spec.write_text(json.dumps(kernel))
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [folder, before]))
        try:
            # A socket in a private folder, where the default is a TCP port that other users can see.
            private = {"transport": "ipc", "ip": str(Path(folder, "k"))} if os.name == "posix" else {}
            yield Config({"KernelManager": private})
        finally:
            os.environ["JUPYTER_PATH"] = before

"""The calls that every operation has, ours and a user's alike: `kernel`, `remove` and `tune`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from perflab.core.arguments import positive
from perflab.core.errors import InputError, TuningWarning
from perflab.core.example import REFERENCE
from perflab.core.files import locked
from perflab.core.kernel import plain_name
from perflab.core.operation import Operation
from perflab.dispatch.tunings import Tuned, tuning_path
from perflab.measure.journal import Journal
from perflab.measure.progress import progress_bar
from perflab.measure.records import Measurement, append_measurements, checked_labels, read_measurements
from perflab.measure.reporting import report_samples
from perflab.runtime.foreign import Variant, variants
from perflab.runtime.state import get_num_threads, stored_tuning, use_tuning
from perflab.tuning.findings import Findings
from perflab.tuning.report import Tuning, conclude
from perflab.tuning.search import search_here, search_on_cluster
from perflab.tuning.subjects import Subject
from perflab.tuning.trials import Pace


class Tunable(ABC):
    _operation: Operation

    def kernel(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        params: Mapping[str, Sequence[Any]] | None = None,
        name: str | None = None,
        rejects: Callable[..., Any] | None = None,
        work: Callable[..., Any] | None = None,
        dtypes: Sequence[str] = ("float32",),
        device: str = "cpu",
    ) -> Any:
        """Add a function as a candidate, in place of any of that name, and return it. Also works as a decorator.

        For an operation of perflab's, the function is checked and timed at once, and a wrong answer raises
        `WrongAnswerError`. For one of yours, `check` and `tune` do that.

        A candidate gets the caller's arrays, and may answer with another library's: a caller who gave NumPy arrays or
        tensors gets that kind back. `rejects` and `work` should look only at shapes, types and scalars, since their
        answers are kept for like calls.

        Args:
            function: Takes the operation's arguments, and then the parameters by name.
            params: A list of values for each parameter. Each of up to 256 combinations is a candidate, such as
                "blocked[block=64]".
            name: By default the function's.
            rejects: Gives the reason that it cannot run a call, or None. It takes the call's arguments, or for an
                operation of perflab's the problem, and any of the parameters.
            work: Takes the same, and gives a count, or counts by name, that its time follows.
            dtypes: For an operation of perflab's, the types that it takes.
            device: With "cuda", it gets CuPy arrays. On CUDA tensors it runs on torch's stream and allocates torch's
                memory. Host arrays are copied, and written ones copied back, which counts in its time.

        Example:
            @softmax.kernel(params={"block": [64, 256]})
            def blocked(x, block): ...
        """
        if function is None:
            return functools.partial(
                self.kernel, params=params, name=name, rejects=rejects, work=work, dtypes=dtypes, device=device
            )
        added = variants(function, name, params, rejects, work, device)
        if (name := plain_name(added[0].name)) == REFERENCE:
            raise InputError(f"name={name!r} is taken by the reference; give this candidate another")
        self._replace(name, added, dtypes)
        return function

    def remove(self, name: str) -> None:
        """Take away the candidate that was added under `name`, with all its settings.

        Example:
            softmax.remove("blocked")
        """
        operation = self._operation
        added = {plain_name(kernel.name) for kernel in operation.kernels if kernel.rates is not None} - {REFERENCE}
        if name not in added:
            raise InputError(f"name={name!r} is not a candidate added to {operation.name}; those are {sorted(added)}")
        self._replace(name, [], ())

    def tune(
        self,
        seconds: float = 60.0,
        *,
        workload: Any = None,
        device: str | None = None,
        timeout: float | None = None,
        client: Any = None,
        out: str | os.PathLike[str] | None = None,
        labels: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> Tuning:
        """Check and time the candidates, store what was found, and choose by it from now on.

        A tuning that was stopped goes on where it was, and one that is still running refuses a second.
        Compiling is in no sample. With hangs and starting the worker it may take half of `seconds`, and any more is
        added. If the disk fills, the tuning holds for this process, with a `TuningWarning`.

        An operation of yours is tried at the sizes of `check`, which may overrun by 4 s, and then at up to 700 in all.
        Candidates alternate in short rounds, and only near ties get many. One that is far behind, and slow, waits until
        its rivals are as slow. They are copied to a worker process, so the caller does not see what they write to a
        global. The worker has the caller's environment and its thread counts for perflab and torch, and idle threads of
        OpenBLAS and OpenMP spin only briefly there. What cannot be pickled, such as a ctypes function, runs in a fork,
        which Windows lacks and which CUDA or OpenMP may not survive.

        A candidate's tuning lapses with another build of a package that it names or imports, of one that those require,
        or of a compiled library that it names. All lapse if that is so for the reference or `inputs`, with another
        NumPy or Python, and on Linux with another build of any library that the worker loaded from outside the system's
        folders and the installed packages.

        An operation of perflab's tunes the workload's layers of its own kind, which for `conv1d` are those one row
        high. A conv is tuned with kept weights and without. The kernels that the rates put within twice the fastest are
        timed, and the best two then try the four nearest values of each parameter in turn. The speed-up is over the
        untuned choice, and each workload adds its layers to those tuned before.

        Args:
            seconds: About how long it may take.
            workload: For an operation of perflab's, the layers to tune its kernels' tiles on: a workload, or anything
                that `load_workload` reads. One of yours is tuned over its sizes.
            device: With a workload, "cuda" tunes the GPU's kernels.
            timeout: For an operation of yours, a call that takes so many seconds, plus 20 times the reference's time,
                has hung. By default it is a tenth of `seconds`, and at least 3.
            client: For an operation of yours, a Dask client among whose hosts the sizes are shared. They should be like
                the machine that will make the calls.
            out: A results file to add the samples to. Different operations may share one.
            labels: Values to keep with the results, each as a column.
            progress: Whether to show progress on standard error.

        Example:
            print(softmax.tune(seconds=30))
            print(perflab.conv2d.tune(workload="resnet18"))
        """
        seconds, labels = positive("seconds", seconds), checked_labels(labels)
        pace = Pace(seconds, max(seconds / 10, 3.0) if timeout is None else positive("timeout", timeout))
        operation, subject = self._operation, self._subject(workload, device)
        if out is not None:
            # A file that cannot take the results is better found now.
            append_measurements(Path(out), [])
            read_measurements(Path(out))
        # If this is stopped, an earlier tuning stays in force.
        stored_tuning(operation)
        code = {kernel.name: kernel.digest for kernel in operation.kernels}
        libraries, basis, path = operation.libraries(), operation.basis, tuning_path(operation)
        settings = code, libraries, subject.identity, get_num_threads(), bool(client)
        with _sole_journal(path, repr(settings)) as journal:
            findings = Findings(subject.sizes, journal)
            if journal.resumed and progress:
                print(f"Resuming the tuning of {journal.run}, with {len(findings.trials)} sizes done", file=sys.stderr)
            search = (
                search_on_cluster(client, subject, pace, findings) if client else search_here(subject, pace, findings)
            )
            with (
                progress_bar(f"Tuning {operation.name}, in seconds", round(seconds), progress) as advance,
                contextlib.closing(search),
            ):
                for spent in search:
                    advance(spent)
                findings.need_trials(operation.name)
                tuned, tuning = conclude(subject, findings, code, labels)
                advance(seconds + 1)
            tuned = replace(tuned, libraries=libraries)
            if operation.has_rates:
                # Each workload adds its layers, and another process may have added some since this one looked.
                tuned = tuned.added_to(Tuned.read(path)).added_to(stored_tuning(operation))
            use_tuning(operation, basis, tuned)
            tuned.write(path)
            if out is not None:
                _add_results(Path(out), tuning.measurements)
        report_samples(tuning.measurements)
        return tuning

    @abstractmethod
    def _replace(self, name: str, added: Sequence[Variant], dtypes: Sequence[str]) -> None:
        """Put these in place of the candidate of that name."""

    @abstractmethod
    def _subject(self, workload: Any, device: str | None) -> Subject:
        """What a tuning with these arguments searches."""


@contextlib.contextmanager
def _sole_journal(path: Path, settings: str) -> Iterator[Journal]:
    """Of the one run that may be making the tuning at `path`. It is deleted if the run finishes."""
    with contextlib.ExitStack() as cleanup:
        try:
            cleanup.enter_context(locked(path, f"another tune() of this operation is running, and will write {path}"))
            journal = Journal(path, settings)
        except OSError:
            # The cache is read-only or full. Storing the tuning will say so.
            journal = Journal()
        yield journal
        journal.close()


def _add_results(path: Path, measurements: Sequence[Measurement]) -> None:
    try:
        append_measurements(path, measurements)
    except OSError as error:
        message = f"The samples are only in the tuning's `results`, because {path} could not take them: {error}"
        warnings.warn(message, TuningWarning, stacklevel=3)

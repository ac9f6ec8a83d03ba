"""The caller's side of a diagnosis's worker. A build that ends the worker costs only that build."""

from collections.abc import Collection
from typing import Any

from perflab.core.errors import InputError
from perflab.diagnosis.causes import Remedies
from perflab.diagnosis.rig import Rig
from perflab.diagnosis.search import AS_WRITTEN, Sampled
from perflab.diagnosis.subject import Subject
from perflab.measure.sending import worker_for
from perflab.measure.worker import Worker, WorkerError

# A check, a timing or an instrumented call takes at most about so many times as long as one call.
CALLS_IN_A_STEP = 100


class Session:
    """`seconds` is roughly the time of one call."""

    def __init__(self, subject: Subject, timeout: float) -> None:
        self.subject, self.timeout, self.seconds = subject, timeout, 0.0
        self._worker: Worker | None = None
        self._faults: dict[Remedies, str] = {AS_WRITTEN: ""}

    def close(self) -> None:
        if self._worker and self._worker.is_alive:
            self._worker.close()

    def ask(self, method: str, *arguments: object, steps: int = 1) -> Any:
        if not (self._worker and self._worker.is_alive):
            self._worker = worker_for(Rig, self.subject, self.subject.pickled)
            try:
                self.seconds = self._worker.ask("run", timeout=self.timeout)
            except WorkerError as error:
                raise self.failure(error) from None
        timeout = max(self.timeout, 60) + steps * CALLS_IN_A_STEP * self.seconds
        return self._worker.ask(method, *arguments, timeout=timeout)

    def failure(self, error: WorkerError) -> InputError:
        """For a fault of the function as it is written."""
        if error.kind in ("TypingError", "UnsupportedError", "UnsupportedBytecodeError", "LoweringError"):
            return InputError(f"{self.subject.name} does not compile for these arguments. {error.detail}")
        if error.kind == InputError.__name__:
            return InputError(error.detail)
        hint = ". If it is only slow, pass smaller arrays or a longer timeout" if error.kind == "hang" else ""
        return InputError(f"{self.subject.name} {error}{hint}")

    def fault(self, remedies: Remedies) -> str:
        if remedies not in self._faults:
            try:
                self._faults[remedies] = self.ask("fault", remedies)
            except WorkerError as error:
                self._faults[remedies] = f"it {error}".partition("\n")[0]
        return self._faults[remedies]

    def sample(self, builds: Collection[Remedies]) -> dict[Remedies, Sampled]:
        sound = [remedies for remedies in builds if not self.fault(remedies)]
        try:
            return self.ask("sample", sound, steps=len(sound))
        except WorkerError as error:
            raise self.failure(error) from None

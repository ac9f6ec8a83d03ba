"""Makes the arguments of one size, and checks and times candidates on them. For a user's code it runs in a worker."""

from typing import NamedTuple

from perflab.core.errors import InputError
from perflab.core.kernel import Parameter
from perflab.core.operation import Libraries
from perflab.core.problem import Facts
from perflab.measure.checking import Checker, Passed
from perflab.measure.devices import device_named
from perflab.measure.sending import Receiver
from perflab.measure.serving import Watchdog, serve, standard_pipes
from perflab.measure.timing import take_samples
from perflab.tuning.libraries import loaded_libraries
from perflab.tuning.problem import DOES_NOT_FIT
from perflab.tuning.sizes import Point, spelled
from perflab.tuning.subjects import Definition, Layers, Subject


class Prepared(NamedTuple):
    """`problem` is the call in words. The first of the `contenders` is the baseline."""

    facts: Facts
    problem: str
    contenders: list[str]


class Considered(NamedTuple):
    rejected: str | None
    work: dict[str, float]
    parameters: dict[str, Parameter]


class Rig:
    """At each size, `prepare` comes first, and `expect` before any `check`."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.device = subject.device if isinstance(subject, Layers) else device_named("cpu")

    def prepare(self, point: Point) -> Prepared | None:
        """None if the user has no arguments of this size."""
        # The last size's arrays go before this one's are made.
        vars(self).pop("example", None)
        vars(self).pop("checker", None)
        if not (example := self.subject.example(point)):
            return None
        self.example, self.where = example, spelled(point)
        problem = example.problem
        return Prepared(problem.facts(self.device.target), str(problem), self.subject.contenders(problem))

    def expect(self) -> bool:
        """Run the reference. Says whether it returned None."""
        self.checker = Checker(self.example, f"reference on {self.where}", self._on_call)
        self.device.warm_up()
        return self.checker.expected.outcome.returned is None

    def consider(self, name: str) -> Considered:
        problem, target = self.example.problem, self.device.target
        kernel = self.subject.kernel(problem, name)
        if reason := kernel.rejects(problem, target):
            if reason.startswith(DOES_NOT_FIT):
                raise InputError(reason)
            return Considered(reason, {}, {})
        # A layer's model is its measured time, so it needs no counts.
        work = kernel.work(problem, target) if isinstance(self.subject, Definition) else {}
        return Considered(None, dict(work), dict(kernel.parameters(problem, target)))

    def check(self, name: str) -> Passed:
        uses_gpu = self.subject.kernel(self.example.problem, name).device == "cuda"
        return self.checker.check(f"{name} on {self.where}", name, uses_gpu)

    def sample(self, name: str, seconds: float | None) -> list[float]:
        """Just one, if it is given no seconds."""
        call, timer = self.example.call(name), self.checker.timer_on(self.device)
        return take_samples(call, seconds, timer) if seconds else [timer(call)]

    def libraries(self) -> Libraries:
        return {}

    def _on_call(self) -> None:
        """Called before each call of a check."""


class WorkerRig(Receiver, Rig):
    def take(self, subject: Definition) -> None:
        Rig.__init__(self, subject)

    def libraries(self) -> Libraries:
        return loaded_libraries()

    def _on_call(self) -> None:
        Watchdog.restart()


def main() -> None:
    serve(WorkerRig(), *standard_pipes())

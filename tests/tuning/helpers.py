"""Small operations, and ways to check and tune them without timing anything."""

import runpy
from dataclasses import replace

import numpy as np

import perflab
from perflab.core.example import Tolerance
from perflab.measure.answers import Rounded
from perflab.measure.inputs import Inputs, Outcome
from perflab.measure.journal import Journal
from perflab.runtime.state import use_tuning
from perflab.tuning.findings import Findings, Trial
from perflab.tuning.report import conclude
from perflab.tuning.rig import Rig
from tests.helpers import randn

COSTS = {"reference": lambda **sizes: 1e-3, "fast": lambda **sizes: 1e-6}


def vector(n):
    return (randn(n),)


def doubling(sizes=(1, 300)):
    return perflab.operation(lambda x: x * 2, inputs=vector, sizes={"n": sizes}, name="double")


def judged(answer, reference, *arguments, **tolerance):
    inputs = Inputs(dict(enumerate(arguments)))
    call = lambda: reference(*arguments)  # noqa: E731
    return Rounded(inputs.run(call), call, inputs, Tolerance(**tolerance)).check("it", Outcome(answer))


def with_element(array, place, value):
    array = array.copy()
    array[place] = value
    return array


def tuned_on(operation, costs, inputs=vector, count=200):
    """Gives it the tuning that these times would lead to."""
    subject, rng = operation._definition, np.random.default_rng(0)
    findings = Findings(subject.sizes, Journal())
    for point, _ in zip(
        [*subject.sizes.awkward(), *subject.sizes.ladders(), *subject.sizes.scattered()], range(count), strict=False
    ):
        problem = operation.problem(inputs(**subject.sizes.values(point)), {})
        kind, numbers, details = problem.facts(None)
        trial = Trial(point, kind, numbers, "", "here", {"name": "a model"}, details=details)
        for kernel in operation.kernels:
            if not kernel.rejects(problem, None):
                seconds = costs[kernel.name](**point) * rng.lognormal(0, 0.02)
                trial.rounds[kernel.name], trial.work[kernel.name] = [[seconds]], dict(kernel.work(problem, None))
                trial.errors[kernel.name] = trial.first_seconds[kernel.name] = 0.0
                trial.parameters[kernel.name] = {key: p.value for key, p in kernel.parameters(problem, None).items()}
        findings.trials.append(trial)
    tuned, tuning = conclude(subject, findings, {kernel.name: kernel.digest for kernel in operation.kernels}, None)
    use_tuning(operation, operation.basis, replace(tuned, libraries=operation.libraries()))
    return tuning


def exported(operation, folder):
    operation.export(folder / "chooser.py")
    return runpy.run_path(str(folder / "chooser.py"))["choose"]


def checked_here(operation, point):
    """The worker's checks in this process, which has the emulator and starts at once."""
    rig = Rig(operation._definition)
    contenders = rig.prepare(point).contenders
    rig.expect()
    return [rig.check(name).error for name in contenders][-1]


def read_only(array):
    array.flags.writeable = False
    return array


def plain_1x1(problem):
    plain = problem.weight_shape[2:] == problem.stride == (1, 1) and not problem.is_padded and problem.groups == 1
    return None if plain else "needs a plain 1x1 filter"


def matmul(x, weight, bias, *options):
    return np.einsum("nchw,oc->nohw", x, weight[:, :, 0, 0]) + bias[:, None, None]

"""A CPU kernel's class declares all that its task is given, and only the kernel's own steps assign it."""

import inspect
from itertools import chain

import numpy as np
import pytest

import perflab.network.choice  # noqa: F401  (it defines pooling and moments)
from perflab.backends.cpu import design
from perflab.backends.cpu.design import Design
from perflab.backends.cpu.host import host_target
from perflab.core.operation import OPERATIONS

NAMES = "conv2d", "upsample_trilinear", "upsample_trilinear_backward", "pool", "block_moments", "group_moments"
NAMES += "product", "attention"
KERNELS = [(name, kernel.name) for name in NAMES for kernel in OPERATIONS[name].kernels_on("cpu")]


class Unbuilt:
    """Stands for a job, so that nothing is compiled."""

    run, routines = None, []


@pytest.mark.parametrize(("operation_name", "kernel_name"), KERNELS)
def test_a_field_is_declared_and_no_shared_step_sets_it(operation_name, kernel_name, monkeypatch):
    operation, target, assignments = OPERATIONS[operation_name], host_target(), []
    kernel = next(kernel for kernel in operation.kernels_on("cpu") if kernel.name == kernel_name)
    problems = chain(operation.awkward(), _samples(operation))
    problem = next(problem for problem in problems if not kernel.rejects(problem, target))

    def assign(self, name, value):
        assignments.append((name, inspect.currentframe().f_back.f_code.co_name))
        vars(self)[name] = value

    monkeypatch.setattr(Design, "__setattr__", assign)
    monkeypatch.setattr(design, "Job", lambda *arguments: Unbuilt)
    monkeypatch.setattr("perflab.backends.cpu.gemm.pack.Job", lambda *arguments: Unbuilt)
    monkeypatch.setattr("perflab.ops.conv.cpu.winograd_weights.Job", lambda *arguments: Unbuilt)
    kernel.build(problem, target)

    declared = {name for base in kernel.code.__mro__ for name in inspect.get_annotations(base)}
    assert {name for name, _ in assignments} <= declared
    assert {step for name, step in assignments if name != "scratch"} <= {"__init__", "plan", "build"}
    assert any(step == "plan" for _, step in assignments)


def _samples(operation):
    """They are drawn only if no awkward problem suits."""
    yield from operation.samples(np.random.default_rng(0), "cpu")

"""Every candidate shows itself, and its parameters can be set."""

import json

import numpy as np
import pytest

import perflab
from perflab.cli import main
from perflab.core.operation import OPERATIONS
from perflab.measure.checking import check_kernel
from perflab.runtime.planner import plan_for
from tests.helpers import randn

X, W = randn(2, 19, 11, 13), randn(19, 19, 3, 3)
# The convs of other ranks share conv2d's kernels, and their parameters.
ON_GPU = [
    (op, kernel)
    for op in OPERATIONS.values()
    for kernel in op.kernels_on("cuda")
    if op.name == "conv2d" or not op.name.startswith("conv")
]


@pytest.mark.slow
def test_show_prints_parameters_source_and_machine_code(capsys):
    command = ["explain", "resnet18", "--layer", "conv1", "--kernel", "direct_channels[mr=2]", "--show"]
    assert main(command) == 0
    parameters, source, machine_code = capsys.readouterr().out.split("\n== ")[1:]
    assert ("mr=2" in parameters, "def microkernel_2x" in source, "fm" in machine_code) == (True, True, True)
    assert main([*command, "--json"]) == 0
    (plan,) = json.loads(capsys.readouterr().out)
    assert plan["source"].strip() in source and plan["machine_code"].strip() in machine_code
    assert main(["explain", "resnet18", "--layer", "conv_1"]) == 2
    assert "Did you mean 'conv1'" in capsys.readouterr().err


def test_a_gpu_kernel_shows_itself_without_a_gpu():
    candidate = perflab.explain(perflab.conv2d, X, W, gpu="A100")["cuda_direct"]
    assert "__global__" in candidate.source()
    assert "FFMA" in candidate.machine_code()


def test_a_fused_function_shows_each_of_its_loops():
    plan = perflab.explain(perflab.fuse(lambda a, b: (np.sqrt(a), a + b)), X[0, 0, 0], X)
    assert plan["fused"].source().count("def fused(") == 2
    assert "sqrt" in plan["fused"].machine_code()


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("gemm_im2col[rm=2]", "cannot set 'rm'.*mr"),
        ("gemm_im2col[mr=2,mr=3]", "each to be set once"),
        ("gemm_im2col[mr=0]", r"mr must be one of \[1, 2"),
        ("gemm_im2col[mr=two]", "mr must be one of"),
        ("gemm_im2col[mr=2", "must have the form"),
        ("gemm_1x1[mr=2]", "needs a 1x1 filter"),
        ("nothing[mr=2]", "is unknown. Eligible kernels"),
    ],
)
def test_a_bad_parameter_is_named(kernel, message):
    with pytest.raises(perflab.InputError, match=message):
        perflab.conv2d(X, W, kernel=kernel)


def test_parameters_may_come_in_any_order_and_with_spaces():
    assert (
        perflab.explain(perflab.conv2d, X, W, kernel="gemm_im2col[kc = 64, mr=2]").chosen == "gemm_im2col[mr=2,kc=64]"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("operation", "kernel"), ON_GPU, ids=[kernel.name for _, kernel in ON_GPU])
def test_the_extreme_values_of_a_gpu_kernels_parameters_are_right(gpu, operation, kernel):
    problem = next(each for each in operation.awkward() if not kernel.rejects(each, gpu.gpu))
    names = [kernel.name]
    for name, parameter in plan_for(problem, kernel.name)[kernel.name].parameters.items():
        names += [
            f"{kernel.name}[{name}={v}]" for v in {min(parameter.values), max(parameter.values)} - {parameter.value}
        ]
    for name in names[1:] or names:
        assert check_kernel(name, problem) < 2e-5

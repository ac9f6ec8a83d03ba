"""An optimized module can be used wherever the module can: saved, loaded, nested, forked and called at any shape."""

import copy
import functools
import logging
import multiprocessing
import pickle
import random
import sys
import threading
import warnings

import pytest

import perflab

torch = pytest.importorskip("torch")
from perflab.torch import admission, parts  # noqa: E402
from tests.torch.modules import Model, assert_same, conv, few_kernels, image, in_torch, nn, norm, optimize  # noqa: E402, F401


@pytest.fixture
def captures(monkeypatch):
    """The modules whose calls have been observed, so far."""
    modules, observe = [], parts.observe
    monkeypatch.setattr(parts, "observe", lambda module, *rest: modules.append(module) or observe(module, *rest))
    return modules


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([conv(), norm(), nn.ModuleDict({"last": conv()})])
        self.gain = nn.Parameter(torch.rand(1))
        self.eval()

    def forward(self, x):
        return self.stages[2]["last"](self.stages[1](self.stages[0](x))) * self.gain


class Branching(Stages):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.parametrize("kind", [Stages, Branching])
@pytest.mark.parametrize("in_a_parent", [False, True])
def test_each_fold_is_loaded_with_no_new_capture(captures, kind, in_a_parent):
    def wrapped(module):
        return nn.Sequential(module) if in_a_parent else module

    first, x = kind(), image()
    fast = wrapped(optimize(first))
    assert_same(fast.state_dict(), wrapped(first).state_dict())
    for _ in range(4):
        fast(x)
    captures.clear()
    for fold in (wrapped(kind()) for _ in range(3)):
        assert fast.load_state_dict(fold.state_dict(), strict=False) == ([], [])
        assert_same([fast(x), fast(x), fast.state_dict()], [fold(x), fold(x), fold.state_dict()])
    assert captures == []


def test_loading_reports_what_the_modules_would():
    module, x = Stages(), image()
    fast, partial_state = optimize(module), {"gain": torch.tensor([3.0]), "extra": torch.ones(1)}
    fast(x)
    with pytest.raises(RuntimeError, match=r'Missing key.*"stages.0.weight"'):
        fast.load_state_dict(partial_state)
    assert fast.load_state_dict(partial_state, strict=False) == module.load_state_dict(partial_state, strict=False)
    assert_same(fast(x), module(x))
    other = Stages()
    fast.load_state_dict(other.state_dict(), assign=True)
    assert_same(fast(x), other(x))
    other.gain.mul_(2)
    assert_same(fast(x), other(x))


class Closures(Stages):
    """It reaches its own layers and its own state by every route but a plain attribute."""

    def __init__(self, outside):
        super().__init__()
        first, self.features = self.stages[0], {}
        self.steps = [lambda x: self.stages[1](x), lambda x, last=self.stages[2]["last"]: last(x)]
        old_forward = first.forward
        first.forward = lambda x: old_forward(x) * 2
        first.register_forward_hook(lambda _, inputs, y: outside.append(1) or self.features.update(first=y))
        self.stages[1].register_forward_hook(functools.partial(self.keep, "norm"))

    def keep(self, name, module, inputs, y):
        self.features[name] = y

    def forward(self, x):
        return self.steps[1](self.steps[0](self.stages[0](x))), dict(self.features)


def test_closures_and_hooks_use_the_copy_and_still_report_outside():
    calls = []
    module, fold = Closures(calls), Closures([])
    with torch.enable_grad():
        module(image())
    features, fast = dict(module.features), optimize(module)
    fast.load_state_dict(fold.state_dict())
    for x in (image() for _ in range(4)):
        assert_same(fast(x), fold(x))
    assert len(calls) == 5
    assert all(module.features[name] is features[name] for name in features)


class Adapter:
    def __init__(self, layer):
        self.layer, self.calls = layer, 0

    def __call__(self, module, inputs, y):
        self.calls += 1
        return y + self.layer(y)


@pytest.mark.parametrize("as_hook", [lambda adapter: adapter, lambda adapter: adapter.__call__])
def test_a_hook_object_uses_the_copys_layer_and_keeps_its_own_state(as_hook):
    modules, x = [Stages(), Stages()], image()
    adapters = [Adapter(module.stages[1]) for module in modules]
    for module, adapter in zip(modules, adapters, strict=True):
        module.stages[0].register_forward_hook(as_hook(adapter))
    fast = optimize(modules[0])
    fast.load_state_dict(modules[1].state_dict())
    assert_same([fast(x), fast(x), pickle.loads(pickle.dumps(fast))(x)], [modules[1](x)] * 3)
    assert adapters[0].calls == 2 and adapters[0].layer is modules[0].stages[1]


def test_a_copy_keeps_the_hooks_of_the_optimized_module():
    module, x = Stages(), image()
    fast = optimize(module)
    fast.register_forward_hook(lambda _, inputs, y: -y)
    assert_same(copy.deepcopy(fast)(x), -module(x))


def test_a_refusal_lapses_once_its_cause_has_gone(monkeypatch):
    monkeypatch.setattr(admission.Budget, "covers_a_capture", True)
    fast, x, seen = optimize(Stages()), image(), []
    with fast.stages[0].register_forward_hook(lambda *_: seen.append(1)):
        fast(x), fast(x)
    assert in_torch(perflab.explain(fast, x).steps) == ["it changes seen"]
    for _ in range(parts.FIRST_WAIT + 1):
        fast(x)
    assert in_torch(perflab.explain(fast, x).steps) == []


def test_it_has_the_modules_parameters_and_follows_their_type():
    module, x = Stages(), image()
    fast = optimize(module)
    fast(x)
    assert [name for name, _ in fast.named_parameters()] == [name for name, _ in module.named_parameters()]
    assert fast.double() is fast and module.gain.dtype == torch.float32
    assert_same(fast(x.double()), module.double()(x.double()))


def test_weights_that_ask_for_gradients_get_them():
    module, x = Stages(), image()
    fast = optimize(module)
    fast(x)
    fast.requires_grad_()
    fast(x), fast(x)
    with torch.enable_grad():
        assert_same(*(torch.autograd.grad(each(x).sum(), each.gain) for each in (fast, module)))


def test_forward_mode_derivatives_are_torchs():
    module, x, direction = Stages(), image(), image()
    fast = optimize(module)
    fast(x)
    assert_same(*(torch.func.jvp(each, (x,), (direction,)) for each in (fast, module)))


@pytest.mark.parametrize("copied", [lambda each: pickle.loads(pickle.dumps(each)), copy.deepcopy])
@pytest.mark.parametrize("kind", [Stages, Branching])
def test_it_is_pickled_and_copied(kind, copied):
    module, x = kind(), image()
    fast = optimize(module)
    fast(x)
    again = copied(copied(nn.Sequential(fast)))
    assert_same([again(x), copied(fast.stages[0])(x)], [module(x), module.stages[0](x)])
    assert any(step.kernel for step in perflab.explain(again[0], x).steps)


def test_an_optimized_child_is_part_of_its_parents_pass():
    module, x = Stages(), image()
    fast = optimize(nn.Sequential(optimize(module), nn.ReLU()))
    assert_same([fast(x), fast(x)], [module(x).relu()] * 2)
    assert in_torch(perflab.explain(fast, x).steps) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["script", "trace", "frozen", "scripted child", "fx", "program", "export", "decomposed", "compiled"]
)
def test_every_kind_of_module_runs(kind):
    net, x = nn.Sequential(conv(), norm(), nn.ReLU(), nn.Dropout(), conv()).eval(), image()
    with warnings.catch_warnings(action="ignore"):
        module = {
            "script": lambda: torch.jit.script(net),
            "trace": lambda: torch.jit.trace(net, x),
            "frozen": lambda: torch.jit.freeze(torch.jit.script(net)),
            "scripted child": lambda: nn.Sequential(torch.jit.script(net[:2]), *net[2:]).eval(),
            "fx": lambda: torch.fx.symbolic_trace(net),
            "program": lambda: torch.export.export(net, (x,)),
            "export": lambda: torch.export.export(net, (x,)).module(),
            "decomposed": lambda: torch.export.export(net, (x,)).run_decompositions().module(),
            "compiled": lambda: torch.compile(net, backend="eager").eval(),
        }[kind]()
        fast = perflab.torch.optimize(module, progress=False).eval()
        for each in (x, image(), image(), image()):
            assert_same(fast(each), net(each))
        steps = perflab.explain(fast, x).steps
    assert sum(bool(step.kernel) for step in steps) == (0 if kind == "compiled" else 2), in_torch(steps)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.calls = conv(), 0

    def forward(self, x):
        self.calls += 1
        return self.a(x) * self.calls


def test_a_scripted_module_keeps_its_state():
    with warnings.catch_warnings(action="ignore"):
        module, x = torch.jit.script(Counting().eval()), image()
    fast = optimize(module)
    assert_same([fast(x) for _ in range(4)], [module(x) for _ in range(4)])


def test_torch_can_compile_it():
    module, x = Stages(), image()
    assert_same(torch.compile(optimize(module), backend="eager")(x), module(x))


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_a_forked_child_runs_old_passes_and_captures_new_ones():
    module, x, larger = nn.Sequential(conv(), nn.Softmax(1), conv()), image(side=96), image(side=100)
    fast, expected = optimize(module), [module(x), module(larger), module(larger)]
    fast(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same([fast(x), fast(larger), fast(larger)], expected)
    )
    with warnings.catch_warnings(action="ignore"):
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_capture_and_another_thread_leave_each_other_alone(caplog, captures):
    module, x, done, drawn = Stages(), image(), threading.Event(), []

    def work():
        while not done.wait(0.0002):
            logging.getLogger("elsewhere").warning("here")
            drawn.append((random.random(), torch.rand((), dtype=torch.float64).item()))

    fast, other = optimize(module), threading.Thread(target=work)
    other.start()
    result, steps = fast(x), perflab.explain(optimize(module), x).steps
    done.set()
    other.join()
    assert_same(result, module(x))
    assert in_torch(steps) == [] and len(captures) == 2
    assert len(caplog.records) == len(drawn) > 0
    assert all(len(set(numbers)) == len(drawn) for numbers in zip(*drawn, strict=True))


def test_a_debuggers_trace_function_is_put_back():
    def trace(frame, event, argument):
        return None

    previous, fast = sys.gettrace(), optimize(Stages())
    sys.settrace(trace)
    try:
        fast(image())
        assert sys.gettrace() is trace
    finally:
        sys.settrace(previous)


@pytest.fixture
def no_budget(monkeypatch):
    """The budget comes from the clock."""
    monkeypatch.setattr(admission.Budget, "covers_a_capture", False)


def test_kinds_that_keep_changing_are_not_captured(captures, no_budget):
    module = Model(lambda self, x, gain=1: self.a(x) * gain)
    fast, inputs = optimize(module), [image(side=side) for side in range(1, 34)]
    for x in inputs * 3:
        assert_same(fast(x), module(x))
    assert len(captures) == 1
    for gain in range(50):
        assert_same(fast(inputs[5], gain / 7), module(inputs[5], gain / 7))
    # The child's calls are all alike.
    assert [type(each) for each in captures] == [Model, nn.Conv2d]


def test_a_global_that_keeps_changing_is_captured_only_a_few_times(captures, no_budget):
    gains, x = [0], image()
    module = Model(lambda self, x: self.a(x) + gains[0])
    fast = optimize(module)
    for gains[0] in range(30):
        assert_same(fast(x), module(x))
    assert sum(type(each) is Model for each in captures) == admission.PROMPT_CAPTURES


def test_a_kind_that_comes_again_is_captured(captures, no_budget):
    fast = optimize(Stages())
    for side in (6, 7, 8, 7, 8, 7, 8, 6):
        fast(image(side=side))
    assert [type(each) for each in captures] == [Stages] * 3


def test_later_captures_take_a_share_of_the_calls_time():
    budget, allowed = admission.Budget(), []
    budget.note_capture(1)
    budget.note_call(1)
    for _ in range(5):
        allowed.append(budget.covers_a_capture)
        budget.note_call(1)
    assert allowed == [False] * 4 + [True]

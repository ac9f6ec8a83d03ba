"""What real projects put around a model or its tensors keeps the gain, and the module's answers."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch.nn.utils import prune  # noqa: E402

import perflab  # noqa: E402
from perflab.measure import race  # noqa: E402
from perflab.torch.passes import Ready  # noqa: E402
from tests.torch.modules import (  # noqa: E402
    F,
    Model,
    assert_same,
    conv,
    few_kernels,  # noqa: F401
    image,
    in_torch,
    nn,
    norm,
    optimize,
    steps_after_checking,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")]


@pytest.fixture
def passes_run(monkeypatch):
    calls, run = [], Ready.run
    monkeypatch.setattr(Ready, "run", lambda ready, call: calls.append(ready) or run(ready, call))
    return calls


class Scan(torch.Tensor):
    """Each result has the first scan's `meta`, and a `history` of the functions that made it."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        scans = [leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Scan)]
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, Scan) and not vars(each):
                each.meta, each.history = copy.deepcopy(scans[0].meta), [*scans[0].history, function.__name__]
                each.after(function, scans[0], args)
        return result

    def after(self, function, source, args):
        pass


def scan(kind=Scan, **meta):
    tensor = image().as_subclass(kind)
    tensor.meta, tensor.history = {"affine": torch.randn(4, 4), **meta}, []
    return tensor


def assert_same_scans(got, expected):
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (got, expected)), strict=True):
        assert type(ours) is type(theirs)
        assert_same(*((each.as_subclass(torch.Tensor), vars(each).get("meta", {})) for each in (ours, theirs)))
        assert vars(ours).get("history") == vars(theirs).get("history")


def block(self, x):
    left, right = F.relu_(self.norm(self.a(x))).chunk(2, 1)
    y = self.b(torch.cat([right, left], 1)) + x * torch.arange(6.0)
    return {"logits": F.dropout(y, training=False).contiguous(), "again": x, "pooled": y.mean((2, 3))}


def test_a_subclass_gets_the_pass_and_each_call_keeps_its_own_attributes(passes_run):
    module = Model(block, norm=norm())
    fast = optimize(module)
    fast(scan(patient=0))
    for patient in range(1, 4):
        x, _ = scan(patient=patient), passes_run.clear()
        result = fast(x)
        assert len(passes_run) == 1
        assert result["again"] is x
        assert_same_scans(result, module(x))
    plain = image()
    assert [s.kernel for s in perflab.explain(fast, x).steps] == [s.kernel for s in perflab.explain(fast, plain).steps]
    assert_same(fast(plain), module(plain))


class Amplified(Scan):
    def after(self, function, source, args):
        if function is F.conv2d and source.meta["gain"] != 1:
            self.as_subclass(torch.Tensor).mul_(source.meta["gain"])


class Measured(Scan):
    def after(self, function, source, args):
        if source.meta["gain"] != 1:
            self.meta["largest"] = self.as_subclass(torch.Tensor).max().item()


class Listed(Scan):
    def after(self, function, source, args):
        if source.meta["gain"] != 1:
            self.meta["first"] = float(self.as_subclass(torch.Tensor).numpy().flat[0])


class Linked(Scan):
    def after(self, function, source, args):
        if source.meta["gain"] != 1:
            self.meta["source"] = source.as_subclass(torch.Tensor)


class Reweighted(Scan):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.conv2d and (gain := args[0].meta["gain"]) != 1:
            args = args[0], args[1] * gain, *args[2:]
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("kind", [Amplified, Measured, Listed, Linked, Reweighted])
def test_a_subclass_that_does_more_on_a_later_call_gets_the_modules_answer(kind, passes_run):
    module = Model(lambda self, x: self.b(self.a(x).relu()))
    fast = optimize(module)
    for gain in (1, 1, 1):
        x, _ = scan(kind, gain=gain), passes_run.clear()
        assert_same_scans(fast(x), module(x))
    assert len(passes_run) == 1
    for gain in (2, 3, 1, 2, 2):
        x = scan(kind, gain=gain)
        assert_same_scans(fast(x), module(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.a(x) * x.meta["gain"],
        lambda self, x: self.a(x) * getattr(x, "meta", {"gain": 1})["gain"],
        lambda self, x: self.a(x) if getattr(x, "meta", {"gain": 1})["gain"] == 1 else self.b(x),
        lambda self, x: (self.a(x), x)[getattr(x, "meta", {"gain": 1})["gain"] != 1],
        lambda self, x: self.a(x) + torch.ones(6, device=x.device),
        lambda self, x: torch.zeros(1, 16, 6, 6).add_(self.a(x)),
    ],
)
@pytest.mark.parametrize("kind", [Scan, torch.Tensor])
def test_a_forward_that_a_shadow_could_mislead(forward, kind):
    module = Model(forward)
    fast = optimize(module)
    for gain in (1, 1, 1, 2, 3, 1):
        x = scan(kind, gain=gain)
        assert_same_scans(fast(x), module(x))


def test_a_module_with_effects_has_them_once_for_each_call_on_a_subclass():
    calls = []
    fast = optimize(Model(lambda self, x: calls.append(1) or self.a(x)))
    for _ in range(5):
        fast(scan())
    assert len(calls) == 5


def test_a_subclass_that_needs_gradients_gets_them():
    module, x = Model(lambda self, x: self.a(x)), image().requires_grad_()
    fast = optimize(module)
    with torch.enable_grad():
        tagged = x.as_subclass(type("Tagged", (torch.Tensor,), {}))
        for _ in range(3):
            assert_same(*(torch.autograd.grad(each(tagged).sum(), x) for each in (fast, module)))


RECOMPUTING = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("wrap", RECOMPUTING.values(), ids=RECOMPUTING)
def test_a_weight_that_a_hook_computes_on_each_call(wrap):
    def build():
        module = nn.Sequential(wrap(conv()), nn.ReLU(), wrap(conv()))
        # In training, a spectral norm improves its estimate.
        module(image())
        return module.eval()

    module, other, x = build(), build(), image()
    assert not in_torch(steps_after_checking(module, x))
    fast = optimize(module)
    for source in (module, other, module):
        fast.load_state_dict(source.state_dict())
        for _ in range(3):
            assert_same(fast(x), source(x))
    assert_same(fast.get_submodule("0").weight, module[0].weight)
    assert not in_torch(perflab.explain(fast, x).steps)


def test_such_a_layer_keeps_its_pass_under_a_parent_that_has_none(passes_run):
    module = Model(lambda self, x: self.layer(x) * x.max().item(), layer=nn.utils.weight_norm(conv()))
    fast = optimize(module)
    for _ in range(6):
        x, before, _ = image(), passes_run[-1:], passes_run.clear()
        assert_same(fast(x), module(x))
    assert passes_run == before != []


def test_a_state_that_only_seems_to_stay_the_same():
    def forward(self, x):
        self.state = self.state + x
        return self.a(self.state)

    module = Model(forward, state=torch.zeros(1, 16, 6, 6))
    fast = optimize(module)
    for x in [torch.zeros(1, 16, 6, 6)] * 3 + [image()] * 3:
        assert_same(fast(x), module(x))


def test_an_input_that_is_kept_and_comes_again():
    def forward(self, x):
        self.last = x * 1
        return self.a(x)

    fast, x = optimize(Model(forward, last=None)), image()
    for each in (x, x, x, x, image()):
        fast(each)
    assert torch.equal(fast.last, each)


def test_a_child_under_two_names():
    shared = nn.Sequential(conv(), nn.ReLU())
    module = Model(lambda self, x: self.blocks[0](self.first(x)), first=shared, blocks=nn.ModuleList([shared]))
    assert not in_torch(steps_after_checking(module, image()))


@pytest.fixture
def race_with(monkeypatch):
    """The race gives these seconds, for as long as the list has them."""
    seconds = []
    monkeypatch.setattr(race, "MARGIN_SECONDS", 50e-6)
    monkeypatch.setattr("perflab.torch.parts.raced", lambda *contenders: race.Times(*seconds))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    return seconds


def test_a_module_that_is_faster_than_its_pass_runs_whole_and_the_plan_says_so(race_with, passes_run):
    module, x = nn.Sequential(conv(), nn.ReLU(), conv()).eval(), image()
    fast, race_with[:] = optimize(module), (3e-3, 2e-3)
    assert torch.equal(fast(x), module(x))
    passes_run.clear()
    for _ in range(5):
        assert torch.equal(fast(x), module(x))
    assert in_torch(perflab.explain(fast, x).steps) == ["it was faster than perflab's pass: 2 ms against 3 ms"]
    assert not passes_run

    race_with[:] = 1e-3, 2e-3
    perflab.set_num_threads(3)
    assert_same(fast(x), module(x))
    assert not in_torch(perflab.explain(fast, x).steps)


@pytest.mark.parametrize(
    ("in_pass", "in_module", "torch_threads", "module_wins"),
    [
        (2e-3, 1e-3, 2, True),
        (1.02, 1, 2, False),
        (40e-6, 5e-6, 2, False),
        (3, 2, 4, False),
        (3, 2, 1, True),
    ],
)
def test_the_module_must_win_clearly_and_on_as_many_cores(monkeypatch, in_pass, in_module, torch_threads, module_wins):
    monkeypatch.setattr(race, "MARGIN_SECONDS", 50e-6)
    assert race.Times(in_pass, in_module).module_wins(torch_threads) == module_wins


@pytest.mark.parametrize(
    ("first", "samples", "expected"),
    [((1, 3), [], (1, 3)), ((9, 3), [8, 3, 2, 4], (2, 3)), ((9, 3), [8, 3, 7, 4, 9, 2, 8, 3], (7, 2))],
)
def test_a_race_goes_on_while_the_module_is_ahead(monkeypatch, first, samples, expected):
    monkeypatch.setattr(race, "ROUNDS", 4)
    monkeypatch.setattr(race, "MARGIN_SECONDS", 0)
    monkeypatch.setattr(race, "_least_seconds", lambda call: samples.pop(0))
    assert race.raced(None, None, race.Times(*first), 2) == expected
    assert not samples

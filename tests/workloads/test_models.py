"""Workloads from torch modules and ONNX files."""

import sys
import warnings
from collections import UserDict
from types import MappingProxyType

import numpy as np
import pytest

import perflab
from perflab.core.errors import WorkloadError
from perflab.lab import ConvDispatch

pytestmark = pytest.mark.filterwarnings("error::perflab.SkippedLayerWarning", "ignore::DeprecationWarning")


def shapes(workload):
    return [(layer.count, layer.problem) for layer in workload.layers]


@pytest.mark.slow
def test_a_module_and_its_export_give_the_same_workload(tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnx")
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, (3, 5), (2, 1), (1, 2), bias=False), nn.BatchNorm2d(8))
            self.twice = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8)
            self.up = nn.ConvTranspose2d(8, 4, 2, 2)
            self.mix = nn.Conv3d(1, 4, (1, 3, 2), (2, 1, 3), (0, 1, 2))
            self.spread = nn.ConvTranspose3d(4, 2, 3, (2, 1, 1), (1, 0, 2), (1, 0, 0), groups=2)

        def forward(self, x):
            volume = self.spread(self.mix(self.up(self.twice(self.twice(self.stem(x))))[:, None]))
            return nn.functional.interpolate(volume, (6, 9, 9), mode="trilinear", align_corners=True)

    net, example = Net(), torch.ones(2, 3, 10, 7)
    live = perflab.load_workload(net, example)
    assert [(layer.name, layer.count) for layer in live.layers] == [
        ("stem.0", 1),
        ("twice", 2),
        ("up", 1),
        ("mix", 1),
        ("spread", 1),
        ("Net forward", 1),
        ("Net backward", 1),
    ]
    assert live.layers[0].problem.output_shape == (2, 8, 5, 7)
    assert net.training
    assert net.stem[1].num_batches_tracked == 0

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net, example, tmp_path / "net.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}}
        )
    assert shapes(perflab.load_workload(tmp_path / "net.onnx", batch=2)) == shapes(live)
    live.save(tmp_path / "net.csv")
    assert perflab.load_workload(tmp_path / "net.csv").layers == live.layers
    assert len(ConvDispatch(workload=live)._workload.skipped) == 2
    with pytest.raises(WorkloadError, match="needs an example"):
        perflab.load_workload(net)


def onnx_file(folder, image, attributes, operator="Conv"):
    """Its weights are in a file that does not exist."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 19]> '
        f"g (float[{image}] x) => (float y) {{ y = {operator} <{attributes}> (x, w) }}"
    )
    weight = model.graph.initializer.add(
        name="w", data_type=1, dims=[4, 3, 2, 3], data_location=onnx.TensorProto.EXTERNAL
    )
    weight.external_data.add(key="location", value="absent.bin")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("attributes", "padding"),
    [
        ('auto_pad = "SAME_UPPER", strides = [1, 2]', ((0, 1), (0, 1))),
        ('auto_pad = "SAME_LOWER", dilations = [3, 1]', ((2, 1), (1, 1))),
        ('auto_pad = "VALID"', ((0, 0), (0, 0))),
        ("pads = [1, 2, 3, 4]", ((1, 3), (2, 4))),
    ],
)
def test_onnx_padding(tmp_path, attributes, padding):
    (layer,) = perflab.load_workload(onnx_file(tmp_path, "N, 3, 9, 8", attributes)).layers
    assert (layer.problem.input_shape, layer.problem.padding) == ((1, 3, 9, 8), padding)


@pytest.mark.parametrize(
    ("attributes", "size"),
    [
        ('auto_pad = "SAME_UPPER", strides = [2, 2]', (18, 16)),
        ("strides = [2, 3], output_shape = [17, 22]", (17, 22)),
        ("strides = [2, 2], pads = [0, 1, 2, 0], output_padding = [1, 0]", (17, 16)),
    ],
)
def test_onnx_transposed_padding(tmp_path, attributes, size):
    (layer,) = perflab.load_workload(onnx_file(tmp_path, "N, 4, 9, 8", attributes, "ConvTranspose")).layers
    assert layer.problem.output_shape == (1, 3, *size)


def test_onnx_files_that_give_no_layers(tmp_path):
    with pytest.raises(WorkloadError, match="sizes are not fixed"):
        perflab.load_workload(onnx_file(tmp_path, "N, 3, H, W", "group = 1"))
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(WorkloadError, match="not a readable ONNX model"):
        perflab.load_workload(tmp_path / "model.onnx")


def exported(module, example, path, **options):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, path, dynamo=False, **options)
    return path


def parsed(folder, body, functions="", inputs=""):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 19, "local" : 1]> '
        f"g (float[1, 3, 9, 8] x, float[3, 3, 1, 1] w {inputs}) => (float[?, ?, ?, ?] y) "
        f"{{ first = Conv (x, w) \n {body} }} {functions}"
    )
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def test_sizes_that_the_graph_computes(tmp_path, monkeypatch):
    torch, onnx, _ = map(pytest.importorskip, ("torch", "onnx", "onnxruntime"))
    nn = torch.nn

    class Half(nn.Module):
        def forward(self, x):
            return x.chunk(2, 1)[0]

    reflecting = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
    net = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 8, 3, 2), Half(), reflecting, nn.Conv2d(4, 300, 1))
    example = torch.ones(1, 3, 16, 12)
    live, path = shapes(perflab.load_workload(net, example)), exported(net, example, tmp_path / "net.onnx")
    assert [problem.input_shape for _, problem in live] == [(1, 3, 17, 13), (1, 4, 10, 8), (1, 4, 8, 6)]
    assert shapes(perflab.load_workload(path)) == live

    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "weights").unlink()
    assert shapes(perflab.load_workload(path)) == live

    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(WorkloadError, match="pip install onnxruntime"):
        perflab.load_workload(path)


def test_a_small_external_constant_is_read(tmp_path):
    onnx = pytest.importorskip("onnx")
    path = parsed(tmp_path, "padded = Pad (x, pads) \n y = Conv (padded, w)")
    model = onnx.load(path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0, 0, 1, 0, 0, 0, 1, 0], np.int64), "pads"))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert perflab.load_workload(path).layers[1].problem.input_shape == (1, 3, 11, 8)


@pytest.mark.parametrize("opset", [11, 18, 19])
def test_a_conv_in_a_function_is_read(tmp_path, opset):
    function = (
        f'<domain: "local", opset_import: ["" : {opset}]> block (a, b) => (c) {{ c = Conv <strides = [2, 2]> (a, b) }}'
    )
    workload = perflab.load_workload(parsed(tmp_path, "half = local.block (x, w) \n y = Conv (half, w)", function))
    assert [layer.problem.output_shape[2:] for layer in workload.layers] == [(9, 8), (5, 4), (5, 4)]


BRANCH = "g () => (float[1, 3, 9, 8] z) { z = Conv (x, w) }"


@pytest.mark.parametrize(
    ("body", "extras", "reason"),
    [
        (f"y = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (c)", {"inputs": ", bool c"}, "inside a branch"),
        ("y = ConvInteger (q, q)", {"inputs": ", uint8[1, 1, 1, 1] q"}, "the operator ConvInteger"),
        ("y = local.Conv (x, w)", {}, "the operator local.Conv"),
        ("y = Resize (x, , s)", {"inputs": ", float[4] s"}, "a nearest half_pixel resize"),
        ("p = Pad (x, s) \n y = Conv (p, w)", {"inputs": ", int64[8] s"}, "depend on the values of the input"),
        ("p = local.Mystery (x) \n y = Conv (p, w)", {}, "could not work them out.*Mystery"),
        ("y = Conv <group = 0> (x, w)", {}, "malformed: groups"),
        ("y = Conv (x)", {}, "malformed"),
        (
            "p = local.Mystery (x) \n y = local.block (p, w)",
            {"functions": '<domain: "local", opset_import: ["" : 11]> block (a, b) => (c) { c = Conv (a, b) }'},
            "inside the function block",
        ),
    ],
    ids=range(9),
)
def test_onnx_layers_are_skipped_for_their_true_reason(tmp_path, body, extras, reason):
    pytest.importorskip("onnxruntime")
    with pytest.warns(perflab.SkippedLayerWarning, match=reason):
        workload = perflab.load_workload(parsed(tmp_path, body, **extras))
    assert [(layer.name, layer.count) for layer in workload.layers] == [("first", 1)]


@pytest.mark.parametrize("clips", [1, 3])
def test_batch_counts_items_of_the_input(tmp_path, clips):
    torch = pytest.importorskip("torch")
    net, example = torch.nn.Sequential(torch.nn.Flatten(0, 1), torch.nn.Conv2d(3, 4, 1)), torch.ones(clips, 8, 3, 5, 5)
    fixed = exported(net, example, tmp_path / "fixed.onnx")
    free = exported(net, example, tmp_path / "free.onnx", input_names=["x"], dynamic_axes={"x": {0: "n"}})
    for source in net, fixed, free, perflab.load_workload(net, example, batch=5):
        assert perflab.load_workload(source, example, batch=2).layers[0].problem.input_shape == (16, 3, 5, 5)
    unbatched = perflab.load_workload(net[1], torch.ones(3, 5, 5), batch=2)
    assert unbatched.layers[0].problem.input_shape == (2, 3, 5, 5)


def small_net(torch):
    nn = torch.nn
    convs = nn.Conv2d(3, 4, 3, padding="same"), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1), nn.Flatten(2), nn.Conv1d(2, 2, 3)
    return nn.Sequential(*convs, nn.Unflatten(2, (2, 2, 7)), nn.Upsample(scale_factor=2, mode="trilinear"))


@pytest.mark.parametrize("kind", ["inference", "script", "trace", "frozen", "fx", "program", "export", "compiled"])
def test_every_kind_of_module_gives_its_layers(kind):
    torch = pytest.importorskip("torch")
    net, example = small_net(torch), torch.ones(2, 3, 6, 5)
    expected = shapes(perflab.load_workload(net, example))
    assert len(expected) == 5
    with torch.inference_mode(kind == "inference"), warnings.catch_warnings(action="ignore"):
        module = {
            "inference": lambda: small_net(torch),
            "script": lambda: torch.jit.script(net),
            "trace": lambda: torch.jit.trace(net, example),
            "frozen": lambda: torch.jit.freeze(torch.jit.script(net.eval())),
            "fx": lambda: torch.fx.symbolic_trace(net),
            "program": lambda: torch.export.export(net, (example,)),
            "export": lambda: torch.export.export(net, (example,)).module(),
            "compiled": lambda: torch.compile(net, fullgraph=True),
        }[kind]()
        example = example.clone()
    before = [buffer.clone() for buffer in module.buffers()]
    assert shapes(perflab.load_workload(module, example)) == expected
    assert all(map(torch.equal, before, module.buffers()))


def test_examples_of_a_module():
    torch = pytest.importorskip("torch")
    net, x = torch.nn.Conv2d(3, 4, 1), torch.ones(1, 3, 5, 5)
    for mapping in dict, UserDict, MappingProxyType:
        assert perflab.load_workload(net, mapping({"input": x})) == perflab.load_workload(net, x)
    for wrong in x[:, :2], {"image": x}, "x":
        with pytest.raises(WorkloadError, match="Conv2d could not be run on the example"):
            perflab.load_workload(net, wrong)
    assert net.training


def test_a_module_whose_convs_cannot_be_seen_is_refused():
    torch = pytest.importorskip("torch")
    if not torch.backends.mkldnn.is_available():
        pytest.skip("torch has no MKL-DNN here")
    module = torch.jit.optimize_for_inference(torch.jit.script(torch.nn.Conv2d(3, 4, 3).eval()))
    with pytest.raises(WorkloadError, match="MKL-DNN"):
        perflab.load_workload(module, torch.ones(1, 3, 5, 5))

"""Workloads from torch modules and ONNX files."""

import warnings

import pytest

import perflab
from perflab.lab import ConvDispatch


def shapes(workload):
    return [(layer.count, layer.problem) for layer in workload.layers]


def test_a_module_and_its_export_give_the_same_workload(tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnx")
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, (3, 5), (2, 1), (1, 2), bias=False), nn.BatchNorm2d(8))
            self.twice = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8)
            self.up = nn.ConvTranspose2d(8, 4, 2, 2)

        def forward(self, x):
            volume = self.up(self.twice(self.twice(self.stem(x))))[:, None]
            return nn.functional.interpolate(volume, (6, 9, 9), mode="trilinear", align_corners=True)

    net, example = Net(), torch.ones(2, 3, 10, 7)
    with pytest.warns(perflab.SkippedLayerWarning, match="'up': a transposed convolution"):
        live = perflab.load_workload(net, example)
    assert [(layer.name, layer.count) for layer in live.layers] == [
        ("stem.0", 1),
        ("twice", 2),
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
    with pytest.warns(perflab.SkippedLayerWarning, match="ConvTranspose"):
        assert shapes(perflab.load_workload(tmp_path / "net.onnx", batch=2)) == shapes(live)
    live.save(tmp_path / "net.csv")
    assert perflab.load_workload(tmp_path / "net.csv").layers == live.layers
    assert len(ConvDispatch(workload=live)._workload.skipped) == 3
    with pytest.raises(ValueError, match="needs an example"):
        perflab.load_workload(net)


def onnx_file(folder, image, attributes):
    """Its weights are in a file that does not exist."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 19]> '
        f"g (float[{image}] x) => (float y) {{ y = Conv <{attributes}> (x, w) }}"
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


def test_onnx_files_that_give_no_layers(tmp_path):
    with pytest.raises(ValueError, match="sizes are not fixed"):
        perflab.load_workload(onnx_file(tmp_path, "N, 3, H, W", "group = 1"))
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(ValueError, match="not a readable ONNX model"):
        perflab.load_workload(tmp_path / "model.onnx")

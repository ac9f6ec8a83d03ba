"""An operation's folder says how it is read, and nothing outside the folder names it."""

import sys

import pytest

import perflab
from perflab import ops
from perflab.workloads import columns, operations

READERS = """
from typing import NamedTuple

from perflab.ops.pool.problem import PoolProblem, Windows
from perflab.ops.reading import OnnxOperator, OnnxReader, Readers, TableReader, TorchReader


class Mean(NamedTuple):
    input_shape: tuple

    def with_batch(self, batch):
        return Mean((batch, *self.input_shape[1:]))

    def cells(self):
        return dict(zip(NEEDS, self.input_shape[1:]))

    def problems(self, layout, dtype):
        yield "", PoolProblem(self.input_shape, True, (Windows(1), Windows(1)), dtype, layout, layout)


NEEDS = "averaged", "height", "width"
READERS = Readers(
    TableReader(
        "Means", NEEDS, (), {"averaged": "averaged(channels)?"},
        lambda row: Mean((row.integer("batch", 1), *map(row.integer, NEEDS))), marker="averaged",
    ),
    OnnxReader({"GlobalAveragePool": OnnxOperator(1, 0, lambda attributes, x: Mean(x))}, "Pool"),
    TorchReader({"mean": lambda arguments, result: Mean(tuple(arguments[0].shape))}, "pool"),
)
"""


@pytest.fixture(autouse=True)
def new_folder(tmp_path, monkeypatch):
    (tmp_path / "mean").mkdir()
    (tmp_path / "mean" / "__init__.py").touch()
    (tmp_path / "mean" / "readers.py").write_text(READERS)
    monkeypatch.setattr(ops, "__path__", [*ops.__path__, str(tmp_path)])
    forget_readers()
    yield
    # A test that was skipped has imported nothing.
    sys.modules.pop("perflab.ops.mean.readers", None)
    sys.modules.pop("perflab.ops.mean", None)
    vars(ops).pop("mean", None)
    forget_readers()


def forget_readers():
    operations.all_readers.cache_clear()
    columns._heading_pattern.cache_clear()


def layers_of(workload):
    return [(layer.problem.operation, layer.problem.input_shape) for layer in workload.layers]


def test_it_is_read_from_a_table_beside_convs_and_saved(tmp_path):
    table = tmp_path / "layers.csv"
    table.write_text("in_channels,height,width,out_channels,kernel,Averaged channels\n3,9,8,6,3,\n,7,6,,,6\n")
    workload = perflab.load_workload(table, batch=2)
    assert layers_of(workload) == [("conv2d", (2, 3, 9, 8)), ("pool", (2, 6, 7, 6))]
    workload.save(table)
    assert perflab.load_workload(table).layers == workload.layers


def test_it_is_read_from_an_onnx_file(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
        model (float[1, 6, 7, 5] x) => (float[1, 6, 1, 1] z) {
            y = GlobalAveragePool(x)
            z = GlobalMaxPool(y)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    with pytest.warns(perflab.SkippedLayerWarning, match="the operator GlobalMaxPool"):
        assert layers_of(perflab.load_workload(tmp_path / "model.onnx")) == [("pool", (1, 6, 7, 5))]


def test_it_is_read_from_a_torch_module():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.MaxPool2d(2), torch.nn.AdaptiveAvgPool2d(1))
    with pytest.warns(perflab.SkippedLayerWarning, match="max_pool2d"):
        assert layers_of(perflab.load_workload(module, torch.ones(1, 6, 8, 4))) == [("pool", (1, 6, 4, 2))]

"""Workload files, as people save them."""

import pytest

from perflab.core.errors import WorkloadError
from perflab.workloads.workload import bundled_workloads, load_workload

CLEAN = """name,in_channels,height,width,out_channels,kernel_h,kernel_w,stride_h,pad_w,groups,count
stem,3,32,30,16,3,5,2,1,1,1
deep,64,8,8,64,3,3,1,0,64,4
"""


def load(tmp_path, content):
    path = tmp_path / "layers.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_workload(str(path))


def test_columns_and_defaults(tmp_path):
    stem, deep = load(tmp_path, CLEAN).layers
    assert (stem.name, stem.problem.input_shape, stem.problem.weight_shape) == ("stem", (1, 3, 32, 30), (16, 3, 3, 5))
    assert (stem.problem.stride, stem.problem.padding, stem.problem.dilation) == ((2, 1), ((0, 0), (1, 1)), (1, 1))
    assert (deep.count, deep.problem.weight_shape) == (4, (64, 1, 3, 3))


def test_one_column_can_set_both_axes(tmp_path):
    stem = load(tmp_path, CLEAN.replace("stride_h", "stride").replace("pad_w", "padding")).layers[0]
    assert (stem.problem.stride, stem.problem.padding) == ((2, 2), ((1, 1), (1, 1)))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";").replace("64;8", "64,00;8"),
        CLEAN.replace("in_channels", "In Channels").replace("count", "COUNT"),
        CLEAN.replace("\ndeep", "\n\n,,,,,,,,,,\ndeep"),
        ("Couches, réseau\n\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("\n", ",notes\n"),
        CLEAN.replace("64", "64.0"),
    ],
    ids=range(13),
)
def test_other_spellings_read_as_the_clean_file(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header line"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
        (CLEAN.splitlines()[0], "no layers"),
        (CLEAN.replace("height", "rows"), r"missing column\(s\) height"),
        (CLEAN.replace("groups", "group"), "line 1: unknown column 'group'. Did you mean 'groups'"),
        (CLEAN.replace("count", "width"), "column width appears twice"),
        (CLEAN.replace("deep,64", "deep,1.024"), "line 3, column in_channels: '1.024'"),
        (CLEAN.replace("deep,64", "deep,1.000"), "line 3, column in_channels: '1.000'"),
        (CLEAN.replace("deep,64", "deep,1,024"), "line 3: 12 cell"),
        (CLEAN.replace("deep,64", "deep,"), "line 3, column in_channels: the cell is empty"),
        (CLEAN.replace("deep,64", "deep,-4"), "line 3, column in_channels: must be at least 1"),
        (CLEAN.replace("deep,64", "deep,65"), "line 3, column groups: 64 does not divide"),
        (CLEAN.replace("8,8", "2,8"), "line 3: weight of shape"),
        (CLEAN[:-6], "line 3: 9 cell"),
        (CLEAN.replace("deep", "Total"), "line 3: this looks like a row of totals"),
        (CLEAN.replace("8,8", "800000,800000"), "line 3: an array of shape.*beyond the limit"),
    ],
    ids=range(16),
)
def test_faults_are_placed(tmp_path, content, message):
    with pytest.raises(WorkloadError, match=message):
        load(tmp_path, content)


def test_repeated_names_stay_apart(tmp_path):
    assert [layer.name for layer in load(tmp_path, CLEAN.replace("deep", "stem")).layers] == ["stem", "stem (row 2)"]


def test_a_saved_workload_reads_back_and_its_names_stay_text(tmp_path):
    header = "name,in_channels,height,width,out_channels,kernel_h,kernel_w,pad_h,pad_bottom,"
    header += "channels,depth,out_depth,out_height,out_width\n"
    workload = load(tmp_path, header + "=1+1,3,9,8,4,3,2,1,2,,,,,\n'=up,,5,6,,,,,,2,4,8,9,10\n")
    assert [layer.name for layer in workload.layers] == ["=1+1", "=up forward", "=up backward"]
    assert workload.layers[0].problem.padding == ((1, 2), (0, 0))
    workload.save(tmp_path / "layers.csv")
    assert "\n'=1+1," in (tmp_path / "layers.csv").read_text()
    assert load_workload(tmp_path / "layers.csv") == workload


def test_bundled_workloads():
    assert {"resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "varied", "decoder3d"} == set(
        bundled_workloads()
    )
    assert sum(layer.count for layer in load_workload("resnet50").layers) == 53
    assert load_workload("resnet18", batch=4).layers[0].problem.input_shape == (4, 3, 224, 224)
    operations = {layer.problem.operation for layer in load_workload("decoder3d").layers}
    assert operations == {"upsample_trilinear", "upsample_trilinear_backward"}
    with pytest.raises(WorkloadError, match="Did you mean 'resnet50'"):
        load_workload("resnet-50")

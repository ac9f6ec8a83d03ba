"""Workload files, as people save them."""

from pathlib import Path

import pytest

import perflab
from perflab.core.errors import SkippedLayerWarning, WorkloadError
from perflab.workloads.workload import bundled_workloads, load_workload

CLEAN = """name,in_channels,height,width,out_channels,kernel_h,kernel_w,stride_h,pad_w,groups,count
stem,3,32,30,16,3,5,2,1,1,1
deep,64,8,8,64,3,3,1,0,64,4
"""
PLAIN = "in_channels,height,width,out_channels,kernel_h,kernel_w", "4,9,8,6,3,2"

pytestmark = pytest.mark.filterwarnings("error::perflab.SkippedLayerWarning")


def load(tmp_path, content):
    path = tmp_path / "layers.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_workload(str(path))


def with_columns(tmp_path, headings, cells, delimiter=","):
    """The layer of a plain one-row table with more columns."""
    lines = (
        base.replace(",", delimiter) + delimiter + more for base, more in zip(PLAIN, (headings, cells), strict=True)
    )
    return load(tmp_path, "\n".join(lines)).layers[0]


def with_notes(*notes, column=7):
    rows = [["name", *PLAIN[0].split(",")], *([f"c{i}", *PLAIN[1].split(",")] for i in range(len(notes)))]
    return "\n".join(
        ",".join([*row[:column], note, *row[column:]]) for row, note in zip(rows, ("notes", *notes), strict=True)
    )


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
        CLEAN.replace(",3,", ",3E+00,").replace("64", "6.4e1"),
        CLEAN.replace("\ndeep", "\n# the body, at last\ndeep"),
        "# " + CLEAN,
        "height, width and batch\nbatch,height,width\n" + CLEAN,
        CLEAN.replace(",", ";").replace("\n", ";notes, if any\n"),
        CLEAN.replace(",", "|").replace("\nstem", "\n" + "---|" * 10 + ":-:\nstem"),
        CLEAN.replace("in_channels,height,width,out_channels", "C_in,Height (px),W [pixels],numFilters"),
        CLEAN.replace("in_channels", '"in\nchannels"').replace("kernel_h,kernel_w", "kH,Filter width"),
        CLEAN.encode("utf-32"),
        f"```csv\n{CLEAN}```",
        CLEAN.replace("64", "\uff16\uff14"),
    ],
    ids=range(24),
)
def test_other_spellings_read_as_the_clean_file(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header line"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
        (CLEAN.splitlines()[0], "no layers"),
        (CLEAN.replace("height", "rows"), r"missing column\(s\) height"),
        (CLEAN.replace("groups", "grups"), "line 1: unknown column 'grups'. Did you mean 'groups'"),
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
        ("a,b,c\n1,2,3", "in_channels, height, width, out_channels, kernel_h, kernel_w.*channels, depth.*out_width"),
        (CLEAN.replace("deep,64", "deep,1.02E+03"), "line 3, column in_channels: '1.02E"),
        (CLEAN.replace("deep,64", "deep,6.45E+01"), "line 3, column in_channels: '6.45E"),
        (CLEAN.replace("deep,64", 'deep,"64,8"'), "line 3, column in_channels: '64,8'"),
        (with_notes('"first', "b", "c"), "line 2: a quotation mark"),
        (with_notes("same", '"', '"', '"', '"'), "line 3: a quotation mark"),
        (with_notes("same", '"', '"', column=3), "line 3: a quotation mark"),
        (with_notes('"first', *["b"] * 9000), "line 2: .* quotation mark"),
        (PLAIN[0] + f"\n{PLAIN[1]}" * 700_000, "more than 10,000 rows"),
        (b" " * (17 << 20), "larger than 16 MiB"),
    ],
    ids=range(26),
)
def test_faults_are_placed(tmp_path, content, message):
    with pytest.raises(WorkloadError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("headings", "cells", "field", "value"),
    [
        *((name, "2", "padding", ((2, 2), (2, 2))) for name in ("pad", "pads", "padding (px)", "Padding in pixels")),
        ("pad_top", "2", "padding", ((2, 0), (0, 0))),
        ("pad,paddingLeft,pad_h", "1,2,3", "padding", ((3, 3), (2, 1))),
        ("padding", '"3,0"', "padding", ((3, 3), (0, 0))),
        ('"padding (h, w)"', '"(0, 3)"', "padding", ((0, 0), (3, 3))),
        ("padding", '"3,00"', "padding", ((3, 3), (3, 3))),
        ("pads", '"[1, 2, 3, 4]"', "padding", ((1, 3), (2, 4))),
        ("batch_size", "5", "input_shape", (5, 4, 9, 8)),
        ("batch", "1\xa0024", "input_shape", (1024, 4, 9, 8)),
        ("num_groups", "2", "groups", 2),
        ("dilation_rate", "2", "dilation", (2, 2)),
        ("stride_height", "2", "stride", (2, 1)),
        ("Stride (x)", "2", "stride", (1, 2)),
        ("strides", "2x3", "stride", (2, 3)),
        ("stride", '"2,0"', "stride", (2, 2)),
        ("kernel", "winograd", "weight_shape", (6, 4, 3, 2)),
    ],
)
def test_other_names_and_forms_of_a_column(tmp_path, headings, cells, field, value):
    assert getattr(with_columns(tmp_path, headings, cells).problem, field) == value


def test_repeats_and_one_column_for_the_filter(tmp_path):
    (layer,) = load(tmp_path, "cin,h,w,cout,kernel_size,repeats\n4,9,8,6,3x2,7").layers
    assert (layer.count, layer.problem.weight_shape) == (7, (6, 4, 3, 2))


def test_a_padding_that_could_mean_two_things(tmp_path):
    decimals = PLAIN[0].replace(",", ";") + ";padding\n4,0;9,0;8,0;6,0;3,0;2,0;3,0"
    assert load(tmp_path, decimals).layers[0].problem.padding == ((3, 3), (3, 3))
    with pytest.raises(WorkloadError, match=r"line 2, column padding: .* write 3 or \(3,0\)"):
        with_columns(tmp_path, "padding", "3,0", ";")
    for cell in "1,2,3,4", "1,024":
        with pytest.raises(WorkloadError, match="line 2, column padding"):
            with_columns(tmp_path, "padding", cell, ";")


@pytest.mark.parametrize(
    ("headings", "cells", "unread"),
    [
        ("time (ms)", ".25", "time .ms."),
        ("window", '"(2, 2)"', "window"),
        ("group_size", "2", "group_size"),
        ("out_height", "7", "out_height"),
        ("batch_size,batch", "8,1", "batch_size"),
        ("stride,stride_h,stride_w", "2,1,1", "stride"),
        ("", "3", ""),
    ],
)
def test_numbers_that_are_not_read_are_named(tmp_path, headings, cells, unread):
    with pytest.warns(SkippedLayerWarning, match=f"column 7, '{unread}': its numbers are not read$"):
        layer = with_columns(tmp_path, headings, cells)
    assert layer == with_columns(tmp_path, "notes", "none")


def test_a_layer_that_is_commented_out(tmp_path):
    with pytest.warns(SkippedLayerWarning, match="line 2: it starts with #"):
        assert [layer.name for layer in load(tmp_path, CLEAN.replace("stem", "#stem")).layers] == ["deep"]
    load(tmp_path, CLEAN.replace("stem", "'#1")).save(tmp_path / "saved.csv")
    assert [layer.name for layer in load_workload(tmp_path / "saved.csv").layers] == ["#1", "deep"]


def test_notes_may_hold_quotes_and_lines(tmp_path):
    assert len(load(tmp_path, with_notes('"tried 1, 2, 4, 8, 16,\nthen ""32"""', '3" wide', "c")).layers) == 3


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("畳み込み層", "shift_jis"),
        ("畳み込み層", "utf-16-be"),
        ("convolução", "cp1252"),
        ("naïve señal", "cp1252"),
        ("🙂→√∑│┌", "utf-8"),
    ],
)
def test_names_survive_their_encoding(tmp_path, name, encoding):
    assert load(tmp_path, CLEAN.replace("stem", name).encode(encoding)).layers[0].name == name


@pytest.mark.parametrize("encoding", ["gbk", "big5", "euc_jp", "cp949"])
def test_numbers_survive_any_encoding(tmp_path, encoding):
    layers = load(tmp_path, CLEAN.replace("stem", "第一出力").encode(encoding)).layers
    assert [layer.problem for layer in layers] == [layer.problem for layer in load(tmp_path, CLEAN).layers]


@pytest.mark.parametrize("source", ["", "a\0b", "a" * 5000, "~nobody-by-this-name/a.csv", b"a.csv", 3], ids=range(6))
def test_sources_that_are_no_file(source):
    with pytest.raises(WorkloadError):
        load_workload(source)


def test_a_table_saved_by_the_first_release_opens_whole(tmp_path):
    sample = Path(__file__).parents[1] / "samples" / "workload_format_1.csv"
    workload = load_workload(sample)
    assert [(layer.name, layer.count) for layer in workload.layers] == [
        ("entrée, 1", 2),
        ("=up forward", 3),
        ("=up backward", 3),
    ]
    conv, resize, _ = (layer.problem for layer in workload.layers)
    assert (conv.input_shape, conv.weight_shape, conv.groups) == ((2, 4, 19, 18), (6, 2, 3, 5), 2)
    assert (conv.stride, conv.padding, conv.dilation) == ((2, 1), ((1, 3), (2, 0)), (1, 2))
    assert (resize.input_shape, resize.size, resize.align_corners) == ((4, 3, 5, 6, 7), (8, 9, 10), True)
    workload.save(tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text("utf-8") == sample.read_text("utf-8")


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


@pytest.mark.parametrize(
    ("columns", "cells", "problem"),
    [
        ("depth,kernel,padding", "6,3,1", "conv3d of 1x4x6x8x9 by 2x4x3x3x3, padding ((1, 1), (1, 1), (1, 1))"),
        ("depth,kernel_size,stride", '6,1x3x3,"(1, 2, 2)"', "conv3d of 1x4x6x8x9 by 2x4x1x3x3, stride (1, 2, 2)"),
        (
            "D,kd,kh,kw,pads",
            "6,2,1,1,1 0 0 2 0 0",
            "conv3d of 1x4x6x8x9 by 2x4x2x1x1, padding ((1, 2), (0, 0), (0, 0))",
        ),
        ("depth,kernel", ",3", "conv2d of 1x4x8x9 by 2x4x3x3"),
        (
            "kernel,stride,transposed,output_padding",
            "3,2,yes,1",
            "conv_transpose2d of 1x4x8x9 by 4x2x3x3, stride (2, 2), output padding (1, 1)",
        ),
    ],
)
def test_volumes_and_transposed_convs(tmp_path, columns, cells, problem):
    (tmp_path / "layers.csv").write_text(f"in_channels,height,width,out_channels,{columns}\n4,8,9,2,{cells}\n")
    (layer,) = perflab.load_workload(tmp_path / "layers.csv").layers
    assert str(layer.problem) == f"{problem}, float32, channels_last"


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ("kernel", "3x3x3", "line 2, column depth: this row needs the column"),
        ("depth,kernel,stride", "6,3,2x2", "line 2, column stride: '2x2' is not"),
        ("kernel,transposed,output_padding", "3,1,1", "line 2: output_padding=.* must be less than"),
    ],
)
def test_bad_volumes_and_transposed_convs(tmp_path, columns, cells, message):
    (tmp_path / "layers.csv").write_text(f"in_channels,height,width,out_channels,{columns}\n4,8,9,2,{cells}\n")
    with pytest.raises(perflab.WorkloadError, match=message):
        perflab.load_workload(tmp_path / "layers.csv")


def test_a_depth_beside_a_flat_filter_is_not_read(tmp_path):
    (tmp_path / "layers.csv").write_text("in_channels,depth,height,width,out_channels,kernel_h,kernel_w\n4,6,8,9,2,3,3")
    with pytest.warns(perflab.SkippedLayerWarning, match="'depth': its numbers are not read"):
        (layer,) = perflab.load_workload(tmp_path / "layers.csv").layers
    assert layer.problem.input_shape == (1, 4, 8, 9)

"""A user's own notebook, from `perflab new` to its page, with no class of `perflab.lab`."""

import base64
import contextlib
import json
from datetime import date
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

import perflab
from perflab.cli import main
from perflab.lab import InsideAKernel
from perflab.report import pages
from perflab.report.declared import declared_parameters
from perflab.report.folder import Report
from perflab.report.markdown import markdown_html, title_html
from perflab.report.record import run_of

# One red pixel.
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
PROSE = (
    "It is $O(n^2)$, and $$\\frac{a}{b}$$ but $x^$ is a slip. ![above](../a%20pic.png) <img alt='tag' src='pic.png'>"
)
FURTHER_CELLS = (
    "import neighbour\nassert neighbour.ANSWER == 42",
    "import plotly.graph_objects as go\ngo.Figure(go.Bar(x=['</script>'], y=[1])).show()",
    "assert results.endswith('mine.jsonl') and shape == (3, 4) and sizes == [128, 1024]",
    "perflab.finding('Mine is <b>bold</b>.')",
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of the notebook that `perflab new` writes, with a few more cells, run from another folder than its own."""
    folder = tmp_path_factory.mktemp("own")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLOTLY_RENDERER", "json")
        assert main(["new", "work/mine"]) == 0
        for picture in ("work/pic.png", "a pic.png"):
            Path(picture).write_bytes(base64.b64decode(PIXEL))
        Path("work/neighbour.py").write_text("ANSWER = 42")
        notebook = nbformat.read("work/mine.ipynb", 4)
        notebook.cells[1].source += "\nshape = (1, 2)\nresults = None"
        notebook.cells += [new_markdown_cell(PROSE), *map(new_code_cell, FURTHER_CELLS)]
        nbformat.write(notebook, "work/mine.ipynb")
        assert main(["run", "work/mine", "-p", "sizes", "128,1024", "-p", "effort", "quick", "-p", "shape", "3,4"]) == 0
    return folder / "reports"


@pytest.mark.slow
def test_its_samples_and_its_page(report, request):
    table = perflab.load_results(report / "mine.jsonl")
    assert list(table.n) == [128] * 3 + [1024] * 3 and len(perflab.load_results(report)) == 6
    assert set(zip(table.effort, table["shape"], strict=True)) == {("quick", (3, 4))}

    open_page = request.getfixturevalue("open_page")
    (kept,) = report.glob("runs/*.html")
    tab = open_page(kept)
    assert tab.locator(".js-plotly-plot").count() == 2
    assert "At n = 1024, square_then_sum takes" in tab.locator("header").inner_text()
    above, below = (part.bounding_box() for part in tab.locator("mfrac mi").all())
    assert tab.locator("math").count() == 3 and above["y"] + above["height"] <= below["y"]
    assert "$" not in tab.locator("main").inner_text()
    assert [tab.get_by_alt_text(name).evaluate("each => each.naturalWidth") for name in ("above", "tag")] == [1, 1]
    links = tab.locator("nav a").evaluate_all("links => links.map(link => link.href)")
    assert links == [
        each.as_uri() for each in (report / "index.html", kept.with_suffix(".jsonl"), report / "mine.html")
    ]

    for name in ("mine", "index"):
        tab = open_page(report / f"{name}.html", width=390)
        assert tab.evaluate("document.documentElement.scrollWidth") == 390
        assert tab.locator(".perflab-figure").first.evaluate("box => box.scrollWidth") > 800
        assert tab.locator(".nsewdrag").first.bounding_box()["width"] > 200
    text = tab.locator("section").inner_text()
    assert "Finding. Mine is <b>bold</b>." in text and "sizes = [128, 1024], effort = quick" in text
    assert tab.locator(".gtitle").text_content() == "Time, and speed-up over square_then_sum"


@pytest.mark.slow
def test_a_figure_of_matplotlib_is_an_output_whatever_the_backend(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("MPLBACKEND", "Agg")
    drawing = new_code_cell("import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()")
    nbformat.write(new_notebook(cells=[drawing]), "mine.ipynb")
    assert main(["run", "mine.ipynb"]) == 0
    assert all("data:image/png" in Path("reports", name).read_text() for name in ("mine.html", "index.html"))


@pytest.mark.slow
def test_a_picture_can_be_the_key_figure(open_page):
    def drawing(data, *tags):
        return new_code_cell("", outputs=[new_output("display_data", data)], metadata={"tags": list(tags)})

    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7"/>'
    notebook = new_notebook(cells=[drawing({"image/png": PIXEL}), drawing({"image/svg+xml": svg}, "key-figure")])
    Report(Path(), []).add(run_of(notebook, "mine", "2026-03-01T10:00:00", "", {}), notebook, b"")
    for page, widths in ("index.html", [7]), ("mine.html", [1, 7]):
        assert open_page(Path(page)).locator("img").evaluate_all("all => all.map(each => each.naturalWidth)") == widths


def test_a_title_stays_text_but_for_its_maths():
    before, _, after = title_html("<b>Cost of $O(n^2)$ at $5 and $6").partition("<msup>")
    assert before.startswith("&lt;b&gt;Cost of <math") and after.endswith("</math> at $5 and $6")


def test_a_heading_keeps_its_maths():
    assert "<msup><mi>n</mi>" in markdown_html("## Cost $n^2$", Path(), {})


@pytest.mark.parametrize(
    ("source", "formulas"),
    [("$5 and $6", 0), ("$5-$6", 0), ("$5, or $x$", 1), ("$ x $ and $a<b$", 2), (r"\$x\$", 0), (r"$x \$ y$", 1)],
)
def test_prices_are_not_maths(source, formulas):
    assert markdown_html(source, Path(), {}).count("<math") == title_html(source).count("<math") == formulas


@pytest.mark.parametrize("source", [r"$\text{<script>a</script>}$", r"$$\text{<script>}$$", r"$\text{&lt;script>}$"])
def test_a_tag_in_maths_stays_text(source):
    for html in markdown_html(source, Path(), {}), title_html(source):
        assert "<script" not in html and "&lt;script" in html


def test_an_attachment_is_embedded_and_a_missing_picture_is_named():
    attached = {"a b.png": {"image/png": PIXEL}}
    for source in "![](attachment:a%20b.png)", '<img src="attachment:a b.png" width="9">':
        assert f"data:image/png;base64,{PIXEL}" in markdown_html(source, Path(), attached)
    for url in "gone.png", "attachment:gone.png":
        assert f"The picture {url} was not found" in markdown_html(f"![]({url})", Path(), attached)


@pytest.mark.slow
def test_a_warning_of_ours_is_a_calm_line():
    text = "/lib/limits.py:9: BusyHostWarning: The host was <busy>.\n  measure(it)\n"
    for rest in "", "Mine.\n":
        notebook = new_notebook(
            cells=[new_code_cell("", outputs=[new_output("stream", name="stderr", text=text + rest)])]
        )
        main_part = pages.page(notebook, run_of(notebook, "mine", "", "", {}), "").partition("<main>")[2]
        assert "The host was &lt;busy&gt;." in main_part and "limits.py" not in main_part and "measure" not in main_part
        assert ("jupyter.stderr" in main_part) == ("Mine." in main_part) == bool(rest)


@pytest.mark.slow
def test_braces_in_a_name_and_numbers_as_keys_reach_the_kernel(caplog):
    cells = [new_code_cell("p, q = {}, 1", metadata={"tags": ["parameters"]}), new_code_cell("assert p == {1: (2,)}")]
    nbformat.write(new_notebook(cells=cells), "My {n}.ipynb")
    assert main(["run", "My {n}", "-p", "p", "{1: (2,)}"]) == 0
    assert Path("reports/My {n}.html").exists() and "unknown parameter" not in caplog.text


def test_new_never_overwrites_and_needs_a_name(capsys):
    assert main(["new", "my kernel.v2"]) == 0
    assert "perflab run 'my kernel.v2.ipynb'" in capsys.readouterr().out
    nbformat.validate(nbformat.read("my kernel.v2.ipynb", 4))
    Path("taken.ipynb").write_text("mine")
    assert [main(["new", name]) for name in ("taken", "taken.ipynb", "Index", "fusion", "", "folder/")] == [2] * 6
    assert Path("taken.ipynb").read_text() == "mine" and len(list(Path().iterdir())) == 2


def declared(source):
    nbformat.write(new_notebook(cells=[new_code_cell(source, metadata={"tags": ["parameters"]})]), "mine.ipynb")
    return declared_parameters(Path("mine.ipynb"))


@pytest.mark.parametrize(
    ("source", "given", "value"),
    [
        ("p = [1, 2]", "128,1024", [128, 1024]),
        ("p = [1, 2]", "64", [64]),
        ("p = [1, 2]", 64, [64]),
        ("p = [0.5]", "[1, 2e-3]", [1.0, 0.002]),
        ("p = (1, 2)", [3, 4], (3, 4)),
        ("p = ['a']", "float32, 64", ["float32", "64"]),
        ("p = [(1, 2)]", "[(3, 4), (5, 6)]", [(3, 4), (5, 6)]),
        ("p = [2**k for k in range(4)]", "8,16", [8, 16]),
        ("p: list[float] | None = None", "1,2", [1.0, 2.0]),
        ("p = 1  # as in n=1", "1e6", 1_000_000),
        ("%matplotlib inline\nq, p = 1, 2", "2.5", 2.5),
        ("p = 1.0", "2", 2.0),
        ("p: float = 1", "2", 2.0),
        ("p: Optional[List[float]] = [1]", "2", [2.0]),
        ("p = [1, 0.5]", "2,3", [2.0, 3.0]),
        ("p = 1 << 20", "1e6", 1_000_000),
        ("p = -1 / 3", "1", 1.0),
        ("p = [2**10, 2**20]", "1e3", [1000]),
        ("p = list(range(4))", "8", [8]),
        ("p = ['a']", "3.10,3.11", ["3.10", "3.11"]),
        ("p = ['a']", "f(x),g(y)", ["f(x)", "g(y)"]),
        ("p = ['a']", "['a,b', 'c']", ["a,b", "c"]),
        ("p = 'a'", date(2026, 3, 1), "2026-03-01"),
        ("p = 2", "1,2,2.5", (1, 2, 2.5)),
        ("p = 1", "None", None),
        ("p = True", "false", False),
        ("p = 'a=b'", "007", "007"),
        ("p = 'a'", "12", "12"),
        ("p = None", "3", 3),
        ("p = None", "a.csv", "a.csv"),
        ("p = {(1, 2): 3}", "{'a': 1}", {"a": 1}),
    ],
)
def test_a_value_takes_the_type_of_its_default(source, given, value):
    assert repr(declared(source)["p"].typed(given)) == repr(value)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("p = [1]", ["-p", "p", "1,x"], "parameter p must be a number, got 'x'"),
        ("p = True", ["-p", "p", "maybe"], "parameter p must be true or false"),
        ("p = {}", ["-g", "p", "{}", "3"], "parameter p must be a dict"),
        ("p = 1", ["-p", "p", "7", "-g", "p", "1", "2"], "p is set by both -p and --grid"),
        ("p = {}", ["-p", "p", "{(1, 2): 3}"], "a value that JSON can record"),
        ("p = (", [], "the parameters cell of"),
    ],
)
def test_a_bad_value_is_one_message_before_anything_runs(capsys, source, arguments, message):
    with contextlib.suppress(perflab.InputError):
        declared(source)
    assert main(["run", "mine.ipynb", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("reports").exists()


@pytest.mark.slow
def test_only_the_users_own_calls_report_their_samples(monkeypatch):
    monkeypatch.setenv("PERFLAB_REPORT_SAMPLES", "samples.jsonl")
    lab = InsideAKernel(pixels=8, channels=64, effort="quick")
    lab._peak = 1e11
    lab.step("a step of perflab's", lambda: lab.a @ lab.b)
    perflab.timeit(abs, 1, effort="quick")
    assert [json.loads(line)["contender"] for line in Path("samples.jsonl").read_text().splitlines()] == ["abs"]

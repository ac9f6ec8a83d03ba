"""A report keeps every run, and nobody else's files. These notebooks import nothing, so they are quick."""

import json
import re
import signal
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pytest

import perflab
from perflab.cli import main
from perflab.core.files import write_atomically
from perflab.report import execution

SAMPLES = Path(__file__).parents[1] / "samples"
RECORDS = """
import json
with open(results, "a") as file:
    file.write(json.dumps(json.loads({line!r}) | {{"run": str(n)}}) + "\\n")
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_notebook(name, *sources):
    cells = [
        nbformat.v4.new_markdown_cell(f"# Page {name}"),
        nbformat.v4.new_code_cell("n = 1\nresults = None", metadata={"tags": ["parameters"]}),
        *map(nbformat.v4.new_code_cell, sources),
    ]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), f"{name}.ipynb")
    return f"{name}.ipynb"


def links(page, within="body"):
    text = re.search(rf"<{within}\b.*?(</{within}>|\Z)", page.read_text(), re.DOTALL)[0]
    return [page.parent / unquote(target) for target in re.findall(r'<a href="([^"]+)"', text)]


@pytest.mark.slow
def test_a_second_run_even_a_failed_one_keeps_the_first_and_its_data():
    line = (SAMPLES / "results_format_1.jsonl").read_text().splitlines()[0]
    mine = write_notebook("mine", RECORDS.format(line=line), "1000 // n")
    assert [main(["run", mine, "-p", "n", n, "-p", "results", "reports/mine.jsonl"]) for n in "80"] == [0, 1]

    index = Path("reports/index.html")
    latest, earlier = index.read_text().split("Earlier runs")
    assert "n = 0" in latest and "Failed: ZeroDivisionError" in latest
    assert "n = 8" in earlier and "Failed" not in earlier
    top, _, _, second_data, first_page, _, first_data = links(index)
    assert "ZeroDivisionError" in top.read_text() and "ZeroDivisionError" in Path("reports/mine.ipynb").read_text()
    assert "<pre>125</pre>" in first_page.read_text()
    assert [perflab.load_results(data).run.tolist() for data in (first_data, second_data)] == [["8"], ["0"]]
    assert [path.resolve() for path in links(first_page, "nav")] == [index.resolve(), first_data.resolve()]
    assert perflab.load_results("reports").run.tolist() == ["8", "0"]


@pytest.mark.slow
def test_a_notebook_whose_process_dies_fails_and_the_rest_still_run(capfd, monkeypatch):
    monkeypatch.setattr(execution, "SILENT_SECONDS", 0.3)
    # The kernel may send a line in parts, as it does when its timer runs out in the middle of a print.
    progress = "import sys; print('Timing: 1 of 2', end='', file=sys.stderr, flush=True); print(file=sys.stderr)"
    dies = write_notebook("dies", "print('so', 'far')", progress, "import os, time; time.sleep(1); os._exit(9)")
    assert main(["run", dies, write_notebook("lives", "n")]) == 1
    printed = capfd.readouterr().err
    assert 'notebook dies failed: its process exited with status 9 in cell 5 under "Page dies"' in printed
    assert "Timing: 1 of 2" in printed and 'dies: working in cell 5 under "Page dies"' in printed
    assert Path("reports/index.html").read_text().count("Failed") == 1
    kept = [output.text for cell in nbformat.read("reports/dies.ipynb", 4).cells for output in cell.get("outputs", ())]
    assert kept == ["so far\n"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_stops_the_whole_report_and_keeps_what_ran():
    slow = write_notebook(
        "slow", "import sys, time; print('Begun: 1 of 2', file=sys.stderr, flush=True); time.sleep(99)"
    )
    command = [sys.executable, "-m", "perflab", "run", slow, write_notebook("later", "n")]
    # A background job starts with the signal ignored.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heeding) as process:
        assert any("Begun" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        process.stderr.read()
    assert process.returncode == 130
    index = Path("reports/index.html").read_text()
    assert "Failed: it was interrupted" in index and "later" not in index


@pytest.mark.slow
def test_a_second_run_into_a_folder_in_use_is_refused_and_can_follow_it():
    rival = [sys.executable, "-m", "perflab", "run", write_notebook("second", "n")]
    starts_it = f"import subprocess; done = subprocess.run({rival!r}, capture_output=True, text=True)"
    assert main(["run", write_notebook("first", starts_it, "print(done.returncode, done.stderr)")]) == 0
    printed = nbformat.read("reports/first.ipynb", 4).cells[-1].outputs[0].text
    assert printed.startswith("2 error: another `perflab run` is writing to reports")
    assert main(["run", "second.ipynb"]) == 0
    assert {"first.html", "second.html"} <= {path.name for path in links(Path("reports/index.html"))}


@pytest.mark.parametrize("name", ["index.html", "mine.html", "mine.ipynb", "mine.jsonl"])
def test_a_file_that_is_not_ours_is_never_overwritten(capsys, name):
    Path("reports").mkdir()
    Path("reports", name).write_text("my own")
    assert main(["run", write_notebook("mine", "n")]) == 2
    assert f"would overwrite {Path('reports', name)}" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path("reports").iterdir()} == {name: "my own"}


@pytest.mark.slow
def test_a_released_report_is_taken_in_and_other_files_are_left_alone():
    Path("reports").mkdir()
    files = json.loads((SAMPLES / "report_0.1.json").read_text()) | {"notes.ipynb": "{", "notes.html": "mine"}
    for name, text in files.items():
        Path("reports", name).write_text(text)
    assert main(["run", write_notebook("old", "n"), "-p", "n", "2"]) == 0
    index = Path("reports/index.html")
    assert "n = 7" in index.read_text().split("Earlier runs")[1] and "notes" not in index.read_text()
    assert "<pre>49</pre>" in links(index)[-2].read_text()
    assert [Path("reports", name).read_text() for name in ("notes.ipynb", "notes.html")] == ["{", "mine"]


@pytest.mark.slow
def test_a_format_1_report_keeps_every_run_whole_when_another_is_added():
    with tarfile.open(SAMPLES / "report_format_1.tar.xz") as sample:
        stored = {Path(member.name): sample.extractfile(member).read() for member in sample if member.isfile()}
    for path, content in stored.items():
        write_atomically(path, content)
    assert perflab.load_results("reports").n.tolist() == [8] * 5 + [0] * 5
    assert main(["run", write_notebook("mine", "n"), "-p", "n", "2"]) == 0

    index = Path("reports/index.html")
    earlier = index.read_text().split("Earlier runs")[1]
    assert all(text in earlier for text in ("n = 8", "5 kernels were timed", "n = 0", "Failed: ZeroDivisionError"))
    kept = {path: content for path, content in stored.items() if "runs" in path.parts or path.suffix == ".jsonl"}
    assert {path: path.read_bytes() for path in kept} == kept
    assert {path for path in kept if "runs" in path.parts and path.suffix != ".json"} <= set(links(index))

"""A report keeps every run, and nobody else's files. These notebooks import nothing, so they are quick."""

import json
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pytest

import perflab
from perflab.cli import main
from perflab.core.files import write_atomically
from perflab.lab.base.replay import Recorded
from perflab.measure.records import append_measurements, as_lines, read_measurements
from perflab.report import execution
from perflab.report.folder import Report
from perflab.report.record import run_of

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
@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize(
    ("name", "failure"), [("SIGINT", "it was interrupted"), ("SIGTERM", "it was stopped by SIGTERM in cell 3")]
)
def test_a_signal_stops_the_whole_report_and_keeps_what_ran(name, failure):
    slow = write_notebook(
        "slow", "import sys, time; print('Begun: 1 of 2', file=sys.stderr, flush=True); time.sleep(99)"
    )
    command = [sys.executable, "-m", "perflab", "run", slow, write_notebook("later", "n")]
    # A background job starts with the signal ignored.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heeding) as process:
        assert any("Begun" in line for line in process.stderr)
        process.send_signal(signal.Signals[name])
        process.stderr.read()
    assert process.returncode == 128 + signal.Signals[name]
    index = Path("reports/index.html").read_text()
    assert f"Failed: {failure}" in index and "later" not in index


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="has no such signal")
def test_a_segfault_names_the_signal_and_the_cell():
    crashes = write_notebook("crashes", "n", "import ctypes; ctypes.string_at(1)")
    assert main(["run", crashes, "-p", "n", "2"]) == 1
    assert re.search(r"its process was ended by SIGSEGV \(.+\) in cell 4", Path("reports/index.html").read_text())


def add_run(name, day, failure=""):
    """As `perflab run` would, for a notebook that measures one layer two seconds after it starts."""
    like = next(m for m in read_measurements(SAMPLES / "results_format_2.jsonl") if m.chosen)
    measured, started = (f"2026-03-0{day}T10:00:0{second}.000+00:00" for second in (2, 0))
    append_measurements(Path(f"reports/{name}.jsonl"), [replace(like, run=measured)])
    cells, metadata = [nbformat.v4.new_markdown_cell(f"Day {day}")], {"papermill": {"start_time": started}}
    notebook, report = nbformat.v4.new_notebook(cells=cells, metadata=metadata), Report(Path("reports"), [])
    report.bring_up_to_date()
    run = replace(run_of(notebook, name, started, "", {}), failure=failure)
    report.add(run, notebook, as_lines([replace(like, run=measured)]))


def days_in(path):
    return [int(run[9]) for run in perflab.load_results(path).run]


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [(2,), (1, 2)])
def test_a_deleted_run_is_gone_and_other_rows_stay(deleted):
    add_run("mine", 1)
    add_run("mine", 2, "it broke")
    like = read_measurements(Path("reports/mine.jsonl"))[0]
    append_measurements(Path("reports/mine.jsonl"), [replace(like, run="2026-03-09, of another program")])
    for day in deleted:
        for path in Path("reports/runs").glob(f"2026-03-0{day}*"):
            path.unlink()
    left = [day for day in (1, 2, 9) if day not in deleted]
    assert days_in("reports") == days_in("reports/mine.jsonl") == left

    add_run("other", 3)
    assert len(Path("reports/mine.jsonl").read_text().splitlines()) == len(left)
    index = Path("reports/index.html").read_text()
    assert "2026-03-02" not in index and "Failed" not in index and ("mine.html" in index) == (1 in left)
    tops = [path for path in (Path("reports/mine.html"), Path("reports/mine.ipynb")) if path.exists()]
    assert ["Day 1" in path.read_text() for path in tops] == ([True, True] if 1 in left else [])


@pytest.mark.slow
def test_the_time_that_the_index_shows_replays_that_run():
    add_run("mine", 1)
    add_run("mine", 2)
    shown = re.findall("<time>(.*?)</time>", Path("reports/index.html").read_text())
    assert [Recorded("reports/mine.jsonl", time).run[:10] for time in shown] == ["2026-03-02", "2026-03-01"]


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


def unpacked(name):
    with tarfile.open(SAMPLES / name) as sample:
        stored = {Path(member.name): sample.extractfile(member).read() for member in sample if member.isfile()}
    for path, content in stored.items():
        write_atomically(path, content)
    return stored


@pytest.mark.slow
def test_a_format_2_report_keeps_its_finding_picture_and_samples():
    stored = unpacked("report_format_2.tar.xz")
    add_run("other", 1)
    index = Path("reports/index.html").read_text()
    assert all(text in index for text in ("At n = 8, abs takes", "Measured on", "data:image/svg+xml"))
    assert list(perflab.load_results("reports/mine.jsonl").n) == [8]
    assert all(path.read_bytes() == content for path, content in stored.items() if "mine" in path.name)


@pytest.mark.slow
def test_a_format_1_report_keeps_every_run_whole_when_another_is_added():
    stored = unpacked("report_format_1.tar.xz")
    assert perflab.load_results("reports").n.tolist() == [8] * 5 + [0] * 5
    assert main(["run", write_notebook("mine", "n"), "-p", "n", "2"]) == 0

    index = Path("reports/index.html")
    earlier = index.read_text().split("Earlier runs")[1]
    assert all(text in earlier for text in ("n = 8", "5 kernels were timed", "n = 0", "Failed: ZeroDivisionError"))
    assert "<time>2026-12-31 21:38:54 UTC</time>" in earlier
    kept = {path: content for path, content in stored.items() if "runs" in path.parts or path.suffix == ".jsonl"}
    assert {path: path.read_bytes() for path in kept} == kept
    assert {path for path in kept if "runs" in path.parts and path.suffix != ".json"} <= set(links(index))


@pytest.mark.slow
def test_a_report_without_its_folder_of_runs_keeps_its_pages():
    add_run("mine", 1)
    add_run("mine", 2)
    shutil.rmtree("reports/runs")
    assert days_in("reports") == [1, 2]
    add_run("other", 3)
    assert "Day 2" in Path("reports/mine.html").read_text() and days_in("reports/mine.jsonl") == [1, 2]
    assert Path("reports/mine.html") in links(Path("reports/index.html"))


@pytest.mark.slow
def test_a_record_that_cannot_be_read_is_no_deleted_run():
    add_run("mine", 1)
    (record,) = Path("reports/runs").glob("*.run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99, "new": 1}))
    with pytest.warns(UserWarning, match="damaged or from a later version"):
        add_run("other", 2)
    assert "Day 1" in Path("reports/mine.html").read_text() and days_in("reports") == [1, 2]


@pytest.mark.slow
def test_edits_to_a_reports_notebook_are_never_lost(capsys):
    add_run("mine", 1)
    top = Path("reports/mine.ipynb")
    top.write_text(top.read_text().replace("Day 1", "My notes"))
    assert main(["run", write_notebook("mine", "n")]) == 2
    assert f"your edits to {top}" in capsys.readouterr().err
    for path in Path("reports/runs").glob("2026-03-01*"):
        path.unlink()
    add_run("other", 2)
    assert "My notes" in top.read_text()

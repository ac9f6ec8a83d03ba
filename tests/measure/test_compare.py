"""The CI gate, on invented samples."""

import html
from dataclasses import replace
from pathlib import Path

import mistune
import numpy as np
import pytest

import perflab
from perflab.cli import main
from perflab.lab import CompareRuns
from perflab.measure.comparison import compare_measurements
from perflab.measure.records import append_measurements, read_measurements

BASE = next(m for m in read_measurements(Path(__file__).parents[1] / "samples" / "results_format_1.jsonl") if m.chosen)


def invented(seed, slowdowns=(), host=1.0, layers=12, **changes):
    """Layers that differ by 2% between processes, on a host with a slow spell in one round of four."""
    rng, run = np.random.default_rng(seed), []
    for n in range(layers):
        speed = host * np.where(rng.random(8) < 0.25, 1.4, 1.0)
        seconds = 1e-4 * (n + 1) * dict(slowdowns).get(n, 1) * rng.normal(1, 0.02) * speed
        rounds = (seconds[:, None] * (1 + rng.exponential(0.03, (8, 4)))).tolist()
        control = (1e-4 * speed * (1 + rng.exponential(0.01, 8))).tolist()
        run.append(
            replace(BASE, **{"run": str(seed), "layer": f"layer{n}", "rounds": rounds, "control": control} | changes)
        )
    return run


def alarms(**changes):
    verdicts = [
        compare_measurements(invented(n), invented(100 + n, **changes), threshold=0.1).verdict for n in range(20)
    ]
    return verdicts.count("regression")


@pytest.mark.parametrize("host", [1.0, 1.4, 0.7])
def test_no_alarm_on_identical_code_however_the_host_drifts(host):
    assert alarms(host=host) == 0


@pytest.mark.parametrize("slowdowns", [{3: 1.25}, dict.fromkeys(range(12), 1.25)])
@pytest.mark.parametrize("host", [1.0, 1.4])
def test_a_slowdown_is_caught(slowdowns, host):
    assert alarms(slowdowns=slowdowns, host=host) >= 18


@pytest.mark.parametrize(
    ("new", "options", "status", "text"),
    [
        (invented(1), [], 0, "no regression"),
        (invented(1, {2: 0.5}), [], 0, "faster"),
        (invented(1, {2: 1.5}, contender="other"), [], 1, f"{BASE.contender} → other"),
        (invented(1, {2: 1.5}), ["--threshold", "0.8"], 0, "threshold of 80%"),
        (invented(1, layers=11), [], 0, "Not in both runs on the same kind of machine: layer11"),
        (invented(1, host=3, machine={"name": "Other"}), [], 2, "different machines"),
        (invented(1, threads=7), [], 2, "different thread counts"),
        (invented(1, problem="another"), [], 2, "no layer in common"),
        ([], [], 2, "new file has no measurements"),
    ],
    ids=range(9),
)
def test_exit_status_and_summary(tmp_path, capsys, new, options, status, text):
    paths = [tmp_path / "old.jsonl", tmp_path / "new.jsonl"]
    append_measurements(paths[0], [*invented(5, {0: 0.1}), *invented(0)])  # only the last run counts
    append_measurements(paths[1], new)
    assert main(["compare", *map(str, paths), *options]) == status
    assert text in capsys.readouterr().out
    lab = CompareRuns(old=paths[0], new=paths[1])
    if status == 2:
        assert [lab.changes(), lab.changed_choices(), lab.times()] == [None] * 3
        return
    assert lab.changes().layout.title.subtitle.text.startswith("replayed")
    assert ("other" in lab.changed_choices().data) == ("other" in text and status == 1)
    assert len(lab.times().data) >= 2


@pytest.mark.parametrize(
    "name", ["<b>a|b", "__init__", "_a_", "~~s~~", "$a$", "`a`", "*a*", "![a](b)", "&amp;", "a\\", "http://a.b"]
)
def test_names_stay_text_in_markdown(tmp_path, name):
    path = tmp_path / "run.jsonl"
    append_measurements(path, invented(0, layers=1, layer=name, contender=name))
    cells = perflab.compare(path, path).markdown().splitlines()[-1].split(" | ")
    render = mistune.create_markdown(escape=False, plugins=["strikethrough", "math", "url"])
    for cell in (cells[0].removeprefix("| "), cells[1]):
        rendered = render(cell).strip().removeprefix("<p>").removesuffix("</p>")
        assert "<" not in rendered
        assert html.unescape(cell) == name


def test_a_kernel_that_slowed_is_named_though_it_is_not_chosen(tmp_path):
    paths = [tmp_path / "old.jsonl", tmp_path / "new.jsonl"]
    for seed, (path, slowdown) in enumerate(zip(paths, (1, 90), strict=True)):
        mine = invented(seed + 2, {4: slowdown}, run=str(seed), contender="mine", chosen=False)
        append_measurements(path, [*invented(seed), *mine])
    result = perflab.compare(*paths)
    assert (result.verdict, list(result.unchosen.layer)) == ("no regression", ["layer4"])
    assert result.unchosen.change[0] == pytest.approx(89, rel=0.1)
    assert "not chosen: mine" in result.markdown()
    assert "mine" in CompareRuns(old=paths[0], new=paths[1]).changed_choices().data


def test_several_files_and_folders_load_as_one_table(tmp_path):
    paths = [tmp_path / "a.jsonl", tmp_path / "deeper" / "b.jsonl", tmp_path / ".ipynb_checkpoints" / "a.jsonl"]
    for seed, path in enumerate(paths):
        append_measurements(path, invented(seed, layers=2, labels={"batch": seed, "threads": None}))
    for given in ([tmp_path], [paths[:2]], paths[:2], [paths[0], tmp_path]):
        table = perflab.load_results(*given)
        assert list(zip(table.batch, table.file, strict=True)) == [(n, str(paths[n])) for n in (0, 0, 1, 1)]
    assert set(table.threads) == {BASE.threads} and table.given_threads.isna().all()
    (tmp_path / "other.jsonl").write_text("[1]")
    with pytest.warns(UserWarning, match="other.jsonl, line 1"):
        assert len(perflab.load_results(tmp_path)) == 4
    (tmp_path / "empty").mkdir()
    with pytest.raises(perflab.InputError, match="no results files"):
        perflab.load_results(tmp_path / "empty")


def test_a_negative_threshold_is_refused():
    with pytest.raises(perflab.InputError, match="threshold"):
        perflab.compare("old", "new", -1)

"""The examples in the documentation run, and its links lead somewhere."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from perflab.core.operation import OPERATIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def readers_folder(tmp_path, monkeypatch, cache):
    """With what the examples take for granted: the reader's package, and the results of a grid."""
    (tmp_path / "mypackage.py").touch()
    (tmp_path / "sweep").mkdir()
    shutil.copy(ROOT / "tests" / "samples" / "results_format_2.jsonl", tmp_path / "sweep")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("choose_softmax", None)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, readers_folder):
    code = "\n".join(re.findall(r"```py(?:thon)?\n(.*?)```", page.read_text(), re.DOTALL))
    for needed in ("torch", "onnx"):
        if needed in code:
            pytest.importorskip(needed)
    (readers_folder / "example.py").write_text(code.replace("tune(seconds=60)", "tune(seconds=1)"))
    runpy.run_path("example.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


def test_every_kernel_is_listed():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("dispatch.md", "gpu.md"))
    names = [kernel.name for operation in OPERATIONS.values() for kernel in operation.kernels]
    assert [name for name in names if f"`{name}`" not in text and not re.match(r"depthwise_\d", name)] == []

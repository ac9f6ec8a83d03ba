"""The manual's examples run, its commands and signatures are the real ones, and its links lead somewhere."""

import inspect
import json
import re
import shutil
import sys
import tomllib
from importlib.util import find_spec

import pytest
import yaml

from perflab.cli.arguments import parser
from perflab.cli.bounds import with_options_as_values
from perflab.core.operation import OPERATIONS
from perflab.report.declared import declared_parameters
from tests import surface
from tests.manual import BLOCK, EXAMPLES, PAGES, ROOT, blocks_of, commands_in, examples_of, follow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
(GUIDE,) = examples_of(ROOT / "docs" / "guide.md")
ON_CPU = [example for example in EXAMPLES if "cupy" not in example.optional_packages and example != GUIDE]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch, cache):
    folder = tmp_path / "reader"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    yield folder
    for file in folder.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.slow
def test_the_guide_works_in_an_empty_folder(empty_folder):
    names = follow(GUIDE)
    assert names["in_numpy"](*names["inputs"](100)) == pytest.approx(names["mean_ratio"](*names["inputs"](100)))
    (record,) = (json.loads(path.read_text()) for path in empty_folder.glob("reports/runs/*.run.json"))
    assert record["findings"] and record["figure"]
    assert 'href="ratio.html"' in (empty_folder / "reports" / "index.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("example", ON_CPU, ids=str)
def test_an_example_runs(example, empty_folder):
    # One example takes the results of a grid for granted.
    (empty_folder / "sweep").mkdir()
    shutil.copy(ROOT / "tests" / "samples" / "results_format_2.jsonl", empty_folder / "sweep")
    follow(example)


def test_the_gates_benchmark_gives_a_call_to_time(empty_folder):
    (example,) = examples_of(ROOT / "docs" / "ci-gate.md")
    (empty_folder / "mypackage.py").write_text("def softmax(x):\n    return x.shape")
    names = {}
    exec(example.blocks[0].code, names)
    assert names["bench_softmax"]()() == (256, 1024)


def commands_of(page):
    """Those in shell blocks, in a workflow's steps, and in the text."""
    scripts = [block.code for block in blocks_of(page) if block.language == "sh"]
    for block in blocks_of(page):
        if block.language == "yaml":
            jobs = yaml.safe_load(block.code)["jobs"].values()
            scripts += [with_variables_expanded(step.get("run", "")) for job in jobs for step in job["steps"]]
    spans = re.findall(r"`([^`]+)`", BLOCK.sub("", page.read_text("utf-8")))
    scripts += [span.replace("\n", " ") for span in spans if re.match(r"(perflab|python -m|make|pip) ", span)]
    return [words for script in scripts for words in commands_in(script)]


def with_variables_expanded(script):
    for name, value in re.findall(r'^(\w+)="(.*)"$', script, re.MULTILINE):
        script = script.replace(f"${name}", value)
    return script


def check_perflab_command(words):
    if len(words) == 1 or words[0].isupper():
        # The text only names the command, or stands for any.
        assert words[0].isupper() or words[0] in parser().format_help().split()
        return
    options = parser().parse_args(with_options_as_values(words))
    for name in getattr(options, "notebooks", ()):
        if (bundled := ROOT / "notebooks" / f"{name}.ipynb").exists():
            given = {parameter for parameter, *_ in (*options.pairs, *options.grid)}
            assert given <= declared_parameters(bundled).keys(), words


@each_page
def test_commands_are_real(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for words in commands_of(page):
        match words:
            case ["perflab", *arguments]:
                check_perflab_command(arguments)
            case ["python", "-m", module, *_]:
                assert find_spec(module), words
            case ["make", target, *_]:
                assert target in targets, words
            case ["pip", "install", *wanted]:
                extras = re.findall(r"(?:\.|perflab)\[([\w-]+)\]", " ".join(wanted))
                assert set(extras) <= PROJECT["optional-dependencies"].keys(), words


@pytest.mark.parametrize(("name", "arguments"), surface.uses_shown()["signatures"].items())
def test_a_printed_signature_is_the_real_one(name, arguments):
    real = inspect.signature(surface.callables()[name]).parameters
    for shown in inspect.signature(eval(f"lambda {arguments}: None")).parameters.values():
        assert (shown.kind, shown.default) == (real[shown.name].kind, real[shown.name].default), shown.name


def test_each_name_that_the_released_manual_showed_is_still_shown():
    released = json.loads((ROOT / "tests" / "samples" / "manual_0.1.json").read_text())["names"]
    shown = surface.names_shown()
    assert [name for group, names in released.items() for name in names if name not in shown[group]] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


def test_pages_that_the_code_names_exist():
    sources = [*ROOT.glob("perflab/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("notebooks/*.ipynb")]
    named = {page for path in sources for page in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@each_page
def test_no_block_escapes_these_tests_by_a_misspelt_language(page):
    known = {("python",), ("python", "hardware"), ("sh",), ("sh", "run"), ("cuda",), ("yaml",), ("text",)}
    assert {(block.language, *block.marks) for block in blocks_of(page)} <= known


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_every_notebook_is_listed_with_its_own_parameters(notebook):
    page = (ROOT / "docs" / "notebooks.md").read_text()
    (row,) = re.findall(rf"^\| `{notebook.stem}` \|.*\|(.*)\|$", page, re.MULTILINE)
    shared = {"effort", "threads", "results", "replay", "run"}
    assert set(re.findall(r"\w+", row)) == declared_parameters(notebook).keys() - shared


def test_every_kernel_is_listed():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("dispatch.md", "gpu.md"))
    names = [kernel.name for operation in OPERATIONS.values() for kernel in operation.kernels]
    assert [name for name in names if f"`{name}`" not in text and not re.match(r"depthwise_\d", name)] == []


def test_the_conda_environment_has_the_projects_dependencies():
    python, *packages, pip, through_pip = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    assert (pip, through_pip) == ("pip", {"pip": ["--editable ."]})
    assert python.startswith("python=")
    # NVIDIA's wheels come with the editable install.
    wanted = [each for each in PROJECT["dependencies"] if not each.startswith(("nvidia-", "cuda-"))]
    assert sorted(each.replace("_", "-") for each in packages) == sorted(wanted)

"""A pytest plugin by which a second run, with more packages installed, does only what the first could not.

The second run leaves out what passed in the first. So it has the tests that skipped, the files that skipped as a
whole, and the tests that passed with a part undone for want of a package (see `has_package` in conftest.py).
"""

from pathlib import Path

LACKS = "lacks"


def pytest_addoption(parser):
    parser.addoption("--write-passed", type=Path, metavar="FILE", help="list the tests that passed in full")
    parser.addoption("--deselect-passed", type=Path, metavar="FILE", help="leave out the tests in such a list")


def pytest_collection_modifyitems(config, items):
    if path := config.getoption("--deselect-passed"):
        passed = set(path.read_text("utf-8").splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    is_xdist_worker = hasattr(config, "workerinput")
    if (path := config.getoption("--write-passed")) and not is_xdist_worker:
        reports = terminalreporter.stats.get("passed", [])
        in_full = [report.nodeid for report in reports if LACKS not in dict(report.user_properties)]
        path.write_text("\n".join(in_full), "utf-8")

"""The examples in the documentation run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from perflab.core.operation import OPERATIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page):
    text, scope = page.read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, scope)
    assert [link for link in re.findall(r"\]\(([\w./-]+)[)#]", text) if not (page.parent / link).exists()] == []


def test_every_kernel_is_listed():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("dispatch.md", "gpu.md"))
    names = [kernel.name for operation in OPERATIONS.values() for kernel in operation.kernels]
    assert [name for name in names if f"`{name}`" not in text and not re.match(r"depthwise_\d", name)] == []

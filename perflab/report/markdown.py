"""Markdown for a page that has no network and no files beside it: maths becomes MathML, and pictures are embedded."""

import base64
import mimetypes
import re
from collections.abc import Mapping
from html import escape
from pathlib import Path
from urllib.parse import unquote

from nbconvert.filters.markdown_mistune import InvalidNotebook, IPythonRenderer, MarkdownWithMath

# As in Pandoc, so that two prices in one title are not taken for a formula.
_INLINE_MATHS = re.compile(r"\$(?!\s)([^$<]+)(?<!\s)\$(?!\d)")


def markdown_html(source: str, folder: Path, attachments: Mapping[str, dict[str, str]]) -> str:
    """A picture is sought from the notebook's `folder`, or among the cell's `attachments`."""
    renderer = _OfflineRenderer(escape=False, embed_images=True, path=str(folder), attachments=dict(attachments))
    return MarkdownWithMath(renderer=renderer).render(source)


def title_html(title: str) -> str:
    """A title stays text, but for its maths."""
    parts = _INLINE_MATHS.split(title)
    return "".join(_mathml(part, "inline") if place % 2 else escape(part) for place, part in enumerate(parts))


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _mathml(tex: str, display: str) -> str:
    from latex2mathml.converter import convert

    try:
        # HTML needs no namespace, and with one nbconvert would rename the tags inside a heading.
        return convert(tex, xmlns="", display=display)
    except Exception:
        # Its errors have no base class. A slip in a formula must not cost the page.
        return f"<code>{escape(tex)}</code>"


class _OfflineRenderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return _mathml(body, "inline")

    def block_math(self, body: str) -> str:
        return _mathml(body, "block")

    def latex_environment(self, name: str, body: str) -> str:
        is_wrapper = name.rstrip("*") == "equation"
        return self.block_math(body if is_wrapper else f"\\begin{{{name}}}{body}\\end{{{name}}}")

    def image(self, text: str, url: str, title: str | None = None) -> str:
        try:
            return super().image(text, url, title)
        except InvalidNotebook:
            return escape(f"(The cell has no {url}.)")

    def _src_to_base64(self, src: str) -> str | None:
        """Unlike nbconvert's own, this takes only pictures, and finds one above the folder or with a quoted name."""
        path = Path(self.path, unquote(src))
        kind = mimetypes.guess_type(path)[0] or ""
        try:
            return data_url(kind, path.read_bytes()) if kind.startswith("image/") else None
        except OSError:
            return None

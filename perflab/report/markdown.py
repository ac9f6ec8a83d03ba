"""Markdown for a page that has no network and no files beside it: maths becomes MathML, and pictures are embedded."""

import base64
import mimetypes
import re
from collections.abc import Mapping
from html import escape, unescape
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import tostring

from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath, MathInlineParser

# A formula has a space at neither end or at both, and no digit follows it. So two prices are not taken for one.
_INLINE_MATHS = r"(?<![$\\])\$(?P<math_inline_tex>(?!\s)(?:\\.|[^$\\])+(?<!\s)|\s(?:\\.|[^$\\])+\s)\$(?!\d)"


def markdown_html(source: str, folder: Path, attachments: Mapping[str, dict[str, str]]) -> str:
    """A picture is sought from the notebook's `folder`, or among the cell's `attachments`."""
    renderer = _OfflineRenderer(escape=False, embed_images=True, path=str(folder), attachments=dict(attachments))
    return MarkdownWithMath(renderer=renderer, inline=_InlineParser(hard_wrap=False)).render(source)


def title_html(title: str) -> str:
    """A title stays text, but for its maths."""
    parts = re.split(_INLINE_MATHS, title)
    return "".join(_mathml(part, "inline") if place % 2 else escape(part) for place, part in enumerate(parts))


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _mathml(tex: str, display: str) -> str:
    from latex2mathml.converter import convert_to_element

    try:
        # HTML needs no namespace, and with one nbconvert would rename the tags inside a heading.
        formula = convert_to_element(tex, xmlns="", display=display)
    except Exception:
        # Its errors have no base class. A slip in a formula must not cost the page.
        return f"<code>{escape(tex)}</code>"
    # The converter spells symbols as entities, and its own output would unescape a user's tags along with them.
    for element in formula.iter():
        element.text = element.text and unescape(element.text)
        element.attrib = {name: unescape(value) for name, value in element.attrib.items()}
    return tostring(formula, encoding="unicode", method="html")


class _InlineParser(MathInlineParser):
    SPECIFICATION = MathInlineParser.SPECIFICATION | {"inline_math_tex": _INLINE_MATHS}


class _OfflineRenderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return _mathml(body, "inline")

    def block_math(self, body: str) -> str:
        return _mathml(body, "block")

    def latex_environment(self, name: str, body: str) -> str:
        is_wrapper = name.rstrip("*") == "equation"
        return self.block_math(body if is_wrapper else f"\\begin{{{name}}}{body}\\end{{{name}}}")

    def image(self, text: str, url: str, title: str | None = None) -> str:
        is_elsewhere = url.startswith("//") or url.partition(":")[0].lower() in ("http", "https", "data")
        if not (source := url if is_elsewhere else self._src_to_base64(url)):
            return escape(f"(The picture {unquote(url)} was not found.)")
        return super().image(text, source, title)

    def _src_to_base64(self, src: str) -> str | None:
        """Unlike nbconvert's own, this takes only pictures, and finds one above the folder or with a quoted name."""
        if src.startswith("attachment:"):
            name = src.removeprefix("attachment:")
            forms = self.attachments.get(name) or self.attachments.get(unquote(name), {})
            return next((f"data:{kind};base64,{content}" for kind, content in forms.items()), None)
        path = Path(self.path, unquote(src))
        kind = mimetypes.guess_type(path)[0] or ""
        try:
            return data_url(kind, path.read_bytes()) if kind.startswith("image/") else None
        except OSError:
            return None

"""A notebook's finding: the sentence or two that open its page, and stand for it in a report's index."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from perflab.core.errors import ArgumentKindError
from perflab.figures.tables import as_text

# Keys of a shown finding's metadata, by which the report knows it.
FINDING, NOTES, USED = "perflab_finding", "perflab_notes", "perflab_parameters"
# Of a longer summary, the rest become notes.
MAX_SENTENCES = 2


@runtime_checkable
class Summarised(Protocol):
    def summary(self) -> list[str]: ...


@dataclass(frozen=True, repr=False)
class Finding:
    """`notes` are the small print under the `text`, such as where its times were measured."""

    text: str
    notes: str = ""

    @staticmethod
    def of(sentences: list[str]) -> "Finding":
        return Finding(" ".join(sentences[:MAX_SENTENCES]), " ".join(sentences[MAX_SENTENCES:]))

    @property
    def metadata(self) -> dict[str, str]:
        return {FINDING: self.text, NOTES: self.notes}

    def __repr__(self) -> str:
        return f"Finding. {self.text} {self.notes}".rstrip()

    def _repr_html_(self) -> str:
        return f"<p><strong>Finding.</strong> {as_text(self.text)}<br><small>{as_text(self.notes)}</small></p>"


def finding(result: str | Summarised, /) -> None:
    """Show a notebook's finding. `perflab run` puts it at the top of the notebook's page, and in the report's index.

    Args:
        result: A sentence or two of your own, or what `timeit`, `diagnose` or an operation's `tune` returned.

    Example:
        >>> perflab.finding("Blocking halves the time.")
        Finding. Blocking halves the time.
    """
    from IPython.display import display

    if isinstance(result, str):
        shown = Finding(result)
    elif isinstance(result, Summarised):
        shown = Finding.of(result.summary())
    else:
        raise ArgumentKindError(f"finding takes text, or the result of timeit, diagnose or tune, got {result!r:.60}")
    display(shown, metadata=shown.metadata)

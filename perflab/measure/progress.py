"""Progress: a bar in a terminal or a notebook's cell, and a line for each tenth in a log."""

import contextlib
import html
import sys
from collections.abc import Callable, Iterator

from perflab.measure.reporting import is_in_report

# It is given the number of steps that were done before, and the number now.
Show = Callable[[int, int], None]


@contextlib.contextmanager
def progress_bar(title: str, total: int, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yields a function to call after each step, or with the number of steps done so far."""
    done, total = 0, max(total, 1)
    display: contextlib.AbstractContextManager[Show]
    if not shown:
        display = contextlib.nullcontext(lambda before, now: None)
    elif sys.stderr.isatty():
        display = _in_terminal(title, total)
    elif "ipykernel" in type(sys.stderr).__module__ and not is_in_report():
        display = _in_cell(title, total)
    else:
        display = _in_log(title, total)

    with display as show:

        def advance(reached: float | None = None) -> None:
            nonlocal done
            before, done = done, min(done + 1 if reached is None else int(reached), total)
            show(before, done)

        yield advance


@contextlib.contextmanager
def _in_terminal(title: str, total: int) -> Iterator[Show]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # No refresh thread, which would run during the timings.
    with Progress(console=Console(stderr=True), auto_refresh=False) as bar:
        task = bar.add_task(escape(title), total=total)
        yield lambda before, now: bar.update(task, completed=now, refresh=True)


@contextlib.contextmanager
def _in_cell(title: str, total: int) -> Iterator[Show]:
    """One line that changes in place, and goes when the work ends. Jupyter would show standard error in red."""
    from IPython.display import HTML, display

    def line(done: int) -> HTML:
        return HTML(f'<progress value="{done}" max="{total}"></progress> {html.escape(title)}: {done} of {total}')

    def show(before: int, now: int) -> None:
        if _passes_a_tenth(before, now, total):
            handle.update(line(now))

    handle = display(line(0), display_id=True)
    try:
        yield show
    finally:
        handle.update(HTML(""))


@contextlib.contextmanager
def _in_log(title: str, total: int) -> Iterator[Show]:
    def show(before: int, now: int) -> None:
        if _passes_a_tenth(before, now, total):
            print(f"{title}: {now} of {total}", file=sys.stderr, flush=True)

    yield show


def _passes_a_tenth(before: int, now: int, total: int) -> bool:
    return now * 10 // total > before * 10 // total

"""Progress on standard error: a bar in a terminal, and a line per tenth in logs and notebooks."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(title: str, total: int, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yields a function to call after each step, or with the number of steps done so far."""
    done, total = 0, max(total, 1)

    def advance(reached: float | None = None) -> None:
        nonlocal done
        before, done = done, min(done + 1 if reached is None else int(reached), total)
        if bar:
            bar.update(task, completed=done, refresh=True)
        elif shown and done * 10 // total > before * 10 // total:
            print(f"{title}: {done} of {total}", file=sys.stderr, flush=True)

    bar = None
    with contextlib.ExitStack() as cleanup:
        if shown and sys.stderr.isatty():
            from rich.console import Console
            from rich.markup import escape
            from rich.progress import Progress

            # No refresh thread, which would run during the timings.
            bar = cleanup.enter_context(Progress(console=Console(stderr=True), auto_refresh=False))
            task = bar.add_task(escape(title), total=total)
        yield advance

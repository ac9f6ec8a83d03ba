"""Progress on standard error: a bar in a terminal, and a line per tenth in logs and notebooks."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(title: str, total: int, shown: bool = True) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step."""
    if not shown:
        yield lambda: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        # No refresh thread, which would run during the timings.
        with Progress(console=Console(stderr=True), auto_refresh=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda: bar.update(task, advance=1, refresh=True)
    else:
        steps = iter(range(1, total + 1))

        def advance() -> None:
            done = next(steps, total)
            if done * 10 // total > (done - 1) * 10 // total:
                print(f"{title}: {done} of {total}", file=sys.stderr, flush=True)

        yield advance

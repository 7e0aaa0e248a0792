"""Shows the library's slow work as progress bars, if standard error is a terminal."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from snuggrad.core.activity import listening


@contextlib.contextmanager
def progress_bars(title: str) -> Iterator[None]:
    """A line with `title` moves throughout, and each task has a bar below it while it lasts."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TaskID, TimeElapsedColumn

    tasks: dict[str, TaskID] = {}
    lock = threading.Lock()  # weights load on a thread of their own

    def show(task: str, done: float, total: float) -> None:
        with lock:
            if done < total:
                if task not in tasks:
                    tasks[task] = bars.add_task(escape(task))
                bars.update(tasks[task], completed=done, total=total)
            elif task in tasks:
                bars.remove_task(tasks.pop(task))

    columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
    bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bars.add_task(escape(title), total=None)
    with bars, listening(show):
        yield


def stage(title: str) -> contextlib.AbstractContextManager[None]:
    """Like `progress_bars`, but a log gets the title as a line."""
    if not sys.stderr.isatty():
        print(title, file=sys.stderr, flush=True)
    return progress_bars(title)

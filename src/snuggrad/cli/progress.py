"""Shows the library's slow work as progress bars, if standard error is a terminal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from snuggrad.core.activity import listening


@contextlib.contextmanager
def progress_bars() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress

    bars = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)

    def show(task: str, done: float, total: float) -> None:
        bars.start()
        shown = bars.task_ids[0] if bars.task_ids else bars.add_task(task)
        bars.update(shown, description=task, completed=done, total=total)
        if done >= total:  # give the line back, since text or a download's own bar may follow
            bars.stop()
            bars.remove_task(shown)

    try:
        with listening(show):
            yield
    finally:
        bars.stop()

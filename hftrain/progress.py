"""Show how far a long series of replies has got."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from hftrain.console import IN_NOTEBOOK, console, is_main_process, log
from hftrain.notebook import NotebookBar

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def counting(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A function that adds to the count: a bar in a terminal or a notebook, and a line now and then anywhere else."""
    if IN_NOTEBOOK:
        shown = NotebookBar(total, title)
        yield lambda count: shown.update(shown.done + count)
        shown.stop()
        return
    live = console.is_terminal and is_main_process()
    columns = title, MofNCompleteColumn(), BarColumn(bar_width=20), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False)
    task, last_line = bar.add_task(title, total=total), time.monotonic()

    def advance(count: int) -> None:
        nonlocal last_line
        bar.advance(task, count)
        if not live and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            log.info("%s %d/%d", title, min(bar.tasks[0].completed, total), total)
            last_line = time.monotonic()

    with bar if live else nullcontext():
        yield advance

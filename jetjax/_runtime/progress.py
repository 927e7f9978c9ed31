"""Progress bars and log messages on stderr, shown when the `jetjax` logger's level is INFO."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("jetjax")
console = Console(stderr=True)

_LOG_INTERVAL_SECONDS = 20


class ProgressBar:
    """A progress bar on a terminal, or a periodic log message in a batch job."""

    def __init__(self, display: Progress, description: str | None, total: int | None) -> None:
        self._display = display
        self._task_id = display.add_task(description or "", total=total)
        self._last_log_time = time.monotonic()

    def advance(self, step_count: int) -> None:
        """Add `step_count` to the completed steps."""
        self._display.advance(self._task_id, step_count)
        task = self._display.tasks[0]
        now = time.monotonic()
        is_log_due = now > self._last_log_time + _LOG_INTERVAL_SECONDS
        if task.description and self._display.disable and is_log_due:
            total_suffix = f" of {task.total}" if task.total else ""
            log.info("%s: %d%s", task.description, task.completed, total_suffix)
            self._last_log_time = now

    def restart(self, description: str, completed: int = 0) -> None:
        """Reset the bar to `completed` steps, with a new `description`."""
        self._display.reset(self._task_id, description=description, completed=completed)


@contextmanager
def show_progress(description: str | None, total: int | None) -> Iterator[ProgressBar]:
    """Yield a bar of `total` steps, which is hidden if `description` is None.

    The bar is erased on exit, so that an error message is the only line left.
    """
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (description and console.is_terminal and log.isEnabledFor(logging.INFO)),
    ) as display:
        yield ProgressBar(display, description, total)


def track_progress[Item](items: Collection[Item], description: str) -> Iterator[Item]:
    """Yield `items`, showing a progress bar if there are several."""
    with show_progress(description if len(items) > 1 else None, len(items)) as bar:
        for item in items:
            yield item
            bar.advance(1)

"""Showing how far a long job is."""

import time
from collections.abc import Iterable, Iterator, Sized
from typing import Self, TypeVar

from rich import progress

from tenuto.runtime.messages import duration, printable, stderr, stdout

Item = TypeVar("Item")
LOG_SECONDS = 30  # between two lines about a long job, where there is no terminal for a bar


class ProgressBar:
    """Shows how far a long job is, within a `with` block and only on a terminal. `total` may be unknown."""

    def __init__(self, total: float | None, wanted: bool = True) -> None:
        console = stdout if stdout.is_terminal else stderr
        self.visible = wanted and console.is_terminal and not console.quiet
        text = progress.TextColumn("{task.description}", markup=False)
        columns = progress.BarColumn(20), progress.TaskProgressColumn(), progress.TimeRemainingColumn(), text
        self._bar = progress.Progress(
            *columns,
            console=console,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        if self.visible:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def update(self, done: float, text: str) -> None:
        if self.visible:
            self._bar.update(self._task, completed=done, description=printable(text, self._bar.console))


def counted(items: Iterable[Item], what: str) -> Iterator[Item]:
    """Yield the items under a progress bar. Without a terminal, print the count now and then."""
    total = len(items) if isinstance(items, Sized) else None
    start = logged = time.monotonic()
    with ProgressBar(total) as bar:
        for done, item in enumerate(items):
            bar.update(done, f"{what}: {done:,}")
            now = time.monotonic()
            if not bar.visible and now > logged + LOG_SECONDS:
                logged = now
                left = f", about {duration((now - start) * (total / done - 1))} left" if total and done else ""
                stderr.print(printable(f"{what}: {done:,} in {duration(now - start)}{left}", stderr))
            yield item

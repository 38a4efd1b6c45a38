"""Show the library's progress: bars on a terminal, plain lines anywhere else."""

import datetime
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TimeRemainingColumn

from grf_pipeline.feedback import reporting_to

SECONDS_BETWEEN_LINES = 5.0


class _Lines:
    def __init__(self) -> None:
        self._label, self._started, self._printed = "", 0.0, 0.0

    def __call__(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done == 0:
            if label != self._label:
                print(f"{label}…", file=sys.stderr, flush=True)
            self._label, self._started, self._printed = label, now, now
        elif done < total and now - self._printed >= SECONDS_BETWEEN_LINES:
            left = datetime.timedelta(seconds=round((now - self._started) * (total - done) / done))
            print(f"{label}: {done / total:.0%}, {left} left", file=sys.stderr, flush=True)
            self._printed = now


@contextmanager
def showing_progress() -> Iterator[None]:
    if not sys.stderr.isatty():
        with reporting_to(_Lines()):
            yield
        return
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bars: dict[str, TaskID] = {}
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:

        def update(label: str, done: int, total: int) -> None:
            if label not in bars:
                bars[label] = progress.add_task(label)
            progress.update(bars[label], completed=done, total=total)

        with reporting_to(update):
            yield

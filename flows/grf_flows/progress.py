"""Show the library's progress: bars on a terminal, plain lines anywhere else.

A report without a total is a message, or with work done a running count.
"""

import datetime
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TaskID, TextColumn

from grf_flows.secrecy import scrub
from grf_flows.terminal import filtered_output, unfiltered_stderr
from grf_pipeline.runtime.context import Listener

SECONDS_BETWEEN_LINES = 5.0


class _Lines:
    _label, _first_done, _printed = "", 0.0, 0.0

    def _print(self, line: str) -> None:
        print(scrub(line), file=sys.stderr, flush=True)
        self._printed = time.monotonic()

    def __call__(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done == 0 and label != self._label:
            self._label = label
            self._print(label + "…" * (total > 0))
        elif done == 1:  # the first task may include compilation, so the clock starts after it
            self._first_done = now
        elif done and done != total and now - self._printed >= SECONDS_BETWEEN_LINES:
            if not total:
                self._print(f"{label}: {done:,}")
            elif done > 2 or now - self._first_done > 1:
                left = round((now - self._first_done) * (total - done) / (done - 1))
                self._print(f"{label}: {done / total:.0%}, {datetime.timedelta(seconds=left)} left")


@contextmanager
def showing_progress() -> Iterator[Listener]:
    """A listener that draws on standard error for as long as the block lasts."""
    if not (terminal := unfiltered_stderr()).isatty():
        yield _Lines()
        return
    description = TextColumn("{task.description}", markup=False)
    columns = description, *Progress.get_default_columns()[1:]  # bar, percentage and time left
    bars: dict[str, TaskID] = {}
    with (
        Progress(*columns, console=Console(file=terminal), transient=True) as progress,
        filtered_output(),  # again, since the bars take over both streams
    ):

        def update(label: str, done: int, total: int) -> None:
            label = scrub(label)
            if not done and not total:
                progress.console.print(label, markup=False, highlight=False)
                return
            if label not in bars:
                bars[label] = progress.add_task(label, total=None)
            shown = label if total else f"{label}: {done:,}"
            progress.update(bars[label], completed=done, total=total or None, description=shown)

        yield update

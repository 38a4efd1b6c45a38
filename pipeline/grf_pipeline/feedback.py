"""What the library tells its caller while it works: warnings and progress.

Both go through context variables, so fits on different threads do not hear each other.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]  # a stage's label, tasks done, tasks in all

_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


class EstimationWarning(UserWarning):
    """The result stands, with a caveat."""


def warn(message: str) -> None:
    notes = _notes.get()
    if notes is None:
        warnings.warn(message, EstimationWarning, stacklevel=3)
    elif message not in notes:
        notes.append(message)


@contextmanager
def collecting(notes: list[str]) -> Iterator[None]:
    """Append warnings to `notes` instead of issuing them."""
    token = _notes.set(notes)
    try:
        yield
    finally:
        _notes.reset(token)


def report_progress(label: str, done: int, total: int) -> None:
    if listener := _listener.get():
        listener(label, done, total)


@contextmanager
def reporting_to(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(message: str) -> None:
    """Show a line to whoever is watching the progress."""
    report_progress(message, 0, 0)

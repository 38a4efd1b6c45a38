"""Filter all that the command prints, whether from us, a library's log or a traceback."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from grf_flows.secrecy import scrub
from grf_pipeline.runtime.redaction import escape_controls


class _Filtered(io.TextIOBase):
    """It does not claim to be a terminal, so libraries send it no colours."""

    def __init__(self, stream: Any, clean: Callable[[str], str]) -> None:
        self.unfiltered, self._clean = stream, clean

    def write(self, text: str) -> int:
        if not self.unfiltered.closed:  # a library's log handler may outlive the command
            self.unfiltered.write(self._clean(text))
        return len(text)

    def flush(self) -> None:
        if not self.unfiltered.closed:
            self.unfiltered.flush()

    def fileno(self) -> int:
        return self.unfiltered.fileno()


def unfiltered_stderr() -> Any:
    """The stream beneath the filter, for progress bars, which must move the cursor."""
    return getattr(sys.stderr, "unfiltered", sys.stderr)


@contextmanager
def filtered_output() -> Iterator[None]:
    """Escape control characters on both streams, and mask secrets in errors and logs.

    Standard output keeps its URLs, since `grf init` prints a config that must work.
    """
    with (
        redirect_stdout(_Filtered(sys.stdout, escape_controls)),
        redirect_stderr(_Filtered(sys.stderr, scrub)),
    ):
        yield

"""What a piece of work needs from its caller: where to run, what to keep and whom to tell."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from grf_pipeline.runtime.backend import Backend, Threads
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.checkpoints import Checkpoints
from grf_pipeline.runtime.errors import issue_warning

Result = TypeVar("Result")
Listener = Callable[[str, int, int], None]  # a stage's label, tasks done, tasks in all
FAN_IN = 4  # results that one task merges


@dataclass(frozen=True)
class Context:
    """By default, work runs on this thread, keeps nothing and issues Python's warnings."""

    backend: Backend = field(default_factory=lambda: Threads(1))
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    warnings: list[Caution] | None = None  # if given, it collects them, each once
    listener: Listener | None = None
    threads: int = 1  # of this process, for work on tables that are not worth sending away

    def __reduce__(self) -> tuple[Any, ...]:
        """Whatever holds one may travel to a task, where work runs on the task's own thread."""
        return Context, ()

    def warn(self, message: Caution) -> None:
        if self.warnings is None:
            issue_warning(message)
        elif message not in self.warnings:
            self.warnings.append(message)

    def quiet(self) -> "Context":
        """The same, except that warnings are dropped."""
        return replace(self, warnings=[])

    def silent(self) -> "Context":
        """The same, except that no progress shows."""
        return replace(self, listener=None)

    def report(self, label: str, done: int = 0, total: int = 0) -> None:
        """Show progress. A label alone is a message."""
        if self.listener and label:
            self.listener(label, done, total)

    def map(
        self, function: Callable[..., Result], items: Sequence[Any], *common: Any, label: str = ""
    ) -> Iterator[Result]:
        """`Backend.map`, with progress. A brief step has no `label`, and shows none."""
        return self._reporting(self.backend.map(function, items, *common), len(items), label)

    def store(
        self, function: Callable[..., Any], items: Sequence[Any], *common: Any, label: str = ""
    ) -> list[Any]:
        """`Backend.store`, with progress."""
        return list(
            self._reporting(self.backend.store(function, items, *common), len(items), label)
        )

    def reduce(self, merge: Callable[[list[Any]], Result], stored: list[Any]) -> Result:
        """Merge stored results in a tree whose shape depends on their number alone."""
        while len(stored) > FAN_IN:
            groups = [stored[start : start + FAN_IN] for start in range(0, len(stored), FAN_IN)]
            stored = self.store(merge, groups)
        (total,) = self.map(merge, [stored])
        return total

    def _reporting(
        self, results: Generator[Result, None, None], total: int, label: str
    ) -> Iterator[Result]:
        self.report(label, 0, total)
        with closing(results):
            for done, result in enumerate(results, 1):
                self.report(label, done, total)
                yield result

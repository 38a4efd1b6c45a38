"""Where tasks run: on threads of this process or, through cluster.py, on Dask.

A task is a pure function of its arguments and results come back in order, so the back end can
change the time that a job takes but not one bit of its result.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import joblib

from grf_pipeline.runtime.buffers import Buffers
from grf_pipeline.runtime.errors import InputError

Result = TypeVar("Result")
Submit = Callable[[Any], Any]  # an item to its future

TASKS_AHEAD = 4  # per worker: enough to keep it busy, few enough to bound unread results


def lazy_property(make: Callable[[Any], Result]) -> "cached_property[Result]":
    """A cached property without the lock that Python 3.11 shares among all instances."""
    made = cached_property(make)
    vars(made)["lock"] = nullcontext()
    return made


class Shared:
    """Marks an immutable object that many tasks read. It travels to a cluster only once."""


class Scratch(Shared):
    """Memory that the tasks of one `map` hand on to each other, within each process."""

    def __init__(self) -> None:
        self.idle: list[Buffers] = []

    @contextmanager
    def borrow(self) -> Iterator[Buffers]:
        try:
            buffers = self.idle.pop()
        except IndexError:
            buffers = Buffers()
        yield buffers
        self.idle.append(buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, ()


class Backend(ABC):
    @property
    @abstractmethod
    def workers(self) -> int:
        """How many tasks can run at once."""

    @abstractmethod
    @contextmanager
    def _submitter(self, function: Callable[..., Any], common: Sequence[Any]) -> Iterator[Submit]:
        """Open a batch of tasks."""

    def _collect(self, future: Any) -> Any:
        return future.result()

    def _cancel(self, futures: Iterable[Any]) -> None:
        for future in futures:
            future.cancel()

    def keep(self, function: Callable[..., Any], items: Sequence[Any], *common: Any) -> list[Any]:
        """Like `map`, for results that only later tasks read. A cluster does not send them back."""
        return list(self.map(function, items, *common))

    def map(
        self, function: Callable[..., Result], items: Sequence[Any], *common: Any
    ) -> Generator[Result, None, None]:
        """Yield function(item, *common) for each item, in order.

        Arguments that are `Shared`, or lists of such, are not sent again with each task.
        """
        try:
            yield from self._results(function, items, common)
        finally:
            # Reference cycles in Dask would keep this memory until a full collection.
            for argument in common:
                if isinstance(argument, Scratch):
                    argument.idle.clear()

    def _results(
        self, function: Callable[..., Result], items: Sequence[Any], common: Sequence[Any]
    ) -> Generator[Result, None, None]:
        pending: deque[Any] = deque()
        with self._submitter(function, common) as submit:
            try:
                for done in range(len(items)):
                    ahead = min(len(items), done + TASKS_AHEAD * self.workers)
                    pending.extend(submit(items[i]) for i in range(done + len(pending), ahead))
                    result = self._collect(pending[0])
                    pending.popleft()
                    yield result
            finally:
                self._cancel(pending)


class Threads(Backend):
    workers = 1

    def __init__(self, workers: int) -> None:
        self.workers = workers

    def _results(
        self, function: Callable[..., Result], items: Sequence[Any], common: Sequence[Any]
    ) -> Generator[Result, None, None]:
        if min(self.workers, len(items)) > 1:
            return super()._results(function, items, common)
        # Starting a thread would cost more than a small fit's task.
        return (function(item, *common) for item in items)

    @contextmanager
    def _submitter(self, function: Callable[..., Any], common: Sequence[Any]) -> Iterator[Submit]:
        with ThreadPoolExecutor(self.workers, thread_name_prefix="grf") as pool:
            yield lambda item: pool.submit(function, item, *common)


def count_threads(n_jobs: int | None) -> int:
    """As in scikit-learn, −1 means all cores and −2 all but one. None means all, too."""
    if n_jobs == 0:
        raise InputError("n_jobs = 0 is not valid: give a number of threads, or -1 for all.")
    jobs = n_jobs or -1
    return jobs if jobs > 0 else max(1, joblib.cpu_count() + 1 + jobs)

"""Where tasks run: on threads of this process or, through cluster.py, on Dask.

A task is a pure function of its arguments and results come back in order, so the back end can
change the time that a job takes but not one bit of its result.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import joblib

from grf_pipeline.runtime.buffers import Buffers
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.mapping import to_disk

Result = TypeVar("Result")
Submit = Callable[[Any], Any]  # an item to its future

TASKS_AHEAD = 4  # per worker: enough to keep it busy, few enough to bound unread results

WORTH_A_FILE = 500_000  # bytes


class Batch(NamedTuple):
    """So many tasks, each function(item, *common)."""

    function: Callable[..., Any]
    common: Sequence[Any]
    size: float


def lazy_property(make: Callable[[Any], Result]) -> "cached_property[Result]":
    """A cached property without the lock that Python 3.11 shares among all instances."""
    made = cached_property(make)
    vars(made)["lock"] = nullcontext()
    return made


class Shared:
    """Marks an immutable object that many tasks read. It travels to a cluster only once."""


class Carried(Shared):
    """Any value, as one that many tasks read."""

    def __init__(self, value: Any) -> None:
        self.value = value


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


def itself(value: Any) -> Any:
    """The task that only moves its item to where tasks run."""
    return value


def is_worth_a_file(result: Any) -> bool:
    from dask.sizeof import sizeof

    return bool(sizeof(result) > WORTH_A_FILE)


def _set_aside(item: Any, function: Callable[..., Any], *common: Any) -> Any:
    result = function(item, *common)
    return to_disk(result) if is_worth_a_file(result) else result


class Backend(ABC):
    @property
    @abstractmethod
    def workers(self) -> int:
        """How many tasks can run at once."""

    @abstractmethod
    @contextmanager
    def _submitter(self, batch: Batch) -> Iterator[Submit]:
        """Open a batch of tasks."""

    def _collect(self, future: Any) -> Any:
        return future.result()

    def _cancel(self, futures: Iterable[Any]) -> None:
        for future in futures:
            future.cancel()

    def keep(self, function: Callable[..., Any], items: Sequence[Any], *common: Any) -> list[Any]:
        """Like `map`, for results that only later tasks read. A cluster does not send them back."""
        return list(self.map(function, items, *common))

    def store(
        self, function: Callable[..., Any], items: Iterable[Any], *common: Any
    ) -> Generator[Any, None, None]:
        """Like `map`, for results that together may exceed memory. Only tasks may open them."""
        return self.map(_set_aside, items, function, *common)

    def compute(self, delayed: list[Any]) -> list[Any]:
        """`store`, for the results of Dask's own graphs."""
        import dask

        kept = [dask.delayed(_set_aside)(own, itself) for own in delayed]
        return list(dask.compute(*kept, scheduler="threads", num_workers=self.workers))

    def everywhere(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """The result in each process that runs tasks just now."""
        return [function(*arguments)]

    def map(
        self, function: Callable[..., Result], items: Iterable[Any], *common: Any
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
        self, function: Callable[..., Result], items: Iterable[Any], common: Sequence[Any]
    ) -> Generator[Result, None, None]:
        return self._in_order(function, items, common, self._collect)

    def _in_order(
        self,
        function: Callable[..., Any],
        items: Iterable[Any],
        common: Sequence[Any],
        finish: Callable[[Any], Any],
    ) -> Generator[Any, None, None]:
        pending, remaining = deque[Any](), iter(items)
        count = len(items) if isinstance(items, Sized) else math.inf
        with self._submitter(Batch(function, common, count)) as submit:
            try:
                while True:
                    room = max(0, TASKS_AHEAD * self.workers - len(pending))
                    pending.extend(map(submit, itertools.islice(remaining, room)))
                    if not pending:
                        return
                    result = finish(pending[0])
                    pending.popleft()
                    yield result
            finally:
                self._cancel(pending)


class Threads(Backend):
    workers = 1

    def __init__(self, workers: int) -> None:
        self.workers = workers

    def _results(
        self, function: Callable[..., Result], items: Iterable[Any], common: Sequence[Any]
    ) -> Generator[Result, None, None]:
        if self.workers > 1 and not (isinstance(items, Sized) and len(items) < 2):
            return super()._results(function, items, common)
        # Starting a thread would cost more than a small fit's task.
        return (function(item, *common) for item in items)

    @contextmanager
    def _submitter(self, batch: Batch) -> Iterator[Submit]:
        with ThreadPoolExecutor(self.workers, thread_name_prefix="grf") as pool:
            yield lambda item: pool.submit(batch.function, item, *batch.common)


def count_threads(n_jobs: int | None) -> int:
    """As in scikit-learn, −1 means all cores and −2 all but one. None means all, too."""
    if n_jobs == 0:
        raise InputError("n_jobs = 0 is not valid: give a number of threads, or -1 for all.")
    jobs = n_jobs or -1
    return jobs if jobs > 0 else max(1, joblib.cpu_count() + 1 + jobs)

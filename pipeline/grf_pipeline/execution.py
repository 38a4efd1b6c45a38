"""Where tasks run: on threads of this process, or on a Dask cluster.

A task is a pure function of its arguments and results come back in order, so the back end can
change the time that a job takes but not one bit of its result.
"""

import warnings
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import joblib

from grf_pipeline.feedback import report_progress

Result = TypeVar("Result")
Submit = Callable[[Any], Any]  # an item to its future

TASKS_AHEAD = 4  # per worker: enough to keep it busy, few enough to bound unread results


class Shared:
    """Marks an immutable object that many tasks read. It travels to a cluster only once."""


class Backend(ABC):
    workers: int

    @abstractmethod
    @contextmanager
    def _submitter(self, function: Callable[..., Any], common: Sequence[Any]) -> Iterator[Submit]:
        """Open a batch of tasks."""

    def _collect(self, future: Any) -> Any:
        return future.result()

    def map(
        self, label: str, function: Callable[..., Result], items: Sequence[Any], *common: Any
    ) -> Iterator[Result]:
        """Yield function(item, *common) for each item, in order.

        Arguments that are `Shared`, or lists of such, are not sent again with each task.
        A brief step has no `label`, and shows no progress.
        """
        pending: deque[Any] = deque()
        report = report_progress if label else lambda *_: None
        report(label, 0, len(items))
        with self._submitter(function, common) as submit:
            try:
                for done in range(len(items)):
                    ahead = min(len(items), done + TASKS_AHEAD * self.workers)
                    pending.extend(submit(items[i]) for i in range(done + len(pending), ahead))
                    result = self._collect(pending[0])
                    pending.popleft()
                    report(label, done + 1, len(items))
                    yield result
            finally:
                for future in pending:
                    future.cancel()


class Threads(Backend):
    def __init__(self, workers: int) -> None:
        self.workers = workers

    @contextmanager
    def _submitter(self, function: Callable[..., Any], common: Sequence[Any]) -> Iterator[Submit]:
        with ThreadPoolExecutor(self.workers, thread_name_prefix="grf") as pool:
            yield lambda item: pool.submit(function, item, *common)


# The cluster's copy of each shared object. It is released when the object is.
_copies: weakref.WeakKeyDictionary[Shared, Any] = weakref.WeakKeyDictionary()


def _hold(value: Shared) -> Shared:
    return value


class Cluster(Backend):
    def __init__(self, client: Any) -> None:
        self.client = client
        self.workers = max(1, sum(client.nthreads().values()))

    def _remote(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._remote(element) for element in value]
        if not isinstance(value, Shared):
            return value
        copy = _copies.get(value)
        if copy is None or copy.client is not self.client or copy.cancelled():
            # Unlike scattered data, a task's result is rebuilt when its workers are lost.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                copy = _copies[value] = self.client.submit(_hold, value, pure=False)
        return copy

    @contextmanager
    def _submitter(self, function: Callable[..., Any], common: Sequence[Any]) -> Iterator[Submit]:
        remote = self._remote(list(common))
        yield lambda item: self.client.submit(function, self._remote(item), *remote, pure=False)

    def _collect(self, future: Any) -> Any:
        result = future.result()
        if isinstance(result, Shared):
            _copies[result] = future
        return result


def count_threads(n_jobs: int | None) -> int:
    """As in scikit-learn, −1 means all cores and −2 all but one. None means all, too."""
    jobs = n_jobs or -1
    return jobs if jobs > 0 else max(1, joblib.cpu_count() + 1 + jobs)


def choose_backend(n_jobs: int | None, client: Any) -> Backend:
    return Threads(count_threads(n_jobs)) if client is None else Cluster(client)

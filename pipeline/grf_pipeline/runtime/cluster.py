"""The Dask back end."""

import functools
import time
import uuid
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from grf_pipeline.runtime.backend import (
    Backend,
    Batch,
    Shared,
    Submit,
    Threads,
    count_threads,
    is_worth_a_file,
    itself,
)
from grf_pipeline.runtime.errors import ClusterError
from grf_pipeline.runtime.parking import Parked, opened
from grf_pipeline.runtime.spill import allowance
from grf_pipeline.runtime.version import code_version, mismatch, rounding, rounds_otherwise

RECOUNT = 0.5  # seconds after which the workers are counted again
WORKER_SHARE = 0.2  # of a worker's memory limit, for trees and leaf means that are not spilled
WORTH_WAITING = 3  # tasks per thread, for a worker that has the data
PATIENCE = 600.0  # seconds without any worker; a job queue can be slow to start them


def _guarded(
    version: str, usual_rounding: str | None, function: Callable[..., Any], *arguments: Any
) -> Any:
    """Every task checks its worker, since workers may join at any time."""
    from distributed import get_worker

    worker = get_worker()
    if version != code_version():
        raise mismatch(f"Worker {worker.name}", code_version(), version)
    if usual_rounding not in (None, rounding()):
        raise rounds_otherwise(worker.name)
    # Only the worker knows its limit in time: it may have joined after this task was sent.
    allowance.limit = max(allowance.limit, WORKER_SHARE * (worker.memory_manager.memory_limit or 0))
    return function(*map(opened, arguments))


def _park(item: Any, function: Callable[..., Any], *common: Any) -> Any:
    result = function(item, *common)
    return Parked.of(result) if is_worth_a_file(result) else result


def _task_key(function: Callable[..., Any]) -> str:
    """Dask groups tasks by the part before the hyphen."""
    return f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"


# The cluster's copy of each shared object. It is released when the object is.
_copies: weakref.WeakKeyDictionary[Shared, Any] = weakref.WeakKeyDictionary()
_homes: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()  # by future


class Cluster(Backend):
    """Tasks run on a Dask client's workers. It waits `patience` seconds while there are none."""

    def __init__(self, client: Any, patience: float = PATIENCE) -> None:
        self.client, self._patience, self._last_had_workers = client, patience, time.monotonic()
        self._assigned: dict[Any, str | None] = {}
        self._rounding: Any = None  # a future: that of the first worker to run a task
        self._count_workers()

    def _require_open(self) -> None:
        if self.client.status != "running":
            raise ClusterError(
                "The Dask client is closed, or has lost its scheduler. Give an open one, or "
                "set client=None to use this machine's threads."
            )

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Dask reports a closed client by a different error from each of its methods."""
        self._require_open()
        try:
            yield
        except Exception:
            self._require_open()
            raise

    def _count_workers(self) -> None:
        with self._connected():
            self._threads, self._last_counted = self.client.nthreads(), time.monotonic()

    def _current_threads(self) -> dict[str, int]:
        """By worker. They come and go."""
        if time.monotonic() - self._last_counted >= RECOUNT:
            self._count_workers()
        return self._threads

    @property
    def workers(self) -> int:
        return max(1, sum(self._current_threads().values()))

    def _require_workers(self) -> None:
        if self._current_threads():
            self._last_had_workers = self._last_counted
        elif self._last_counted - self._last_had_workers > self._patience:
            raise ClusterError(
                f"The cluster at {self.client.scheduler.address} has had no workers for "
                f"{self._patience:g} s. Start some and run again, or raise dask.timeout."
            )

    def _remote(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._remote(element) for element in value]
        if not isinstance(value, Shared):
            return value
        copy = _copies.get(value)
        if copy is None or copy.client is not self.client or copy.cancelled():
            # Unlike scattered data, a task's result is rebuilt when its workers are lost.
            copy = _copies[value] = self._submit(itself, value)
        return copy

    def _idlest(self, home: str | None, sent: Counter[Any], size: float) -> str | None:
        """Dask would queue every task where the data are, and idle workers steal only slowly.

        The `home` of a task's own data is worth a short wait, until a worker has been `sent` its
        share of a batch of this `size`. Partitions then lie evenly, and later passes end together.
        """
        self._assigned = {future: at for future, at in self._assigned.items() if not future.done()}
        load, share = Counter(self._assigned.values()), size / max(1, sum(self._threads.values()))

        def wait(at: str) -> float:
            has_enough = home is not None and sent[at] >= share * self._threads[at]
            preference = -1 if has_enough else at == home
            return load[at] / self._threads[at] - WORTH_WAITING * preference

        return min(self._threads, key=wait, default=None)

    def _home(self, item: Any) -> str | None:
        """Where the first stored result in an item was sent to be made."""
        from distributed import Future

        while isinstance(item, list) and item:
            item = item[0]
        return _homes.get(item) if isinstance(item, Future) else None

    def _submit(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        key = _task_key(function)
        with self._connected(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            submit = functools.partial(self.client.submit, _guarded, code_version())
            if self._rounding is None or self._rounding.status in ("error", "cancelled"):
                self._rounding = submit(None, rounding, key=_task_key(rounding))
            return submit(self._rounding, function, *arguments, key=key, **options)

    @contextmanager
    def _submitter(self, batch: Batch) -> Iterator[Submit]:
        remote, self._last_had_workers = self._remote(list(batch.common)), time.monotonic()
        sent = Counter[Any]()

        def submit(item: Any) -> Any:
            worker = self._idlest(self._home(item), sent, batch.size)
            sent[worker] += 1
            options = {"workers": [worker], "allow_other_workers": True} if worker else {}
            future = self._submit(batch.function, self._remote(item), *remote, **options)
            self._assigned[future] = _homes[future] = worker
            return future

        try:
            yield submit
        finally:
            self._assigned = {}

    def keep(self, function: Callable[..., Any], items: Sequence[Any], *common: Any) -> list[Any]:
        remote = self._remote(list(common))
        return [self._submit(function, self._remote(item), *remote) for item in items]

    def store(
        self, function: Callable[..., Any], items: Iterable[Any], *common: Any
    ) -> Generator[Any, None, None]:
        """They wait on the workers' disks. Dask makes lost ones again."""
        return self._in_order(_park, items, (function, *common), self._settle)

    def compute(self, delayed: list[Any]) -> list[Any]:
        import dask

        with self._connected():
            parked = [dask.delayed(_park)(own, itself) for own in delayed]
            futures = list(map(self._settle, self.client.compute(parked)))
            places = self.client.who_has(futures)
        _homes.update({future: next(iter(places[future.key]), None) for future in futures})
        return futures

    def everywhere(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        while not self._current_threads():
            self._require_workers()
            time.sleep(RECOUNT)
        with self._connected():
            replies = self.client.run(function, *arguments, on_error="return")
        return [reply for reply in replies.values() if not isinstance(reply, OSError)]  # lost ones

    def _settle(self, future: Any) -> Any:
        self._wait(future, fetch=False)
        return future

    def _cancel(self, futures: Iterable[Any]) -> None:
        if futures and self.client.status == "running":
            self.client.cancel(list(futures))

    def _wait(self, future: Any, fetch: bool = True) -> Any:
        from distributed import CancelledError, KilledWorker

        try:
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(timeout=RECOUNT)
                self._require_workers()
            return future.result() if fetch or future.status != "finished" else None
        except KilledWorker as error:
            raise ClusterError(
                f"Several workers died during one task, the last at {error.last_worker.address}. "
                "They may lack memory: give each more, or fewer threads, and run again."
            ) from error
        except CancelledError as error:
            self._require_open()
            raise ClusterError("The scheduler was lost, or cancelled a task. Run again.") from error

    def _collect(self, future: Any) -> Any:
        result = self._wait(future)
        if isinstance(result, Shared):
            _copies[result] = future
        return result


_calls: dict[str, Any] = {}  # by task key: a call, and then its result


def _call(key: str) -> None:
    if call := _calls.get(key):
        call.result = call()


class InProcessCluster(Cluster):
    """Its workers are threads of this process, so tasks carry only keys and nothing is copied."""

    keep, store, everywhere = Backend.keep, Backend.store, Backend.everywhere

    def compute(self, delayed: list[Any]) -> list[Any]:
        return opened(self.client.gather(super().compute(delayed)))

    @contextmanager
    def _submitter(self, batch: Batch) -> Iterator[Submit]:
        keys = []

        def submit(item: Any) -> Any:
            keys.append(key := _task_key(batch.function))
            _calls[key] = functools.partial(batch.function, item, *batch.common)
            with self._connected():
                return self.client.submit(functools.partial(_call, key), key=key)

        try:
            yield submit
        finally:
            for key in keys:
                _calls.pop(key, None)

    def _collect(self, future: Any) -> Any:
        self._wait(future)
        return _calls.pop(future.key).result


def default_client() -> Any:
    """That on which Dask would compute a collection, if any."""
    from distributed import Client

    with suppress(ValueError):
        return Client.current()
    return None


def choose_backend(n_jobs: int | None, client: Any, patience: float = PATIENCE) -> Backend:
    """This process's threads if there is no client, and otherwise the client's cluster."""
    if client is None:
        return Threads(count_threads(n_jobs))
    in_process = getattr(client.cluster, "processes", True) is False
    return (InProcessCluster if in_process else Cluster)(client, patience)

"""The Dask client of a job: an existing cluster, one of a named class, or one on loopback."""

import logging
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask.config
from distributed import Client, LocalCluster

from grf_flows.config import DaskSection
from grf_pipeline.backends.base import count_threads
from grf_pipeline.backends.cluster import patience
from grf_pipeline.errors import ClusterError, InputError
from grf_pipeline.version import code_version, mismatch

LOOPBACK = "127.0.0.1"
_REPORT_VERSION = "__import__('grf_pipeline.version').version.code_version()"
_LOCAL_CONFIG = {
    "distributed.worker.profile.enabled": False,
    # Dask always opens HTTP ports, which TLS does not cover. They would show logs and call stacks.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


def _local_cluster(n_jobs: int | None, processes: bool, stack: ExitStack) -> Any:
    # The kernels release the GIL, so threads of this process need no second import or compilation.
    cores = count_threads(n_jobs)
    stack.enter_context(dask.config.set(_LOCAL_CONFIG))
    cluster = LocalCluster(
        n_workers=cores if processes else 1,
        threads_per_worker=1 if processes else cores,
        processes=processes,
        memory_limit=0,
        host=LOOPBACK,
        protocol="tls://",
        security=True,  # temporary credentials, or any local user could submit code
        dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )
    return stack.enter_context(cluster)


def _named_cluster(name: str, settings: DaskSection, stack: ExitStack) -> Any:
    try:
        cluster = stack.enter_context(pkgutil.resolve_name(name)(**settings.options))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"dask.cluster = {name!r} cannot be started: {error}") from error
    if settings.workers:
        cluster.scale(settings.workers)
    return cluster


def _check_versions(client: Client) -> None:
    """By a built-in function, which a process that lacks our code can still unpickle."""

    def version(found: Any) -> Any:
        return found if isinstance(found, str) else f"no usable grf-pipeline ({found})"

    try:
        client.run_on_scheduler(eval, _REPORT_VERSION, {})
    except (ImportError, AttributeError) as error:
        raise mismatch("The scheduler", version(error), code_version()) from error
    workers = client.scheduler_info(n_workers=-1)["workers"]
    for address, found in client.run(eval, _REPORT_VERSION, {}, on_error="return").items():
        if found != code_version() and not isinstance(found, OSError):  # a lost one is no matter
            name = workers.get(address, {}).get("name", address)
            raise mismatch(f"Worker {name}", version(found), code_version())


@contextmanager
def _keeping_copies(client: Client) -> Iterator[None]:
    """Dask's memory manager drops idle copies, which would send the data again at each stage."""
    running = client.amm.running()
    client.amm.stop()
    try:
        yield
    finally:
        if running and client.status == "running":
            with suppress(OSError):
                client.amm.start()


@contextmanager
def dask_client(
    settings: DaskSection, n_jobs: int | None = None, processes: bool = False
) -> Iterator[Client]:
    with ExitStack() as stack:
        stack.callback(patience.reset, patience.set(settings.timeout))
        if settings.cluster:
            target = _named_cluster(settings.cluster, settings, stack)
        else:
            target = settings.address or _local_cluster(n_jobs, processes, stack)
        try:
            options = {"set_as_default": False, "timeout": min(settings.timeout, 30)}
            client = stack.enter_context(Client(target, **options))
        except OSError as error:
            raise ClusterError(f"No Dask scheduler answers at {target}: {error}") from error
        except (ValueError, RuntimeError, TypeError) as error:
            raise InputError(f"dask.address = {target!r} cannot be used: {error}") from error
        if not settings.local:
            _check_versions(client)
            stack.enter_context(_keeping_copies(client))
        yield client

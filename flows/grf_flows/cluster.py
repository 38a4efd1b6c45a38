"""The Dask client of a job: an existing cluster, one of a named class, or one on loopback."""

import logging
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask.config
from distributed import Client, LocalCluster

from grf_flows.config import DaskSection
from grf_pipeline.runtime.backend import count_threads
from grf_pipeline.runtime.errors import ClusterError, InputError
from grf_pipeline.runtime.version import code_version, mismatch

LOOPBACK = "127.0.0.1"
_REPORT_VERSION = "__import__('grf_pipeline.runtime.version').runtime.version.code_version()"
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
    """Refuse a scheduler or a worker whose code differs from ours."""

    def version(reply: Any) -> str:
        return reply if isinstance(reply, str) else f"no usable grf-pipeline ({reply})"

    # `get_versions` knows no source hash, and only a built-in unpickles without our code or Python.
    try:
        client.run_on_scheduler(eval, _REPORT_VERSION, {})
    except (ImportError, AttributeError) as error:
        raise mismatch("The scheduler", version(error), code_version()) from error
    workers = client.scheduler_info(n_workers=-1)["workers"]
    for address, reply in client.run(eval, _REPORT_VERSION, {}, on_error="return").items():
        if reply != code_version() and not isinstance(reply, OSError):  # a lost one is no matter
            name = workers.get(address, {}).get("name", address)
            raise mismatch(f"Worker {name}", version(reply), code_version())


def _resume_memory_manager(client: Client) -> None:
    if client.status == "running":
        with suppress(OSError):
            client.amm.start()


@contextmanager
def dask_client(
    settings: DaskSection, n_jobs: int | None = None, processes: bool = False
) -> Iterator[Client]:
    """Open a client. `n_jobs` and `processes` shape the cluster only if it is a local one."""
    with ExitStack() as stack:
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
            if client.amm.running():  # it drops idle copies, so each stage would send them again
                client.amm.stop()
                stack.callback(_resume_memory_manager, client)
        yield client

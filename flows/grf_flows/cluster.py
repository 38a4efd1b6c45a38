"""The Dask client of a job: an existing cluster, or one on this machine's loopback."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import dask.config
from distributed import Client, LocalCluster

from grf_pipeline.errors import InputError
from grf_pipeline.execution import count_threads

LOOPBACK = "127.0.0.1"


@contextmanager
def dask_client(
    address: str | None, n_jobs: int | None = None, processes: bool = False
) -> Iterator[Client]:
    if address:
        try:
            client = Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
        with client:
            yield client
        return
    cores = count_threads(n_jobs)
    # The kernels release the GIL, so threads of this process need no second import or compilation.
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        LocalCluster(
            n_workers=cores if processes else 1,
            threads_per_worker=1 if processes else cores,
            processes=processes,
            memory_limit=0,
            host=LOOPBACK,
            protocol="tcp://",
            dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client

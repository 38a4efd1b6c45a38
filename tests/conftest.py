import os
import tempfile

import pytest
from hypothesis import HealthCheck, Phase, settings

# Before Numba and Prefect are imported: check every index, and leave the user's Prefect alone.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
_prefect_home = tempfile.TemporaryDirectory(prefix="grf-prefect-")
os.environ["PREFECT_HOME"] = _prefect_home.name
os.environ.pop("PREFECT_API_URL", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def client():
    """Two worker processes on loopback."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
        Client(cluster, set_as_default=False) as connected,
    ):
        yield connected


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::grf_pipeline.EstimationWarning")
    # An index out of bounds in a compiled callback is printed, not raised.
    config.addinivalue_line("filterwarnings", "error::pytest.PytestUnraisableExceptionWarning")

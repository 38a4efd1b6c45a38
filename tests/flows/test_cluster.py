"""A `dask scheduler` and `dask worker` processes, over TLS, in folders of their client."""

import shutil
from collections import Counter
from pathlib import Path

import dask.config
import httpx
import pytest
from distributed import Client, Security

import grf_pipeline
from grf_flows.cluster import dask_client
from grf_flows.config import DaskSection
from grf_flows.run import prepare
from outputs import same_output
from processes import BIN, LOOPBACK, Processes, eventually, free_ports, kill

CONFIG, OUT = "conf/quickstart.toml", Path("runs/quickstart")
SETTINGS = {"forest__n_estimators": 1500, "analysis": "{}", "forest__adaptive": "false"}
PRIVATE = "--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"


class Cluster(Processes):
    def __init__(self, folder, variables):
        super().__init__(folder, variables)
        self.address = f"tls://{LOOPBACK}:{(port := free_ports(1)[0])}"
        self.start(BIN / "dask", "scheduler", "--protocol", "tls", "--port", port, *PRIVATE)
        self.client = self.enter_context(Client(self.address, set_as_default=False, timeout=60))

    def names(self):
        return {worker["name"] for worker in self.client.scheduler_info(-1)["workers"].values()}

    def add_worker(self, name, wait=True, **variables):
        options = "--name", name, "--nthreads", 1, "--no-nanny", "--protocol", "tls", *PRIVATE
        worker = self.start(BIN / "dask", "worker", self.address, *options, **variables)
        eventually(lambda: not wait or name in self.names())
        return worker


@pytest.fixture
def cluster(tmp_path_factory):
    folder, security = tmp_path_factory.mktemp("cluster"), Security.temporary()
    (folder / "cert").write_text(security.tls_ca_file)
    (folder / "key").write_text(security.tls_client_key)
    tls = {"tls.ca-file": str(folder / "cert"), "require-encryption": True}
    for role in ("scheduler", "worker", "client"):
        tls |= {f"tls.{role}.{part}": str(folder / part) for part in ("cert", "key")}
    tls = {f"distributed.comm.{key}": value for key, value in tls.items()}
    variables = {
        f"DASK_{key.upper().replace('.', '__').replace('-', '_')}": str(value)
        for key, value in tls.items()
    }
    with dask.config.set(tls), Cluster(folder, variables) as running:
        yield running


def run_with(cluster, label, done, event):
    """Call `event` once, when this many tasks of the stage `label` are done."""
    settings = SETTINGS | {"dask__address": cluster.address}
    events = {(label, done): event}
    job = prepare(CONFIG, [f"{key.replace('__', '.')}={value}" for key, value in settings.items()])
    job.execute(lambda *now: events.pop(now[:2], lambda: None)())
    assert not events
    same_output(OUT, "calm")


@pytest.fixture
def calm(grf):
    grf("run", CONFIG, output__path="../calm", **SETTINGS)


def test_workers_may_come_late_and_die(calm, cluster):
    first, workers = cluster.add_worker("first"), []
    run_with(
        cluster, "Growing the outcome forest", 1, lambda: workers.append(cluster.add_worker("late"))
    )
    activity = cluster.client.run(
        lambda dask_worker: (
            dask_worker.state.executed_count,
            Counter(key for entry in dask_worker.transfer_incoming_log for key in entry["keys"]),
        )
    )
    for executed, arrivals in activity.values():
        assert executed > 0
        assert {count for key, count in arrivals.items() if key.startswith("hold")} <= {1}

    shutil.rmtree(OUT)
    run_with(cluster, "Growing the main forest", 3, lambda: kill(first))

    shutil.rmtree(OUT)
    run_with(
        cluster,
        "Growing the main forest",
        9,
        lambda: (kill(workers[0]), cluster.add_worker("new", False)),
    )
    assert cluster.names() == {"new"}


@pytest.mark.parametrize(
    "command",
    [
        ("study", "conf/studies/least_squares.toml", "--set=replications=1"),
        ("run", CONFIG),
    ],
    ids=["study", "run"],
)
def test_a_cluster_without_workers_is_named(grf, cluster, command):
    status, printed = grf(*command, dask__address=cluster.address, dask__timeout=2)
    assert (status, "has had no workers for 2 s" in printed) == (1, True), printed


def test_a_worker_with_other_code_is_named(grf, cluster, tmp_path):
    copy = shutil.copytree(Path(grf_pipeline.__file__).parent, tmp_path / "other/grf_pipeline")
    (copy / "patch.py").write_text("# another version")
    with pytest.raises(Exception, match="Worker stale has grf-pipeline source"):
        run_with(
            cluster,
            "Growing the outcome forest",
            0,
            lambda: cluster.add_worker("stale", PYTHONPATH=str(copy.parent)),
        )
    status, printed = grf("run", CONFIG, dask__address=cluster.address, **SETTINGS)
    assert (status, printed.startswith("Error: Worker stale has")) == (1, True), printed


@pytest.mark.parametrize("processes", [False, True])
def test_the_default_cluster_serves_only_its_own_client(processes):
    encrypted = dask.config.set({"distributed.comm.require-encryption": True})
    with encrypted, dask_client(DaskSection(), 1, processes) as client:
        assert client.submit(abs, -42).result() == 42
        (worker,) = client.scheduler_info()["workers"].values()
        assert all(client.run(lambda dask_worker: dask_worker.security.require_encryption).values())
        with pytest.raises(OSError, match=r"(?i)certificate|timed out"):
            Client(client.scheduler.address, security=Security.temporary(), timeout=0.5)
        for node, page in ((client.scheduler_info(), "info/main/logs.html"), (worker, "health")):
            url = f"http://{LOOPBACK}:{node['services']['dashboard']}/{page}"
            assert httpx.get(url, trust_env=False).status_code == 404


def test_a_plain_address_is_refused_where_encryption_is_required(grf, client):
    with dask.config.set({"distributed.comm.require-encryption": True}):
        status, printed = grf("run", CONFIG, dask__address=client.scheduler.address, **SETTINGS)
    assert (status, "encryption required" in printed) == (2, True), printed


def test_a_cluster_class_is_started_with_its_options(grf):
    options = (
        f'{{n_workers = 0, processes = false, threads_per_worker = 1, protocol = "tcp://", '
        f'host = "{LOOPBACK}", dashboard_address = "{LOOPBACK}:0"}}'
    )
    named = {
        "dask__cluster": "distributed.LocalCluster",
        "dask__options": options,
        "dask__workers": 2,
    }
    assert grf("run", CONFIG, **named, **SETTINGS)[0] == 0
    assert LOOPBACK not in (OUT / "manifest.json").read_text()
    status, printed = grf("run", CONFIG, dask__cluster="nowhere.Cluster")
    assert (status, "cannot be started" in printed) == (2, True)

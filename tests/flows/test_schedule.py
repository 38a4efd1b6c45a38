"""`grf serve` against a real Prefect server."""

import re
from pathlib import Path
from urllib.parse import unquote

import httpx
import pandas as pd
import pytest

from grf_pipeline.tables.reading.files import Source
from processes import BIN, LOOPBACK, Processes, eventually, free_ports

CONFIG = "conf/quickstart.toml"
QUICK = ["--set=forest.n_estimators=60", "--set=forest.bag_size=1", "--set=analysis={}"]
SCHEDULE = '--set=schedule={cron = "0 6 * * *", timezone = "Asia/Tokyo"}'

PRIVATE = f'host = "{LOOPBACK}", dashboard_address = "{LOOPBACK}:0", protocol = "tcp://"'
CLUSTER = ["--set=dask.cluster=distributed.LocalCluster"]
CLUSTER += [f'--set=dask.options={{name = "hunter2", processes = false, {PRIVATE}}}']


def test_a_served_config_publishes_dated_partitions(grf, project):
    (port,) = free_ports(1)
    url = f"http://{LOOPBACK}:{port}/api"
    variables = {"PREFECT_API_URL": url, "PREFECT_HOME": str(project / "prefect")}
    variables |= {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "PREFECT_SERVER_UI_ENABLED": "false"}

    def ask(path, **body):
        return httpx.post(f"{url}/{path}", json=body, trust_env=False).raise_for_status().json()

    with Processes(project, variables) as processes:
        processes.start(BIN / "prefect", "server", "start", "--host", LOOPBACK, "--port", port)
        assert grf("run", CONFIG, *QUICK, output__dated="true")[0] == 0
        eventually(lambda: ask("deployments/count") == 0)
        processes.start(BIN / "grf", "serve", project / CONFIG, *QUICK, SCHEDULE, *CLUSTER)
        (deployment,) = eventually(lambda: ask("deployments/filter"))
        schedule = deployment["schedules"][0]["schedule"]
        assert (schedule["cron"], schedule["timezone"]) == ("0 6 * * *", "Asia/Tokyo")
        assert deployment["global_concurrency_limit"]["limit"] == 1
        now = {"state": {"type": "SCHEDULED"}, "idempotency_key": "now"}
        eventually(lambda: ask(f"deployments/{deployment['id']}/create_flow_run", **now))
        eventually(lambda: 100 in [own["data"] for own in ask("artifacts/filter")])  # the progress
        artifacts = {own["key"]: own["data"] for own in ask("artifacts/filter")}
        assert "The average effect of tutored on score" in artifacts["grf-run"]
        report = re.fullmatch(r"\[The report\]\(file://(.+)\)", artifacts["grf-run-report"])[1]
        assert "Since the previous run" in Path(unquote(report)).read_text()
        for line in ("Growing the main forest", "no_std_error: There are no", "Done in"):
            eventually(lambda line=line: line in str(ask("logs/filter")), 30)
        stages = {"read", "fit", "estimate", "summarise"}
        eventually(lambda: {run["name"].split("-")[0] for run in ask("task_runs/filter")} == stages)
        for records in ("deployments", "flow_runs", "logs"):
            assert "hunter2" not in str(ask(f"{records}/filter"))
        assert "dask.options=***" in deployment["parameters"]["overrides"]

    table = Source(project / "runs/quickstart/*/estimates.parquet", []).read()
    assert table.groupby("run").size().tolist() == [3000, 3000]
    assert not pd.to_datetime(table.run, format="%Y-%m-%dT%H-%M-%S.%fZ").isna().any()


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ('{cron = "daily"}', "schedule.cron"),
        ('{cron = "0 6 * * *", timezone = "Mars/Olympus"}', "schedule.timezone"),
        ('{cron = "0 6 * * *"}', "set PREFECT_API_URL"),
    ],
)
def test_a_bad_schedule_is_refused(project, capsys, schedule, message):
    from grf_flows.cli import main

    assert main(["serve", CONFIG, f"--set=schedule={schedule}"]) == 2
    assert message in capsys.readouterr().err

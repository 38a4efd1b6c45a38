"""Secrets reach no file, log or Prefect record, and control characters no terminal."""

import base64
import io
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import fsspec
import pandas as pd
import pytest

from grf_flows import secrecy
from grf_flows.cli import main
from grf_flows.progress import showing_progress
from grf_flows.terminal import filtered_output
from grf_pipeline import InputError
from grf_pipeline.runtime.redaction import note_credentials, redact

CONFIG, OUT = "conf/quickstart.toml", Path("runs/quickstart")
QUICK = {"forest__n_estimators": 60, "analysis": "{}", "forest__adaptive": "false"}
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
CLUSTER = """
import logging
def refuse(token):
    logging.getLogger("queue").error("submitting with %s", token)
    raise RuntimeError(f"the token {token} has expired")
"""
# With a default of retries, as a Prefect profile may set. Prints what each flow raised.
FLOWS = """
import httpx
from prefect import flow
from prefect.client.orchestration import get_client
from grf_flows import flows
cluster = ["dask.cluster=q:refuse", "dask.options.token=hunter2"]
for call in (
    lambda: flows.run("conf/quickstart.toml", cluster),
    lambda: flows.run.with_options(retries=0)("conf/quickstart.toml", cluster),
    lambda: flows.predict("memory://me:hunter2@b/model", "memory://b/a.csv?s=hunter2", "out"),
):
    try:
        call()
    except Exception as error:
        print("raised", str(error).splitlines()[-1])
print("own flow", flow(lambda: 42)())
with get_client(sync_client=True) as client:
    print("stranger", httpx.post(f"{client.api_url}flow_runs/filter", trust_env=False).status_code)
    print("stored", [run.parameters for run in client.read_flow_runs()])
"""


@pytest.fixture(autouse=True)
def nothing_noted(monkeypatch):
    monkeypatch.setattr("grf_pipeline.runtime.redaction._credentials", {})
    monkeypatch.setattr("grf_flows.secrecy._option_values", set())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at sftp://me:p@ss@host/a.csv: gone", "at sftp://***@host/a.csv: gone"),
        ("s3://KEY:ab/cd+e@bucket/a.csv", "s3://***@bucket/a.csv"),
        ("https://token@host/a.csv", "https://***@host/a.csv"),
        ("'https://h/a?v=2&X-Amz-Signature=ab/c'", "'https://h/a?v=2&X-Amz-Signature=***'"),
        ("tls://host:8786 and http://host:80/a@b.csv", None),
        ("s3://bucket/part-?/day=1/a.csv", None),
        ("Who is me@example.org?", None),
    ],
)
def test_only_credentials_are_masked(text, shown):
    assert redact(text) == (shown or text)


def test_a_signature_is_masked_where_only_its_end_is_quoted():
    note_credentials(url := "https://host/a.csv?s=first/second")
    assert redact(f"{url} is named {Path(url).name}") == "https://host/a.csv?*** is named ***"


@pytest.mark.parametrize("job", ["run", "predict"])
def test_no_published_file_holds_a_credential(grf, monkeypatch, job):
    system = fsspec.filesystem("memory")
    monkeypatch.setattr(type(system), "store", {})
    url = "memory://me:hunter2@host/a.csv?s=hunter2/hunter2.csv"
    system.pipe_file(url, pd.read_csv("data/tutoring.csv").to_csv(index=False).encode())
    status, printed = grf("run", CONFIG, data__path=url, predict__path=url, **QUICK)
    if job == "predict":
        status, printed = grf("predict", str(OUT), url, "--out", "scored")
    folder = OUT if job == "run" else Path("scored")
    assert status == 0, printed
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["queries"]["path"] == "memory://***@host/a.csv?***"
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert not [content for content in (*files, printed.encode()) if b"hunter2" in content]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.path=memory://me:hunter2@host/none.csv"], "no such file"),
        (["data.path=nowhere://host/a.csv?s=hunter2"], "nowhere"),
        (["dask.cluster=q:refuse", "dask.options={token = hunter2}"], "dask.options"),
        (["dask.cluster=q:refuse", "dask.options.token hunter2"], "key=value"),
        (["dask.cluster=q:refuse", 'dask.options={token = "hunter2"}'], "token *** has expired"),
    ],
)
def test_no_error_holds_a_secret(grf, project, monkeypatch, overrides, message):
    (project / "q.py").write_text(CLUSTER)
    monkeypatch.syspath_prepend(project)
    status, printed = grf("run", CONFIG, *(f"--set={override}" for override in overrides))
    assert (status > 0, message in printed, "hunter2" in printed) == (True, True, False), printed


def test_a_misplaced_argument_is_not_quoted_with_its_secret(capsys):
    with pytest.raises(SystemExit):
        main(["run", CONFIG, "--set", "seed=1", "dask.options.token=hunter2"])
    assert "unrecognized arguments: dask.options.token=***" in capsys.readouterr().err


def test_prefect_stores_no_secret_admits_no_stranger_and_hides_no_error(project):
    (project / "q.py").write_text(CLUSTER)
    variables = {"PREFECT_HOME": str(project / "prefect"), "PREFECT_TASKS_DEFAULT_RETRIES": "1"}
    done = subprocess.run(
        [sys.executable, "-c", FLOWS], env=os.environ | variables, capture_output=True, text=True
    )
    assert "raised RuntimeError: the token *** has expired" in done.stdout, done.stderr
    assert "raised memory://***@b/model is not a saved model" in done.stdout
    assert "own flow 42\nstranger 401\n" in done.stdout
    assert "dask.options.token=***" in done.stdout
    records = b"".join(path.read_bytes() for path in project.glob("prefect/prefect.db*"))
    assert b"has expired" in records
    assert b"hunter2" not in records


def test_a_served_run_gets_its_secrets_from_the_environment_only(monkeypatch):
    monkeypatch.setenv(secrecy.SERVED, "[]")
    real = ["seed=1", "dask.options.token=hunter2", "data.path=sftp://me:hunter2@host/a.csv"]
    stored = secrecy.withhold(real)
    assert stored == ["seed=1", "dask.options.token=***", "data.path=sftp://***@host/a.csv"]
    assert secrecy.restore(stored) == real
    monkeypatch.delenv(secrecy.SERVED)
    with pytest.raises(InputError, match="Give it again"):
        secrecy.restore(stored)


def test_names_cannot_drive_the_terminal(grf, capsys):
    name = "score\x1b]0;title\x07\x9b2J\u202e"
    data = pd.read_csv("data/tutoring.csv").rename(columns={"score": name, "age": "age\x1b[2J"})
    data.to_parquet("odd.parquet")
    odd = {"data__path": "../odd.parquet", **QUICK}
    refused = grf("run", CONFIG, data__outcome="zzzzzz", **odd)
    finished = grf("run", CONFIG, data__outcome=json.dumps(name), **odd)
    assert (refused[0], finished[0]) == (2, 0)
    assert "age\\u001b[2J" in refused[1]
    assert "score\\u001b]0;title\\u0007\\u009b2J\\u202e" in finished[1]
    page, manifest = ((OUT / file).read_text() for file in ("report.html", "manifest.json"))
    assert json.loads(manifest)["config"]["data"]["outcome"] == name
    for figure in re.findall(r'base64,([^"]+)', page):
        assert ElementTree.fromstring(base64.b64decode(figure)).tag.endswith("svg")
    assert main(["init", "odd.parquet"]) == 0
    starter = capsys.readouterr().out
    assert tomllib.loads(starter)["data"]["outcome"] in data
    assert not CONTROL.search(refused[1] + finished[1] + page + manifest + starter)


def test_progress_bars_move_the_cursor_but_their_labels_do_not(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with filtered_output(), showing_progress() as progress:
        progress("message\x1b[2J", 0, 0)
        progress("bar[/bold]\x1b[2J", 1, 2)
        print("log\x1b[2J", file=sys.stderr)
    shown = terminal.getvalue()
    assert "\x1b[?25l" in shown  # the bars hide the cursor
    assert "\x1b[2J" not in shown
    assert all(f"{text}\\u001b" in shown for text in ("message", "bar[/bold]", "log"))

"""Whole commands on large inputs: seconds and peak private memory.

Private memory is the command's RssAnon, so this needs Linux. Mapped files
do not count: the system can page them out.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from designs import heading, show
from distributed import Client, LocalCluster
from jobs import HERE, parser, simulate

CONFIG = """data = {path = "data", outcome = "y", treatment = "w"}
model = {moment = "causal"}
output = {path = "out"}
"""
ROWS_PER_PART = 500_000


def write_data(path, rows, columns, job="causal"):
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    for part, start in enumerate(range(0, rows, ROWS_PER_PART)):
        table = simulate(job, min(ROWS_PER_PART, rows - start), columns, part)[0]
        table.to_parquet(path / f"part{part}.parquet", compression=None, use_dictionary=False)


def private_bytes(process):
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def run_command(folder, *arguments, out="out", entry=("-m", "grf_flows"), **settings):
    """Run `grf`, and return its seconds and its peak private memory."""
    shutil.rmtree(folder / out, ignore_errors=True)
    pairs = [
        f"--set={key.replace('__', '.')}={json.dumps(value)}" for key, value in settings.items()
    ]
    words = [sys.executable, *entry, *(arguments or ("run", "run.toml")), "--direct"]
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(words + pairs, cwd=folder, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, private_bytes(process))
            time.sleep(0.05)
    assert process.returncode == 0
    return time.perf_counter() - started, peak


def command(name, folder, *arguments, out="out", **settings):
    seconds, peak = run_command(folder, *arguments, out=out, **settings)
    manifest = json.loads((folder / out / "manifest.json").read_text())
    stages = ", ".join(f"{stage} {own:.1f}" for stage, own in manifest["seconds"].items())
    size = sum(file.stat().st_size for file in (folder / out).rglob("*"))
    show(name, f"{seconds:.1f}", peak / 1e9, size / 1e9, stages)


def million(folder):
    write_data(folder / "data", 1_000_000, 30)
    command("1,000,000 × 30, 2,000 trees", folder, entry=[HERE / "projection.py"])


def ten_million(folder):
    write_data(folder / "data", 10_000_000, 20)
    command("10,000,000 × 20, 100 trees", folder, forest__n_estimators=100)


def tenfold(folder):
    for rows, trees in ((20_000, 200), (200_000, 200), (200_000, 2000)):
        write_data(folder / "data", rows, 20)
        for adaptive in (False, True)[: 1 + (trees < 2000)]:
            name = f"{rows:,} × 20, {trees:,} trees, adaptive {adaptive}"
            command(name, folder, forest__n_estimators=trees, forest__adaptive=adaptive)


def survival(folder):
    write_data(folder / "data", 200_000, 20, "causal_survival")
    shared = {"data__event": "d", "model__horizon": 1, "forest__n_estimators": 200}
    command(
        "survival, 200,000 × 20, 200 trees",
        folder,
        model__moment="survival",
        data__treatment=[],
        **shared,
    )
    command("causal survival, the same", folder, model__moment="causal_survival", **shared)


def scoring(folder):
    write_data(folder / "data", 5000, 10)
    command("a small model: 5,000 × 10, 100 trees", folder, forest__n_estimators=100)
    write_data(folder / "new", 20_000_000, 10)
    command(
        "scoring 20,000,000 rows with it",
        folder,
        "predict",
        "out",
        "new",
        "--out",
        "scored",
        out="scored",
    )


@contextmanager
def worker_processes(count):
    """Yield the address of a cluster whose workers have one thread each."""
    private = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, **private) as cluster,
        Client(cluster) as client,
    ):
        client.run(warm_up)
        yield cluster.scheduler_address


def workers(folder):
    write_data(folder / "data", 200_000, 20)
    for count in (1, 2):
        with worker_processes(count) as address:
            command(f"200,000 × 20, {count} worker(s)", folder, dask__address=address)


def warm_up():
    from grf_pipeline import CausalForest

    table = simulate("causal", 500, 3, 0)[0]
    CausalForest(n_estimators=60).fit(
        table.filter(regex="^x"), table.y, treatment=table.w
    ).estimate()


if __name__ == "__main__":
    pattern = parser(__doc__).parse_args().only
    warm_up()
    heading("Case", "Seconds", "Private memory, GB", "Output, GB", "Seconds by stage")
    for case in (tenfold, survival, scoring, workers, million, ten_million):
        if re.search(pattern, case.__name__):
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, "run.toml").write_text(CONFIG)
                case(Path(scratch))

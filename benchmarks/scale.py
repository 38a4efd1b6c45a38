"""`grf run` on large tables, with a scheduler and workers that are processes of their own.

Memory is the peak of a process's RssAnon, so this needs Linux. Each worker has one thread.
"""

import hashlib
import json
import re
import shutil
import tempfile
from pathlib import Path

from clusters import Cluster, Watched
from designs import heading, show
from jobs import parser, simulate

CONFIG = """data = {path = "data", outcome = "y", treatment = "w"}
model = {moment = "causal"}
output = {path = "out"}
"""
ROWS_PER_PART, COLUMNS = 500_000, 20
BILLION, MACHINES, CORES = 1e9, 64, 16


def write_data(path, rows, columns, job="causal"):
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    for part, start in enumerate(range(0, rows, ROWS_PER_PART)):
        table = simulate(job, min(ROWS_PER_PART, rows - start), columns, part)[0]
        table.to_parquet(path / f"part{part}.parquet", compression=None, use_dictionary=False)


def measured(folder, rows, trees, workers=2, memory="6GB"):
    """A run on a fresh cluster, shown as a row of the table."""
    write_data(folder / "data", rows, COLUMNS)
    with Cluster(workers, memory) as cluster:
        run = Watched.run(folder, cluster, f"forest.n_estimators={trees}")
    gigabytes = (f"{run.memory[role] / 1e9:.2f}" for role in Watched.ROLES)
    seconds = (f"{run.processor[role]:.1f}" for role in Watched.ROLES)
    model = sum(file.stat().st_size for file in (folder / "out/model").iterdir())
    show(
        f"{rows:,}",
        trees,
        workers,
        f"{run.seconds:.0f}",
        *gigabytes,
        *seconds,
        f"{model / 1e6:.0f}",
    )
    return run


def growth(folder, trees):
    small, large = (measured(folder, rows, trees) for rows in (500_000, 4_000_000))
    grown = {role: (large.memory[role] - small.memory[role]) / 1e9 for role in Watched.ROLES}
    added = {role: large.processor[role] - small.processor[role] for role in Watched.ROLES}
    print(
        f"The client grows by {grown['client']:.3f} GB and the scheduler by "
        f"{grown['scheduler']:.3f}. They do {1 - added['workers'] / sum(added.values()):.1%} of "
        "the added work."
    )


def workers(folder, trees):
    one, two, four = (measured(folder, 1_000_000, trees, count, "5GB") for count in (1, 2, 4))
    print(
        f"Four workers use {sum(four.processor.values()) / sum(one.processor.values()):.2f} times "
        f"the processor time of one. Two are {one.seconds / two.seconds:.2f} times as fast."
    )


def beyond_memory(folder, trees):
    """The larger table has 8.8 GB."""
    few, many = 5_000_000, 50_000_000
    small, large = (measured(folder, rows, trees, memory="2GB") for rows in (few, many))
    print(f"A row takes {large.seconds / many / (small.seconds / few):.2f} times as long.")
    project(small, large, BILLION / (many - few))


def project(small, large, factor):
    """What two runs' difference implies for a billion rows. What they share stays as it is."""
    print(f"\nA projection, to {MACHINES} machines of {CORES} cores:")
    heading("Stage", "Seconds on 2 cores", "Projected seconds")
    total = 0
    for stage, seconds in large.stages.items():
        added = max(0, seconds - small.stages.get(stage, 0)) * factor
        fixed = max(0, seconds - added / factor * 10 / 9)
        total += (projected := fixed + added * 2 / (MACHINES * CORES))
        if projected >= 1:
            show(stage, f"{seconds:.0f}", f"{projected:.0f}")
    serial = {
        role: (large.processor[role] - small.processor[role]) * factor for role in Watched.ROLES
    }
    print(
        f"Stages: {total:.0f} s. Beside them the client needs {serial['client']:.0f} s, and the "
        f"scheduler {serial['scheduler']:.0f} s, for {(large.tasks - small.tasks) * factor:,.0f} "
        f"tasks. Two workers would exchange {(large.moved - small.moved) * factor / 1e9:,.0f} GB."
    )


def digest(folder):
    files = [file for file in sorted(folder.rglob("*.*")) if file.name != "manifest.json"]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def kills(folder, trees):
    """In every stage: of a worker, all in one run; and of the client, in one run after another."""
    write_data(folder / "data", 40_000, 5)
    settings = "forest.n_estimators=60", "forest.max_growing_rows=1000"
    with Cluster(2, "6GB") as cluster:
        stages = list(Watched.run(folder, cluster, *settings).stages)
        expected = digest(folder / "out")
        Watched.run(folder, cluster, *settings, on_stage=lambda *_: cluster.kill_a_worker())
        same = digest(folder / "out") == expected
        print(f"Same bytes after a worker's death in each of {len(stages)} stages: {same}.")
        for last in stages:
            Watched.run(folder, cluster, *settings, on_stage=killer_at(last))
        Watched.run(folder, cluster, *settings)
        reused = json.loads((folder / "out/manifest.json").read_text())["checkpoints"]["reused"]
        same = digest(folder / "out") == expected
    print(f"Same bytes after the client's death in each: {same}. Reused: {reused} checkpoints.")


def killer_at(last):
    return lambda stage, process: stage == last and process.kill()


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--trees", type=int, default=2000)
    asked = options.parse_args()
    roles = [f"{kind}, {role}" for kind in ("GB", "Processor s") for role in Watched.ROLES]
    heading("Rows", "Trees", "Workers", "Seconds", *roles, "Model, MB")
    for case in (growth, workers, kills, beyond_memory):
        if re.search(asked.only, case.__name__):
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, "run.toml").write_text(CONFIG)
                case(Path(scratch), asked.trees)

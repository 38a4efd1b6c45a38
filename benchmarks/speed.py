"""Time us beside the peers: two threads each, equal settings, warm compile cache.

A job is the whole default fit: centring, growth, out-of-bag estimates and, where the peer has
them, standard errors. Our time is the median of three runs around the peer's one.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jobs import HERE, fit, parser, run_grf, seconds_of, simulate, timed

CONFIG = """data = {path = "data.csv", outcome = "y", treatment = "w"}
model = {moment = "causal"}
forest = {n_jobs = 2, adaptive = false}
output = {path = "out"}
"""


class Case(NamedTuple):
    job: str
    rows: int = 20_000
    columns: int = 20
    trees: int = 500
    peer: str = "grf"
    variant: str = ""

    def __str__(self):
        return f"{self.job} {self.rows}x{self.columns} {self.variant}".strip() + f" | {self.peer}"


CASES = [
    Case("causal", trees=2000, variant="and processes"),
    Case("causal", 200_000, trees=100),
    Case("causal", 2000, 10, trees=2000),
    Case("causal", 5000, 200, trees=1000),
    Case("causal", variant="ties and blanks"),
    Case("causal", 200_000, trees=50, variant="ties and blanks"),
    Case("causal", 200_000, 12, trees=200, variant="default"),
    Case("regression"),
    Case("instrumental", trees=200),
    Case("causal", trees=200, peer="econml"),
    Case("causal", 2000, 10, trees=2000, peer="econml"),
    Case("causal", 5000, 200, trees=200, peer="econml"),
    *(Case(job) for job in ("outcomes", "probability", "quantile", "multi_arm", "linear")),
    Case("weights"),
    Case("predict", trees=500),
    *(
        Case(kind + rule, trees=100)
        for kind in ("survival", "causal_survival")
        for rule in ("", "_fast")
    ),
    Case("quantile", trees=500, peer="quantile-forest"),
    Case("regression", peer="ydf"),
    Case("custom", trees=2000, peer="CausalForest"),
    Case("causal", trees=2000, peer="CausalForest", variant="adaptive"),
    Case("causal", 200_000, trees=500, peer="CausalForest", variant="adaptive"),
]


def ours(case, table):
    if case.job == "weights":
        return timed(fit(case.job, table, case.trees).weights)
    if case.job == "predict":
        return timed(
            fit(case.job, table[~table.test], case.trees)._answers.solution, table[table.test]
        )
    errors = (
        case.job not in ("outcomes", "quantile", "survival", "survival_fast") and case.peer != "ydf"
    )
    adaptive = case.variant in ("adaptive", "default")
    trees = None if case.variant == "default" else case.trees
    return timed(
        lambda: fit(case.job, table, trees, adaptive=adaptive)._answers.solution(None, errors)
    )


def theirs(case, table, path, arguments):
    if case.peer == "grf":
        return run_grf(arguments.rscript, case.job, case.trees, [path])[0]
    if case.peer == "CausalForest":
        return ours(case._replace(job="causal", variant=""), table)
    return seconds_of(arguments.python, HERE / "peers/others.py", case.peer, case.trees, path)


def show(name, trees, peer, own):
    print(f"| {name} | {trees} | {peer:.2f} | {own:.2f} | {peer / own:.1f} |", flush=True)


def time_processes(folder, peer):
    """`grf run` from start to exit, against Rscript from start to exit."""
    (folder / "run.toml").write_text(CONFIG)
    command = [sys.executable, "-m", "grf_flows", "run", folder / "run.toml"]
    cold = os.environ | {"NUMBA_CACHE_DIR": f"{folder}/numba", "PREFECT_HOME": f"{folder}/prefect"}
    for name, flags in (("first run", []), ("with Prefect", []), ("--direct", ["--direct"])):
        own = timed(subprocess.run, command + flags, env=cold, check=True, capture_output=True)
        shutil.rmtree(folder / "out")  # or the next run would reuse its trees
        show(f"grf run, {name} | Rscript", 2000, peer, own)


def measure(case, folder, arguments):
    table, _ = simulate(case.job, case.rows, case.columns, seed=1)
    if case.variant == "ties and blanks":
        X = table.filter(regex="^x")
        table[X.columns] = X.round(2).mask(np.random.default_rng(2).random(X.shape) < 0.05)
    if case.job == "predict":  # five times as many new rows follow the training rows
        table = simulate(case.job, 6 * case.rows, case.columns, seed=1)[0]
        table["test"] = table.index >= case.rows
    table.to_csv(path := folder / "data.csv", index=False)
    ours(case._replace(trees=50), table[:: len(table) // 1000])
    own, started = [ours(case, table)], time.perf_counter()
    peer, whole = theirs(case, table, path, arguments), time.perf_counter() - started
    own += [ours(case, table), ours(case, table)]
    if case.variant == "default":  # the peer's 2,000 trees would take half an hour
        peer *= 2000 / case.trees
    show(case, case.trees, peer, statistics.median(own))
    if case.variant == "and processes":
        time_processes(folder, whole)


if __name__ == "__main__":
    chosen = parser(__doc__).parse_args()
    print("| Case | Peer | Trees | Peer, s | Ours, s | Times faster |\n|---|---|---|---|---|---|")
    for each in CASES:
        if re.search(chosen.only, str(each)):
            with tempfile.TemporaryDirectory() as scratch:
                measure(each, Path(scratch), chosen)

"""The default fit's error, intervals and time, beside those of another commit on the same data."""

import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import joblib
import numpy as np
from adaptive import CASES, geometric_mean, name_of
from designs import draw, fit, heading, ratio, show, squared_error
from jobs import HERE, parser, simulate, timed

from grf_pipeline import CausalForest

SHAPES = [(1000, 25), (20_000, 20), (200_000, 20)]


def replicate(case, seed, index):
    warnings.simplefilter("ignore")
    train, test = draw(*case[1:], seed, index)
    found, truth = fit(train, n_jobs=1).estimate(test["X"]), test["truth"]
    covered = (found.ci_low <= truth) & (truth <= found.ci_high)
    return squared_error(found.estimate, truth), found.std_error.mean(), covered.mean()


def seconds(rows, columns):
    """The best of three fits, each with its out-of-bag estimates and their standard errors."""
    table = simulate("causal", rows, columns, 1)[0]

    def job():
        CausalForest(n_jobs=2).fit(table.iloc[:, :columns], table.y, treatment=table.w).estimate()

    return min(timed(job) for _ in range(3 if rows < 100_000 else 1))


def measure(chosen):
    """With whichever version of the library this process has imported."""
    found = {}
    for case in CASES:
        if re.search(chosen.only, name := name_of(*case)):
            found[name] = joblib.Parallel(2)(
                joblib.delayed(replicate)(case, chosen.seed, index)
                for index in range(chosen.replications)
            )
    for rows, columns in SHAPES:
        if re.search(chosen.only, name := f"seconds at {rows:,} × {columns}"):
            found[name] = seconds(rows, columns)
    return found


def measure_commit(commit, folder):
    if not (source := folder / commit).exists():
        subprocess.check_call(["git", "clone", "--quiet", HERE.parent, source])
        subprocess.check_call(["git", "-C", source, "checkout", "--quiet", commit])
    packages = {"PYTHONPATH": os.pathsep.join(map(str, (source, source / "pipeline")))}
    command = sys.executable, *sys.argv, "--json"
    return json.loads(subprocess.check_output(command, env=os.environ | packages))


def compare(own, earlier):
    groups = {}
    heading("Design", "MSE", "Over the commit's", "Width over its", "Coverage", "Its coverage")
    for name in (name for name in own if ":" in name):
        new, old = np.transpose(own[name]), np.transpose(earlier[name])
        row = ratio(new[0], old[0]), new[1].mean() / old[1].mean(), new[2].mean(), old[2].mean()
        groups.setdefault(name.split(":")[0], []).append(row)
        show(name, new[0].mean(), *row)
    heading("Group", "Designs", "Geometric mean", "Highest", "Width", "Coverage", "Its coverage")
    for group, rows in groups.items():
        errors, *others = zip(*rows, strict=True)
        show(group, len(rows), geometric_mean(errors), max(errors), *np.mean(others, axis=1))
    heading("Job", "Ours", "The commit's", "Ratio")
    for name in (name for name in own if ":" not in name):
        show(name, own[name], earlier[name], own[name] / earlier[name])


if __name__ == "__main__":
    parsing = parser(__doc__)
    parsing.add_argument("commit")
    parsing.add_argument("--replications", type=int, default=6)
    parsing.add_argument("--seed", type=int, default=2028)
    parsing.add_argument("--keep", type=Path, help="a folder that keeps the commit's checkout")
    parsing.add_argument("--json", action="store_true", help="print this version's raw figures")
    arguments = parsing.parse_args()
    if arguments.json:
        print(json.dumps(measure(arguments)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            before = measure_commit(arguments.commit, arguments.keep or Path(scratch))
        compare(measure(arguments), before)

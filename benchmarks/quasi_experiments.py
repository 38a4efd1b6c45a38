"""Panels, cutoffs and further analyses: published answers, times beside peers, and rows' errors.

The folder holds the files that docs/benchmarks.md describes.
"""

import re
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from designs import heading, show
from jobs import HERE, parser, run_grf

from grf_pipeline import CausalForest, DiscontinuityForest, EstimationWarning, PanelForest
from grf_pipeline.studies.designs.awkward import good_overlap
from grf_pipeline.studies.designs.quasi_experiments import (
    curved_cutoff,
    diverging_trends,
    parallel_trends,
)

ROLES = ("treatment", "unit", "time", "running")


def _published(folder, seed):
    wages = pd.read_csv(folder / "minimum_wage.csv")
    roles = {"treatment": wages.treated, "unit": wages.countyreal, "time": wages.year}
    for comparison, names in (("never", []), ("not_yet", []), ("never", ["lpop"])):
        forest = PanelForest(comparison=comparison, random_state=seed)
        forest.fit(wages[names], wages.lemp, **roles)
        yield f"Minimum wage, {comparison} {names}", forest.average_effect()
    senate = pd.read_csv(folder / "senate.csv").dropna(subset="vote")
    forest = DiscontinuityForest(random_state=seed).fit(None, senate.vote, running=senate.margin)
    yield "Senate", forest.average_effect()
    pension = pd.read_csv(folder / "pension.csv").drop(columns="p401k")
    y, eligible = pension.pop("nettfa"), pension.pop("e401k")
    forest = CausalForest(random_state=seed).fit(pension, y, treatment=eligible)
    yield "Pension", forest.sensitivity(0.04, 0.03)
    yield "Pension", forest.quantile_effects()


def published(asked, _):
    heading("Study", "Quantity", "Term", "Lowest", "Highest", "Standard error")
    found = pd.concat(
        result.to_frame().assign(study=name)
        for seed in range(asked.seeds)
        for name, result in _published(asked.folder, seed)
    )
    for keys, own in found.groupby(["study", "quantity", "term"], sort=False):
        figures = own.estimate.min(), own.estimate.max(), own.std_error.median()
        show(*keys, *(f"{figure:.4g}" for figure in figures))


def _roles(draw):
    return {role: draw[role] for role in ROLES if role in draw}


def _table(X, **columns):
    return pd.DataFrame(X).add_prefix("x").assign(**columns)


def _ours(peer, draw):
    if peer == "doubleml":
        forest = CausalForest().fit(draw["X"], draw["y"], **_roles(draw))
        return forest.quantile_effects().estimate["q0.5"]
    forest = PanelForest() if peer == "csdid" else DiscontinuityForest()
    return forest.fit(None, draw["y"], **_roles(draw)).average_effect().estimate


def times(asked, scratch):
    heading("Peer", "Rows", "Its estimate", "Ours", "Its seconds", "Ours", "Times faster")
    designs = {"csdid": parallel_trends, "rdrobust": curved_cutoff, "doubleml": good_overlap}
    for peer, design in designs.items():
        _ours(peer, design(2000, np.random.default_rng(0)))
        for rows in (5000, 50_000)[: 1 if peer == "doubleml" else 2]:  # it is killed at 50,000
            draw = design(rows, np.random.default_rng(1))
            if "time" in draw:
                draw["time"] += 2001  # csdid takes 0 for never
            _table(draw["X"], y=draw["y"], **_roles(draw)).to_csv(scratch / "t.csv", index=False)
            command = [asked.python, HERE / "peers/quasi_experiments.py", peer, scratch / "t.csv"]
            theirs, slow = map(float, subprocess.check_output(command).split()[-2:])
            started = time.perf_counter()
            ours, quick = _ours(peer, draw), time.perf_counter() - started
            show(peer, rows, *(f"{own:.4g}" for own in (theirs, ours, slow, quick, slow / quick)))


def _on_differences(draw, forest):
    """A causal forest of each unit's last outcome, less the mean of its first two."""
    table = _table(draw["X"], y=draw["y"], w=draw["treatment"] + 0, **_roles(draw))
    before = table[table.time < 2].groupby("unit").y.mean()
    last = table[table.time == table.time.max()].set_index("unit")
    return last.assign(y=last.y - before).dropna(), "causal", ""


def _near_the_cutoff(draw, forest):
    """A linear-model forest within our bandwidth, whose splits target the jump."""
    table = _table(draw["X"], y=draw["y"], r1=draw["treatment"] + 0, r2=draw["running"])
    return table[abs(table.r2) < forest.bandwidth_], "linear", "gradient.weights=c(1, 0)"


def rows(asked, scratch):
    heading("Design", "Our MSE", "grf's", "Ratio")
    cases = (
        (diverging_trends, PanelForest, _on_differences),
        (curved_cutoff, DiscontinuityForest, _near_the_cutoff),
    )
    for design, kind, recipe in cases:
        errors = []
        for seed in range(asked.seeds):
            draw, test = (design(5000, np.random.default_rng([seed, own])) for own in range(2))
            points, truth = test["X"][::10], test["truth"][::10]
            forest = kind().fit(draw["X"], draw["y"], **_roles(draw))
            table, job, settings = recipe(draw, forest)
            both = pd.concat([table.assign(test=0), _table(points, test=1)])
            both.to_csv(scratch / "t.csv", index=False)
            theirs = run_grf(asked.rscript, job, 2000, [scratch / "t.csv"], settings)[1].estimate
            fits = forest.predict(points), theirs[: len(points)]
            errors.append([np.mean((fit - truth) ** 2) for fit in fits])
        ours, theirs = np.mean(errors, axis=0)
        show(design.__name__, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("folder", type=Path)
    options.add_argument("--seeds", type=int, default=5)
    chosen = options.parse_args()
    warnings.simplefilter("ignore", EstimationWarning)
    for case in (published, times, rows):
        if re.search(chosen.only, case.__name__):
            with tempfile.TemporaryDirectory() as folder:
                case(chosen, Path(folder))

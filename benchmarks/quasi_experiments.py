"""Panels, cutoffs and further analyses: published answers, times, row errors and coverage.

The folder holds the files that docs/benchmarks.md describes.
"""

import functools
import re
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from designs import heading, show
from jobs import HERE, parser, run_grf
from scipy import special

from grf_pipeline import (
    CausalForest,
    DiscontinuityForest,
    EstimationWarning,
    LinearModelForest,
    PanelForest,
)
from grf_pipeline.studies.designs.awkward import good_overlap
from grf_pipeline.studies.designs.quasi_experiments import (
    curved_cutoff,
    diverging_trends,
    parallel_trends,
)

ROLES = ("treatment", "unit", "time", "running")
ROWS = 2000  # of a trial of coverage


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


def _quantile_trial(random, options):
    """The treatment also triples the noise, and a covariate moves both it and the outcome."""
    X = random.normal(size=(ROWS, 3))
    treated, levels = random.random(ROWS) < special.expit(X[:, 0]), [0.1, 0.5, 0.9]
    y = X[:, 0] + treated + np.where(treated, 3, 1) * random.normal(size=ROWS)
    found = CausalForest(**options).fit(X, y, treatment=treated).quantile_effects(levels)
    return found.to_frame(), 1 + (10**0.5 - 2**0.5) * special.ndtri(levels)


def _bound_trial(random, options):
    """At a hidden confounder's true strength, the lower bound is the true effect."""
    X, hidden = random.normal(size=(ROWS, 2)), random.normal(size=ROWS) / 2
    dose = X[:, 0] / 2 + hidden + random.normal(size=ROWS)
    y = X[:, 0] + dose + hidden + random.normal(size=ROWS)
    found = CausalForest(**options).fit(X, y, treatment=dose).sensitivity(1 / 6, 1 / 5).to_frame()
    return found[found.quantity == "lower_bound"], 1


def _slopes_trial(random, options):
    X = random.random((ROWS, 3))
    prices = X[:, [1]] + random.normal(size=(ROWS, 2)) * (0.5 + X[:, [0]])
    y = 2 + X[:, 1] + 4 * X[:, 0] * prices[:, 0] - prices[:, 1] + random.normal(size=ROWS)
    found = LinearModelForest(**options).fit(X, y, regressors=prices).average_effect()
    return found.to_frame(), [2.5, 2, -1]


def _partitioned_trial(kind, design, random, options):
    draw = design(4 * ROWS, random)
    forest = kind(max_growing_rows=ROWS // 4, **options).fit(draw["X"], draw["y"], **_roles(draw))
    truth = draw["truth"][draw["treatment"]] if kind is PanelForest else draw["truth"]
    return forest.average_effect().to_frame(), truth.mean()


TRIALS = {
    "quantile effects": _quantile_trial,
    "sensitivity bound": _bound_trial,
    "average slopes": _slopes_trial,
    "partitioned panel": functools.partial(_partitioned_trial, PanelForest, diverging_trends),
    "partitioned cutoff": functools.partial(_partitioned_trial, DiscontinuityForest, curved_cutoff),
}


def _covers(trial, seed):
    warnings.simplefilter("ignore", EstimationWarning)
    options = {"n_estimators": 100, "n_jobs": 1, "random_state": seed}
    table, truth = trial(np.random.default_rng(seed), options)
    return ((table.ci_low <= truth) & (truth <= table.ci_high)).to_numpy()


def coverage(asked, _):
    heading("Analysis", "Each term's interval covers")
    for name in (name for name in TRIALS if re.search(asked.trials, name)):
        tasks = (joblib.delayed(_covers)(TRIALS[name], seed) for seed in range(asked.replications))
        show(name, "; ".join(f"{own:.1%}" for own in np.mean(joblib.Parallel(2)(tasks), axis=0)))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("folder", type=Path)
    options.add_argument("--seeds", type=int, default=5)
    options.add_argument("--replications", type=int, default=200)
    options.add_argument("--trials", default="", help="a pattern for those of the coverage")
    chosen = options.parse_args()
    warnings.simplefilter("ignore", EstimationWarning)
    for case in (published, times, rows, coverage):
        if re.search(chosen.only, case.__name__):
            with tempfile.TemporaryDirectory() as folder:
                case(chosen, Path(folder))

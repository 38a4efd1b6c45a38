"""Choose the forest's parameters by the out-of-bag loss of small forests, a task for each."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grf_pipeline.learners.base import Problem
from grf_pipeline.learners.linear_moment import LinearMoment
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import Equations
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower
from grf_pipeline.weightings.forest.settings import TUNABLE, ForestSettings, resolve

TRIALS, FINALISTS = 40, 4
TREES, FINAL_TREES = 50, 200  # in each of a trial's two forests
MOST_JUDGING_ROWS = 50_000


@dataclass(frozen=True, eq=False)
class _Contest(Shared):
    sample: Sample
    moment: Moment
    equations: Equations
    settings: ForestSettings
    seed: int


def _draw(random: np.random.Generator, rows: int, mtry: int) -> dict[str, Any]:
    u = random.random(6).tolist()
    return {
        "min_node_size": max(1, int((rows / 16) ** u[0])),
        "sample_fraction": 0.05 + 0.45 * u[1],
        "mtry": max(1, math.ceil(u[2] * mtry)),
        "min_child_fraction": u[3] / 4,
        "honesty_fraction": 0.5 + 0.3 * u[4],
        "prune_leaves": u[5] < 0.5,
    }


def _try(task: tuple[dict[str, Any], int], contest: _Contest) -> dict[str, Any]:
    """A trial that these data cannot support is skipped, with its reason."""
    (values, trees), sample, context = task, contest.sample, Context()
    try:
        settings = resolve(replace(contest.settings, **values), sample, False)
        small = resolve(replace(settings, n_estimators=trees, bag_size=1), sample, False)
    except InputError as error:
        return values | {"trees": 2 * trees, "loss": np.nan, "skipped": str(error)}
    rows = sample.spaced_rows(MOST_JUDGING_ROWS)
    grower = Grower(sample, contest.seed)
    halves = []
    for half in "ab":
        forest = grower.grow(contest.equations, small, f"trial {trees} {half}", context)
        halves.append(forest.solve(contest.equations, Queries(rows=rows), context).estimate)
    loss = LinearMoment.of(sample, contest.moment, settings).take(rows).loss(*halves)
    return values | {"trees": 2 * trees, "loss": loss, "skipped": ""}


def _compete(contest: _Contest, context: Context) -> list[dict[str, Any]]:
    """The best few trials meet the given settings in a second, deciding round."""
    sample, settings = contest.sample, contest.settings
    names = TUNABLE if isinstance(settings.tune, bool) else settings.tune
    random = np.random.default_rng([contest.seed, TRIALS])
    draws = [_draw(random, len(sample), settings.mtry or 1) for _ in range(TRIALS)]
    tasks = [({name: draw[name] for name in names}, TREES) for draw in draws]
    first = list(context.map(_try, tasks, contest, label="Tuning"))
    best = [tasks[index][0] for index in np.argsort([trial["loss"] for trial in first])[:FINALISTS]]
    finalists = [{name: getattr(settings, name) for name in names}, *best]
    final_round = [(values, FINAL_TREES) for values in finalists]
    second = list(context.map(_try, final_round, contest, label="Tuning the finalists"))
    winner = len(first) + np.nanargmin([trial["loss"] for trial in second])
    return [trial | {"chosen": bool(index == winner)} for index, trial in enumerate(first + second)]


def tune(
    problem: Problem, equations: Equations, settings: ForestSettings, context: Context
) -> list[dict[str, Any]]:
    """Every trial, with its values, its loss and whether it was chosen."""
    sample, checkpoints = problem.sample, context.checkpoints
    contest = _Contest(sample, problem.moment, equations, settings, problem.seed)
    key = checkpoints.key(sample.covariates, sample.identity(), vars(settings), problem.seed)
    return checkpoints.remember(key, lambda: {"trials": _compete(contest, context)})["trials"]

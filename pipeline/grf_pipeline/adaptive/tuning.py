"""Choose the forest's parameters by the out-of-bag loss of small forests, a task for each."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grf_pipeline.adaptive.line import Line
from grf_pipeline.backends.base import Backend, Shared, Threads
from grf_pipeline.errors import InputError
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.settings import TUNABLE, ForestSettings, resolve
from grf_pipeline.solvers.base import Equations
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries

TRIALS, FINALISTS = 40, 4
TREES, FINAL_TREES = 50, 200  # in each of a trial's two forests
MOST_JUDGING_ROWS = 50_000


@dataclass(frozen=True, eq=False)
class _Contest(Shared):
    sample: Sample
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
    (values, trees), sample, backend = task, contest.sample, Threads(1)
    try:
        settings = resolve(replace(contest.settings, **values), sample, False)
        small = resolve(replace(settings, n_estimators=trees, bag_size=1), sample, False)
    except InputError as error:
        return values | {"trees": 2 * trees, "loss": np.nan, "skipped": str(error)}
    rows = sample.spaced_rows(MOST_JUDGING_ROWS)
    grower = Grower(sample, contest.seed, backend)
    forests = (grower.grow(contest.equations, small, f"trial {trees} {half}") for half in "ab")
    halves = (
        own.solve(contest.equations, Queries(rows=rows), False, backend, "").estimate[:, 0]
        for own in forests
    )
    return values | {
        "trees": 2 * trees,
        "loss": Line.of(sample, settings).take(rows).loss(*halves),
        "skipped": "",
    }


def tune(
    sample: Sample, equations: Equations, settings: ForestSettings, seed: int, backend: Backend
) -> list[dict[str, Any]]:
    """Every trial. The best few meet the given settings in a second, deciding round."""
    names = TUNABLE if isinstance(settings.tune, bool) else settings.tune
    random = np.random.default_rng([seed, TRIALS])
    contest = _Contest(sample, equations, settings, seed)
    draws = [_draw(random, len(sample), settings.mtry or 1) for _ in range(TRIALS)]
    tasks = [({name: draw[name] for name in names}, TREES) for draw in draws]
    first = list(backend.map("Tuning", _try, tasks, contest))
    best = [tasks[index][0] for index in np.argsort([trial["loss"] for trial in first])[:FINALISTS]]
    finalists = [{name: getattr(settings, name) for name in names}, *best]
    second = list(
        backend.map(
            "Tuning the finalists", _try, [(own, FINAL_TREES) for own in finalists], contest
        )
    )
    winner = len(first) + np.nanargmin([trial["loss"] for trial in second])
    return [trial | {"chosen": bool(index == winner)} for index, trial in enumerate(first + second)]

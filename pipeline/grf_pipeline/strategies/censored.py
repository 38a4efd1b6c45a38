"""An unconfounded treatment, and an outcome g(T) whose time T is censored.

The time is replaced by a doubly robust outcome whose mean given (X, W) is that of g(T).
With C the censoring survival curve, λ its hazard and Q(t) = E[g(T) | T > t], the outcome is

    [g(Y) if observed, else Q(Y)] / C(Y) − Σ_{t ≤ Y} Q(t) λ(t) / C(t).

It is unbiased if either curve is right. Both come out of bag from survival forests on the
covariates, controls and treatment, on a grid of times and for a block of rows at a time.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Flags, Floats
from grf_kernels.moments.survival import Targets
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.moments.causal_survival import CausalSurvival
from grf_pipeline.moments.survival import times_and_events
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.survival import SurvivalEquations
from grf_pipeline.strategies.unconfounded import Unconfounded
from grf_pipeline.tables.columns import Columns, as_frame
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.settings import ForestSettings

GRID_POINTS = 100
ROWS_PER_BLOCK = 50_000
NODE_SIZE, MOST_TREES = 15, 500
RARELY_OBSERVED = 0.05


def robust_outcome(
    observed: tuple[Counts, Flags, Floats], curves: tuple[Floats, Floats], payoffs: Floats
) -> tuple[Floats, Floats]:
    """The outcome, and each row's chance of staying uncensored for as long as it did.

    `observed` is each row's step of the grid, whether it was censored there, and its g. `curves`
    are the event and censoring survival after each step, (rows, steps). `payoffs` (steps + 1) is g
    for an event in each step, or after the last. Within a step, events come first.
    """
    (steps, censored, value), (alive, staying) = observed, curves
    falls = -np.diff(alive, axis=1, append=0.0)
    later = np.cumsum((falls * payoffs[1:])[:, ::-1], axis=1)[:, ::-1]
    expected = np.where(alive > 0, later / np.where(alive > 0, alive, 1), payoffs[1:])
    inverse = np.pad(1 / staying, ((0, 0), (1, 0)), constant_values=1)
    spent = np.pad(np.cumsum(expected * np.diff(inverse, axis=1), axis=1), ((0, 0), (1, 0)))
    rows, passed = np.arange(len(steps)), steps + censored
    value = np.where(censored, expected[rows, np.minimum(steps, len(payoffs) - 2)], value)
    return value * inverse[rows, passed] - spent[rows, passed], 1 / inverse[rows, passed]


def _grid(times: Floats, horizon: float) -> Floats:
    """The steps' upper ends."""
    inside = times[times <= horizon]
    return np.unique(np.quantile(inside, np.linspace(0, 1, GRID_POINTS + 1), method="inverted_cdf"))


def _transform(moment: CausalSurvival, nuisances: Nuisances) -> dict[str, Floats]:
    context = nuisances.context
    sample, horizon, restricted = nuisances.sample, moment.horizon or 0.0, moment.target == "rmst"
    times, events = times_and_events(sample)
    # Whoever is still followed at the horizon has a known g.
    beyond = (times > horizon) | ((times == horizon) & (restricted | (events == 0)))
    grid, censored = _grid(times, horizon), (events == 0) & ~beyond
    steps = np.where(beyond, len(grid), np.searchsorted(grid, times))
    value = np.minimum(times, horizon) if restricted else beyond.astype(float)
    outcome, followed = value.copy(), np.ones(len(sample))
    if not censored.any():
        return {"outcome": outcome, "followed": followed}
    counts = np.bincount(steps, minlength=len(grid) + 1)
    payoffs = np.bincount(steps, value, len(counts)) / np.maximum(counts, 1)
    payoffs[-1] = horizon if restricted else 1.0
    payoffs[counts == 0] = payoffs[-1]
    targets = Targets(np.arange(len(grid), dtype=float) + 0.5, np.zeros(len(grid), np.int64))
    curves = []
    for name, follow_up in (
        ("survival", (steps + 0.0, ~censored & ~beyond)),
        ("censoring", (steps + 0.25 * censored, censored)),
    ):
        equations = SurvivalEquations(follow_up, sample.weights, targets, product_limit=False)
        forest = nuisances.grower.grow(equations, nuisances.settings, name, context)
        curves.append(functools.partial(forest.solve, equations))
    for rows in np.array_split(np.arange(len(sample)), -(-len(sample) // ROWS_PER_BLOCK)):
        alive, staying = (curve(Queries(rows=rows), context).estimate for curve in curves)
        observed = steps[rows], censored[rows], value[rows]
        outcome[rows], followed[rows] = robust_outcome(observed, (alive, staying), payoffs)
    return {"outcome": outcome, "followed": followed}


class Censored(Unconfounded):
    name = "censored"

    @classmethod
    def prepare(
        cls, sample: Sample, moment: Any, settings: ForestSettings, seed: int, context: Context
    ) -> Sample:
        treatment = as_frame(pd.DataFrame(sample.roles["treatment"].values), "treatment")
        encoded = Covariates.encode(treatment, context)
        controls = sample.controls.beside(encoded) if sample.controls else encoded
        trees = min(settings.n_estimators, MOST_TREES)
        settings = replace(settings, min_node_size=NODE_SIZE, n_estimators=trees)
        nuisances = Nuisances(replace(sample, controls=controls), settings, seed, context)
        inputs = moment.horizon, moment.target, times_and_events(sample)
        uncensored = nuisances.remember(lambda: _transform(moment, nuisances), *inputs)
        if count := int((~np.isfinite(uncensored["outcome"])).sum()):
            raise InputError(
                f"{count:,} row(s) have no out-of-bag censoring curve. Raise n_estimators."
            )
        if rare := int((uncensored["followed"] < RARELY_OBSERVED).sum()):
            context.warn(
                f"{rare:,} row(s) had a chance below {RARELY_OBSERVED} of staying uncensored, so "
                "they weigh heavily. A shorter horizon gives steadier estimates."
            )
        form = "min({}, {:g})" if moment.target == "rmst" else "P({} > {:g})"
        name = form.format(sample.names("outcome")[0], moment.horizon)
        outcome = Columns([name], uncensored["outcome"][:, None])
        return replace(sample, roles=sample.roles | {"outcome": outcome})

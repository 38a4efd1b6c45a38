"""An unconfounded treatment, and an outcome g(T) whose time T is censored.

The time is replaced by a doubly robust outcome whose mean given (X, W) is that of g(T).
With C the censoring survival curve, λ its hazard and Q(t) = E[g(T) | T > t], the outcome is

    [g(Y) if observed, else Q(Y)] / C(Y) − Σ_{t ≤ Y} Q(t) λ(t) / C(t).

It is unbiased if either curve is right. Both come out of bag from survival forests on the
covariates, controls and treatment, on a grid of times and for a block of rows at a time.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Flags, Floats
from grf_kernels.moments.survival import Targets
from grf_pipeline.learners.nuisances import Nuisances, on_confounders
from grf_pipeline.moments.causal_survival import CausalSurvival
from grf_pipeline.moments.survival import times_and_events
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.survival import SurvivalEquations
from grf_pipeline.strategies.unconfounded import Unconfounded
from grf_pipeline.tables.columns import Columns, as_frame
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.settings import ForestSettings
from grf_pipeline.weightings.forest.weighting import ForestWeighting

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


@dataclass
class Uncensoring:
    """What the training rows show of survival and censoring. It applies to any rows."""

    moment: CausalSurvival
    grid: Floats
    curves: list[tuple[ForestWeighting, SurvivalEquations]] = field(default_factory=list)
    payoffs: Floats = field(default_factory=lambda: np.zeros(0))
    pooled: Floats = field(default_factory=lambda: np.zeros(0))  # survival, if nobody is censored

    @classmethod
    def learn(cls, moment: CausalSurvival, nuisances: Nuisances) -> "Uncensoring":
        sample, horizon = nuisances.sample, moment.horizon or 0.0
        made = cls(moment, grid := _grid(times_and_events(sample)[0], horizon))
        steps, censored, value = made._observed(sample)
        counts = np.bincount(steps, minlength=len(grid) + 1)
        made.payoffs = np.bincount(steps, value, len(counts)) / np.maximum(counts, 1)
        made.payoffs[-1] = horizon if moment.target == "rmst" else 1.0
        made.payoffs[counts == 0] = made.payoffs[-1]
        if not censored.any():
            made.pooled = 1 - np.cumsum(counts[:-1]) / len(steps)
            return made
        targets = Targets(np.arange(len(grid), dtype=float) + 0.5, np.zeros(len(grid), np.int64))
        follow_ups: dict[str, Any] = {
            "survival": (steps + 0.0, ~censored & (steps < len(grid))),
            "censoring": (steps + 0.25 * censored, censored),
        }
        for name, follow_up in follow_ups.items():
            equations = SurvivalEquations(follow_up, sample.weights, targets, product_limit=False)
            forest = nuisances.grower.grow(equations, nuisances.settings, name, nuisances.context)
            made.curves.append((forest, equations))
        return made

    def _observed(self, sample: Sample) -> tuple[Counts, Flags, Floats]:
        (times, events), horizon = times_and_events(sample), self.moment.horizon or 0.0
        restricted, last = self.moment.target == "rmst", len(self.grid) - 1
        # Whoever is still followed at the horizon has a known g.
        beyond = (times > horizon) | ((times == horizon) & (restricted | (events == 0)))
        steps = np.where(beyond, last + 1, np.searchsorted(self.grid, times).clip(max=last))
        value = np.minimum(times, horizon) if restricted else beyond.astype(float)
        return steps, (events == 0) & ~beyond, value

    def transform(self, sample: Sample, context: Context) -> dict[str, Floats]:
        """For a sample whose covariates include the controls and the treatment."""
        observed, everyone = self._observed(sample), Queries.training(sample)
        outcome, followed = observed[2].copy(), np.ones(len(sample))
        changed = np.arange(len(sample)) if self.curves else np.flatnonzero(observed[1])
        for start in range(0, len(changed), ROWS_PER_BLOCK):
            rows = changed[start : start + ROWS_PER_BLOCK]
            own = observed[0][rows], observed[1][rows], observed[2][rows]
            curves = self._curves_at(everyone[rows], context)
            outcome[rows], followed[rows] = robust_outcome(own, curves, self.payoffs)
        return {"outcome": outcome, "followed": followed}

    def _curves_at(self, queries: Queries, context: Context) -> tuple[Floats, Floats]:
        """A table may have a few censored rows although its core has none."""
        if not self.curves:
            pooled = np.tile(self.pooled, (len(queries), 1))
            return pooled, np.ones_like(pooled)
        alive, staying = (forest.solve(own, queries, context) for forest, own in self.curves)
        return alive.estimate, staying.estimate


def _with_treatment(sample: Sample, known: Covariates) -> Sample:
    """With the treatment, whose levels are `known`, among the controls."""
    coded = known.coded_alike(sample.roles["treatment"].values)
    return replace(sample, controls=sample.controls.beside(coded) if sample.controls else coded)


def _nuisances(
    sample: Sample, settings: ForestSettings, seed: int, context: Context
) -> tuple[Nuisances, Covariates]:
    """Those of the curves, and the treatment as a covariate."""
    treatment = as_frame(pd.DataFrame(sample.roles["treatment"].values), "treatment")
    known, trees = Covariates.encode(treatment, context), min(settings.n_estimators, MOST_TREES)
    settings = replace(settings, min_node_size=NODE_SIZE, n_estimators=trees)
    return Nuisances(_with_treatment(sample, known), settings, seed, context), known


def _uncensored(sample: Sample, moment: Any, found: dict[str, Floats], warn: Warn) -> Sample:
    if count := int((~np.isfinite(found["outcome"])).sum()):
        raise InputError(
            f"{count:,} row(s) have no out-of-bag censoring curve. Raise n_estimators."
        )
    if rare := int((found["followed"] < RARELY_OBSERVED).sum()):
        warn(
            Caution(
                "heavy_censoring",
                f"{rare:,} row(s) had a chance below {RARELY_OBSERVED} of staying uncensored, so "
                "they weigh heavily. A shorter horizon gives steadier estimates.",
            )
        )
    form = "min({}, {:g})" if moment.target == "rmst" else "P({} > {:g})"
    name = form.format(sample.names("outcome")[0], moment.horizon)
    outcome = Columns([name], found["outcome"][:, None])
    return replace(sample, roles=sample.roles | {"outcome": outcome})


def _prepare_rows(
    uncensoring: Uncensoring, known: Covariates, context: Context, sample: Sample
) -> Sample:
    """For the core, which has the `context` and warns; or for any partition."""
    context = Context().quiet() if sample.links else context
    found = uncensoring.transform(on_confounders(_with_treatment(sample, known)), context)
    sampled = f" This was found in a random sample of {len(sample):,} rows."

    def warn(caution: Caution) -> None:
        context.warn(caution.reworded(caution + sampled))

    return _uncensored(sample, uncensoring.moment, found, warn)


class Censored(Unconfounded):
    name = "censored"

    @classmethod
    def prepare(
        cls, sample: Sample, moment: Any, settings: ForestSettings, seed: int, context: Context
    ) -> Sample:
        def transform() -> dict[str, Floats]:
            return Uncensoring.learn(moment, nuisances).transform(nuisances.sample, context)

        nuisances = _nuisances(sample, settings, seed, context)[0]
        inputs = moment.horizon, moment.target, times_and_events(sample)
        return _uncensored(sample, moment, nuisances.remember(transform, *inputs), context.warn)

    @classmethod
    def preparation(
        cls, core: Sample, moment: Any, settings: ForestSettings, seed: int, context: Context
    ) -> Callable[[Sample], Sample]:
        nuisances, known = _nuisances(core, settings, seed, context)
        return functools.partial(
            _prepare_rows, Uncensoring.learn(moment, nuisances), known, context
        )

"""Fit the trend of a problem's means, effects or slopes, with a task for each outcome and fold."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Floats
from grf_pipeline.learners.base import MAIN, Learner, Problem, shuffled_units
from grf_pipeline.learners.linear_moment import LinearMoment
from grf_pipeline.learners.trend.chain import Job
from grf_pipeline.learners.trend.consensus import Consensus
from grf_pipeline.learners.trend.curve_priors import unit_places
from grf_pipeline.learners.trend.fits import FOLDS, Chains, Trends
from grf_pipeline.learners.trend.regression import Regression, as_regression, form_of, uncentred
from grf_pipeline.learners.trend.schedule import Result, run_chain
from grf_pipeline.learners.trend.terms import Terms, choose_knots, make_basis, to_codes
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import random_seeds
from grf_pipeline.weightings.forest.settings import ForestSettings, first_trees

MOST_ROWS = 100_000  # past these, the trend's sampling error is far below the forest's
CORE_ROWS = 16_000  # of a partitioned table, whose other rows then improve the fit
LEAN_ROWS = 50_000  # from here on, the centring fits are as good as a joint one
MOST_CELLS = 10_000_000
SWEEPS, FEWEST_SWEEPS = 600, 60
SMALL_TABLE = 4000  # rows; past these each sweep says more, so fewer are needed
LONGEST, MOST_VISITS = 3.5, 8_000_000  # a long chain's sweeps over the usual; and times its rows
THINNING = 4
BETTER_CENTRED = 1.1  # how much more than the centring fit a joint one may leave unexplained


def _assign_folds(problem: Problem, terms: int) -> tuple[Bytes, Counts]:
    """Each row's fold, and the rows that the chains take. Only a core's others have a fold."""
    place = shuffled_units(problem.sample, problem.seed, FOLDS, 1)
    most = min(CORE_ROWS if problem.is_core else MOST_ROWS, MOST_CELLS // max(terms, 1))
    last = np.partition(place, most)[most] if most < len(place) else len(place)
    taken = place <= max(last, 10 * FOLDS)
    folds = np.where(taken | problem.is_core, place % FOLDS, FOLDS)
    return folds.astype(np.uint8), np.flatnonzero(taken)


def _level_inputs(sample: Sample, allowed: list[int], queries: Queries) -> Floats:
    """What only the outcome's own level may read: the other confounders.

    Not the propensities: those of the other rows have seen a held-out row's treatment.
    """
    others = sorted(set(range(len(sample.confounders.names))) - set(allowed))
    return Terms.choose(sample.confounders, others).inputs(queries, sample.confounders)


def present_in(results: list[list[Result]], terms: Terms) -> Counts:
    """The covariates that the chains of any outcome mostly read."""
    presence = np.max([np.mean([r.presence for r in own], axis=0) for own in results], axis=0)
    return np.unique(terms.columns[presence > 0.5])


@dataclass(frozen=True)
class TrendLearner(Learner):
    """A forest's `settings` say how hard to work. `linear` is the problem's moment."""

    settings: ForestSettings
    linear: LinearMoment

    def _sweeps(self, regression: Regression) -> tuple[int, int]:
        """The usual number, and the most. More trees buy more, up to the default forest's."""
        rows, outcomes = regression.outcomes.shape
        effort = min(1.0, self.settings.n_estimators / first_trees(len(self.linear.y))) ** 0.75
        usual = SWEEPS * min(1.0, SMALL_TABLE / rows) ** 0.6
        most = np.clip(MOST_VISITS / rows, usual, LONGEST * usual)
        usual, most = (
            max(FEWEST_SWEEPS, int(own * effort / outcomes**0.5)) for own in (usual, most)
        )
        return usual, most

    def _run(self, job: Job, problem: Problem, context: Context) -> list[list[Result]]:
        """By outcome and fold. A chain that strays from the others gets a second try."""

        def run(pairs: list[tuple[int, int]], stream: str) -> dict[tuple[int, int], Result]:
            seeds = random_seeds(problem.seed, f"{problem.name} {stream}", len(pairs))
            tasks = [(*pair, seed) for pair, seed in zip(pairs, seeds, strict=True)]
            results = context.map(run_chain, tasks, job, label=f"Fitting the {problem.name} trend")
            return dict(zip(pairs, results, strict=True))

        outcomes = range(self.linear.y.shape[1])
        first = run(list(itertools.product(outcomes, range(FOLDS))), "trend")
        results = [[first[outcome, fold] for fold in range(FOLDS)] for outcome in outcomes]
        if problem.name == MAIN:
            noise = self.linear.level_variance(self.linear.level()).reshape(len(results), -1)
            judges = [Consensus(job, *own) for own in zip(results, noise.sum(axis=1), strict=True)]
            strays = [pair for pair, result in first.items() if judges[pair[0]].rejects(result)]
            for (outcome, fold), second in run(strays, "trend again").items():
                tries = results[outcome][fold], second
                results[outcome][fold] = min(tries, key=judges[outcome].distance)
        return results

    def _unexplained(self, results: list[list[Result]], rows: Counts, folds: Bytes) -> Floats:
        """All but these `rows` keep what the centring left."""
        unexplained = self.linear.y.copy()
        for outcome, fold in np.ndindex(len(results), FOLDS):
            unexplained[rows[folds == fold], outcome] = results[outcome][fold].unexplained
        return unexplained

    def fit(self, problem: Problem, context: Context) -> Trends:
        sample, linear, allowed = problem.sample, self.linear, problem.grower.allowed.tolist()
        terms = Terms.choose(sample.covariates, allowed)
        folds, rows = _assign_folds(problem, len(terms.columns))
        queries, form, lean = Queries(rows=rows), form_of(sample), len(sample) >= LEAN_ROWS
        given = None if lean else uncentred(sample, problem.moment)
        regression = as_regression(linear, form, given, lean).take(rows)
        inputs, shared = terms.inputs(queries, sample.covariates), len(terms.columns)
        if not regression.is_mean:
            inputs = np.vstack([inputs, _level_inputs(sample, allowed, queries)])
        knots = choose_knots(inputs)
        codes, sweeps = to_codes(make_basis(inputs, knots)), self._sweeps(regression)
        goes_on = problem.name == MAIN and not problem.is_core
        job = Job(regression, codes, unit_places(knots), shared, folds[rows], sweeps, goes_on)
        results, unexplained = self._run(job, problem, context), None
        if given:
            unexplained = self._unexplained(results, rows, job.folds)
            joint, centred = (
                np.average(left[rows] ** 2, axis=0, weights=regression.weights)
                for left in (unexplained, linear.y)
            )
            # The centring knows more: it was given, or it absorbed strata or many levels.
            if (joint > BETTER_CENTRED * centred).any():
                regression = as_regression(linear, form).take(rows)
                results = self._run(replace(job, regression=regression), problem, context)
                unexplained = self._unexplained(results, rows, job.folds)
        held_out = [[result.held_out for result in own] for own in results]
        final = [[result.final for result in own if result.final] for own in results] * goes_on
        if problem.is_core:  # they will be evaluated at every row of the table
            held_out = [[draws.thinned(THINNING) for draws in own] for own in held_out]
        chains = Chains(terms, knots[:shared], held_out, final, present_in(results, terms))
        return Trends(sample.covariates, chains, folds, unexplained)

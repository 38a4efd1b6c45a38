"""Propensities for averages: sharp enough to reveal a rule, and calibrated to the arms' shares.

A centring forest ranks the rows fairly well, but pulls their propensities towards the middle. So
its ranking is combined with that of a logistic regression, which sees a rule on a score, and of
deep trees, which see boxes. Isotonic regression then turns the ranks into observed shares.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.optimize
import scipy.special

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.learners.base import shuffled_units
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.solvers.mean import MeanEquations
from grf_pipeline.strategies.design.segments import deep_trees
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.features import numeric_columns
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import random_seeds

DEEP_TREES = 48
FOLDS = 5
REFITS, FEW_MEMBERS = 3, 500
MOST_LOGISTIC_ROWS, MOST_LOGISTIC_CELLS, MOST_LOGISTIC_COLUMNS = 10_000, 2_000_000, 40
FEWEST_EXPECTED = 20  # members that an even chance would have put among rows that have none
CLIFF = 15  # members among the next rows, which show that an empty stretch is no smooth tail
FEWEST_IN_TAIL = 3  # members that share the largest inverse weight
IN_END_BINS = 10  # the same, where a partitioned table is calibrated in bins
RARE = 0.1  # of an arm's share: a propensity of 0.05 with even arms


@dataclass(frozen=True)
class Arm:
    """Who is in one arm, and the centring fit's propensity."""

    member: Floats
    fitted: Floats
    sample: Sample

    @cached_property
    def weights(self) -> Floats:
        return self.sample.weights

    @cached_property
    def share(self) -> float:
        return float(np.average(self.member, weights=self.weights))

    @cached_property
    def rows_per_draw(self) -> float:
        """How many rows carry the evidence of one, given the clusters and the weights."""
        return self.sample.design_effect(self.member - self.fitted)

    @property
    def rest(self) -> "Arm":
        return replace(self, member=1 - self.member, fitted=1 - self.fitted)

    @cached_property
    def _deviation(self) -> Floats:
        return self.fitted - np.average(self.fitted, weights=self.weights)

    @cached_property
    def predictable(self) -> bool:
        """Whether the fit clearly tells members from the rest."""
        terms = self.weights * self._deviation * (self.member - self.share)
        sums = np.bincount(self.sample.units, terms)
        return bool(sums.sum() > 3 * np.sqrt((sums**2).sum()))

    @cached_property
    def found_throughout(self) -> bool:
        """Whether members are common even among the rows with the lowest fitted propensities."""
        count = max(2 * CLIFF * self.rows_per_draw / self.share, len(self.member) / 200)
        lowest = np.argsort(self.fitted, kind="stable")[: int(count)]
        weights = self.weights[lowest]
        return bool((weights * self.member[lowest]).sum() > weights.sum() * self.share / 4)

    def shrunken(self, elsewhere: Floats | None = None) -> Floats:
        """The fit, here or `elsewhere`, pulled towards the arm's share as far as it fails here."""
        spread = (self.weights * self._deviation**2).sum()
        slope = (self.weights * self._deviation * self.member).sum() / (spread or 1.0)
        fitted = self.fitted if elsewhere is None else elsewhere
        deviation = fitted - np.average(self.fitted, weights=self.weights)
        propensity = self.share + np.clip(slope, 0, 1) * deviation
        return propensity.clip(RARE * self.share, 1 - RARE * (1 - self.share))

    def log_odds(self, propensity: Floats) -> Floats:
        least = 0.01 * min(self.share, 1 - self.share)
        return scipy.special.logit(np.nan_to_num(propensity, nan=self.share).clip(least, 1 - least))


def _logistic(columns: Floats, member: Floats, weights: Floats) -> Floats:
    """The intercept and the slopes. A slight ridge keeps them finite if the arms are separable."""
    design = np.column_stack([np.ones(len(columns)), columns])
    ridge, coefficients = 0.01 * np.eye(design.shape[1]), np.zeros(design.shape[1])
    for _ in range(25):
        fitted = scipy.special.expit(design @ coefficients)
        gradient = (weights * (member - fitted)) @ design - ridge @ coefficients
        curvature = design.T * (weights * fitted * (1 - fitted)) @ design + ridge
        step = np.linalg.solve(curvature, gradient)
        coefficients += step
        if step @ gradient < 0.01:
            break
    return coefficients


def _linear_index(arm: Arm, seed: int) -> Floats:
    """Log odds that are linear in the covariates, from fits without the row's cluster."""
    sample, covariates = arm.sample, arm.sample.covariates
    rows = sample.spaced_rows(min(MOST_LOGISTIC_ROWS, MOST_LOGISTIC_CELLS // len(covariates.names)))
    table = np.column_stack([values for _, values in numeric_columns(covariates, rows)])
    seen = np.isfinite(table)
    centres = np.where(seen, table, 0).sum(axis=0) / seen.sum(axis=0).clip(1)
    table = np.where(seen, table - centres, 0)
    scales = np.where(table.std(axis=0) > 0, table.std(axis=0), np.inf)
    table /= scales
    folds = shuffled_units(sample, seed, FOLDS, 2) % FOLDS
    coefficients = np.zeros((1 + len(scales), FOLDS))
    most = min(MOST_LOGISTIC_COLUMNS, 1 + len(rows) // 20)
    for fold in range(FOLDS):
        member, weights = arm.member[rows], arm.weights[rows] * (folds[rows] != fold)
        chosen = np.argsort(-abs((weights * (member - arm.share)) @ table), kind="stable")[:most]
        coefficients[np.append(0, 1 + chosen), fold] = _logistic(table[:, chosen], member, weights)
    index = coefficients[0, folds]
    for k, (_, values) in enumerate(numeric_columns(covariates, slice(None))):
        if (slopes := coefficients[1 + k]).any():
            centred = np.where(np.isfinite(values), values - centres[k], 0)
            index += slopes[folds] * centred / scales[k]
    return index


def _steadied(arm: Arm, nuisances: Nuisances) -> Floats:
    """The centring fit, averaged with fits on other folds if a trend rests on few members."""
    members = min(arm.member.sum(), (1 - arm.member).sum())
    if not nuisances.settings.adaptive or nuisances.learners or members > FEW_MEMBERS:
        return arm.fitted
    column, seeds = (
        Columns(["arm"], arm.member[:, None]),
        random_seeds(nuisances.seed, "arm", REFITS),
    )
    fits = [replace(nuisances, seed=int(seed >> 33)).regress(column, "arm")[:, 0] for seed in seeds]
    return np.mean([arm.fitted, *fits], axis=0)


def _rank_rows(arm: Arm, nuisances: Nuisances) -> Floats:
    """Held-out log odds of the arm."""
    equations = MeanEquations(arm.member[:, None], arm.weights)
    rarer = min(arm.share, 1 - arm.share)
    trees = deep_trees(nuisances.grower, equations, rarer, DEEP_TREES, "overlap", nuisances.context)
    boxes = trees.solve(equations, Queries.training(arm.sample), nuisances.context).estimate[:, 0]
    linear = _linear_index(arm, nuisances.seed)
    fitted = _steadied(arm, nuisances)
    scores = np.column_stack([arm.log_odds(fitted), arm.log_odds(boxes), linear])
    rows = arm.sample.spaced_rows(5 * MOST_LOGISTIC_ROWS)
    # A held-out fit leans against its own row, so a negative slope would only undo the holding out.
    while True:
        intercept, *slopes = _logistic(scores[rows], arm.member[rows], arm.weights[rows])
        if min(slopes) >= 0 or len(slopes) == 1:
            return intercept + (scores * np.abs(slopes)).sum(axis=1)
        scores = np.delete(scores, np.argmin(slopes), axis=1)


def _isotonic(score: Floats, member: Floats, weights: Floats) -> Floats:
    """Each row's share of members in its step of the best rising staircase. Ties share a step."""
    places = np.unique(score, return_inverse=True)[1]
    sizes = np.bincount(places, weights) + 1e-12
    shares = np.bincount(places, weights * member) / sizes
    return scipy.optimize.isotonic_regression(shares, weights=sizes).x[places]


def _sloped(score: Floats, shares: Floats, weights: Floats) -> Floats:
    """A line through the steps' middles, so that a slight change of rank moves no weight far."""
    heights, steps = np.unique(shares, return_inverse=True)
    weights = weights + 1e-12
    middles = np.bincount(steps, weights * score) / np.bincount(steps, weights)
    return np.interp(score, middles, heights)


def _off_support(arm: Arm, score: Floats) -> Flags:
    """The rows for which no member of the arm can stand.

    Any sample has a few low-ranked rows without a member. They count if they are enough to move
    an average by about its standard error, and their propensities do not pass that off as luck;
    or if members are common right next to them.
    """
    weights = arm.weights / arm.rows_per_draw
    shares = _isotonic(score, arm.member, weights)
    enough = max(FEWEST_EXPECTED, 1.5 * np.sqrt(arm.share * weights.sum()))
    empty = shares < arm.share / enough
    even = arm.share * weights[empty].sum()
    fitted = (weights * scipy.special.expit(score))[empty].sum()
    seen = (weights * arm.member)[empty].sum()
    luck = fitted > 2 * even / enough and scipy.special.pdtr(seen, fitted) > 1e-3
    if even > enough and not luck:
        return shares < arm.share * min(RARE, 5 / enough)
    following = np.argsort(score, kind="stable")[empty.sum() : 2 * empty.sum()]
    return empty & ((weights * arm.member)[following].sum() > CLIFF)


def _calibrate(arm: Arm, score: Floats, inside: Flags) -> Floats:
    """Propensities that match the arm's share at every rank. `inside` marks the overlap."""
    propensity = _isotonic(score, arm.member, arm.weights)
    counted = inside & (arm.weights > 0)
    members, others = (np.sort(score[counted & (arm.member == value)]) for value in (1, 0))
    if min(len(members), len(others)) > FEWEST_IN_TAIL:
        low, high = members[FEWEST_IN_TAIL - 1], others[-FEWEST_IN_TAIL]
        merged = score[inside].clip(low, max(low, high))
        shares = _isotonic(merged, arm.member[inside], arm.weights[inside])
        propensity[inside] = _sloped(merged, shares, arm.weights[inside])
    return propensity


def calibration_curve(weights: Floats, members: Floats, fitted: Floats) -> tuple[Floats, Floats]:
    """Points that lead from a fit to the arm's share, given those three sums in bins of the fit."""
    weights, members, fitted = (sums[weights > 0] for sums in (weights, members, fitted))
    score = fitted / weights
    if not len(score):
        return np.zeros(1), np.full(1, 0.5)
    # The bins at either end are merged until they hold a few rows of the rarer kind.
    low = np.interp(IN_END_BINS, np.cumsum(members), score)
    high = np.interp(IN_END_BINS, np.cumsum((weights - members)[::-1]), score[::-1])
    merged = score.clip(low, max(low, high))
    return score, _sloped(merged, _isotonic(merged, members / weights, weights), weights)


def fit_propensity(arm: Arm, nuisances: Nuisances) -> tuple[Floats, Flags, Flags]:
    """The arm's propensity, the rows that lack its members, and those that have only members."""
    nobody = np.zeros(len(arm.member), bool)
    if not arm.predictable:
        return arm.shrunken(), nobody, nobody
    if arm.found_throughout and arm.rest.found_throughout:  # so a closer look would be wasted
        return _calibrate(arm, arm.fitted, ~nobody), nobody, nobody
    score = _rank_rows(arm, nuisances)
    none, only = _off_support(arm, score), _off_support(arm.rest, -score)
    return _calibrate(arm, score, ~none & ~only), none, only


def is_decided(arm: Arm, propensity: Floats, inside: Flags) -> bool:
    """Whether the overlap is only the blur of our own fit along the edge of a rule.

    A small segment that was really randomised differs from that: its propensities are level.
    """
    weights = arm.weights * inside / arm.rows_per_draw
    mixing = (weights * propensity * (1 - propensity)).sum()
    if mixing > 0.15 * arm.share * (1 - arm.share) * len(propensity) / arm.rows_per_draw:
        return False
    if mixing < CLIFF:
        return True
    share = np.average(propensity, weights=weights)
    return not inside.all() and bool(mixing < 0.8 * share * (1 - share) * weights.sum())

"""A sparse, smooth trend g(x): curves in the covariates that earn one, and one of their sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Floats
from grf_kernels.learn.backfit import Basis
from grf_pipeline.learners.backfitting import Group, choose_knots, evaluate, fit_groups, make_basis
from grf_pipeline.learners.base import shuffled_units
from grf_pipeline.learners.scalar_moment import ScalarMoment
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower

FOLDS = 5
MOST_ROWS = 100_000  # past these, the trend's sampling error is far below the forest's
MOST_CELLS = 10_000_000
MOST_PROBED_ROWS = 5_000
CELLS_PER_TASK = 2_000_000
EXPECTED_TERMS = 1.5
MOST_LEVELS, FEWEST_ROWS = 40, 20  # of a category that get a term; and of each of those
STORED_FIT = ("terms", "presence", "index", "link_knots", "link")  # in a model's file


class Trend(NamedTuple):
    """Terms are (2, terms, coefficients): posterior means, then variances."""

    terms: Floats
    presence: Floats  # each term's posterior probability
    inner: Floats  # the terms whose sum is the input of the link
    link_knots: Floats  # (1, knots), or empty without a link
    link: Floats

    def at(self, basis: Basis, part: int = 0) -> Floats:
        """g; or for `part` 1, its variance."""
        values = evaluate(basis, self.terms[part])
        if len(self.link_knots):
            outer = make_basis(evaluate(basis, self.inner)[None], self.link_knots)
            values += evaluate(outer, self.link[part])
        return values


@dataclass(frozen=True, eq=False)
class _Data(Shared):
    basis: Basis
    knots: Floats
    scalar: ScalarMoment
    folds: Bytes


def _fit_without(fold: int, data: _Data) -> Trend:
    rows = np.flatnonzero(data.folds != fold)
    basis = Basis(data.basis.cells.take(rows, 1), data.basis.shares.take(rows, 1))
    scalar = data.scalar.take(rows)
    scores = scalar.scores(scalar.level())
    group = Group.of(basis, data.knots, scalar, scores, EXPECTED_TERMS)
    fit_groups([group], scalar, scores)
    if group.sizes.sum() > 0.2 * len(rows):  # much of what looked like noise was signal
        values = group.fit.values
        group = Group.of(basis, data.knots, scalar, scores, EXPECTED_TERMS)
        group.fit.values[:] = values
        fit_groups([group], scalar, scores)
    inner, knots, link = group.fit.values.copy(), data.knots[:0], group.posterior()[:, :0]
    if (group.presence > 0.5).sum() > 1:
        inputs = evaluate(basis, inner)[None]
        knots = choose_knots(inputs)
        outer = Group.of(make_basis(inputs, knots), knots, scalar, scores, 0.5, curved=True)
        fit_groups([outer, group], scalar, scores)
        link = outer.posterior()
    return Trend(group.posterior(), group.presence, inner, knots, link)


def _choose_terms(covariates: Covariates, columns: Sequence[int]) -> Counts:
    """Each term's column and code, (2, terms). A category has a term for each common level."""
    terms = []
    for column in columns:
        if covariates.kinds[column] != "category":
            terms.append((column, 0))
            continue
        counts, codes = np.bincount(covariates.ranks[column]), covariates.commonest(column)
        codes = codes[len(codes) == 2 : MOST_LEVELS].astype(int)  # one of two levels tells all
        terms += [(column, code) for code in codes if counts[code] >= FEWEST_ROWS]
    return np.array(terms, np.int64).reshape(-1, 2).T


def _inputs(queries: Queries, covariates: Covariates, columns: Counts, codes: Counts) -> Floats:
    """(terms, queries): a number as it is, and a level as 0 or 1."""
    if queries.points is None:
        inputs = np.array([covariates.column(column, queries.rows) for column in columns.tolist()])
    else:
        inputs = queries.points.T[columns]
    inputs, levels = inputs.reshape(len(columns), len(queries)), codes > 0
    inputs[levels] = inputs[levels] == codes[levels, None]
    return inputs


def _evaluate_block(
    queries: Queries, trends: "Trends", covariates: Covariates, variance: bool
) -> Floats:
    basis = make_basis(_inputs(queries, covariates, trends.columns, trends.codes), trends.knots)
    parts = [(fit, 0) for fit in trends.fits] + [(trends.fits[FOLDS], 1)] * variance
    return np.column_stack([fit.at(basis, part) for fit, part in parts])


@dataclass(frozen=True, eq=False)
class Trends(Shared):
    """The trend without each fold of the clusters, and then with them all."""

    columns: Counts  # each term's covariate
    codes: Counts  # and its level, or 0 for a number or a date
    knots: Floats
    fits: list[Trend]
    folds: Any  # (n): a fit that has not seen the row

    @classmethod
    def of(
        cls, grower: Grower, scalar: ScalarMoment, allowed: Sequence[int], context: Context
    ) -> "Trends":
        """On the grower's sample, in the `allowed` covariates."""
        covariates = grower.sample.covariates
        columns, codes = _choose_terms(covariates, allowed)
        place = shuffled_units(grower.sample, grower.seed, FOLDS, 1)
        most = min(MOST_ROWS, MOST_CELLS // max(len(columns), 1))
        last = np.partition(place, most)[most] if most < len(place) else len(place)
        folds = np.where(place <= max(last, 10 * FOLDS), place % FOLDS, FOLDS).astype(np.uint8)
        rows = np.flatnonzero(folds < FOLDS)
        inputs = _inputs(Queries(rows=rows), covariates, columns, codes)
        knots = choose_knots(inputs)
        data = _Data(make_basis(inputs, knots), knots, scalar.take(rows), folds[rows])
        fits = list(context.map(_fit_without, range(FOLDS + 1), data))
        return cls(columns, codes, knots, fits, folds)

    def spread_by_covariate(self, sample: Sample) -> Floats:
        """The variance over the rows that each covariate's terms give the trend."""
        rows, spread = sample.spaced_rows(MOST_PROBED_ROWS), np.zeros(len(sample.covariates.names))
        inputs = _inputs(Queries(rows=rows), sample.covariates, self.columns, self.codes)
        for column in np.unique(self.columns[self.fits[FOLDS].presence > 0.01]):
            terms = self.columns == column
            basis = make_basis(inputs[terms], self.knots[terms])
            spread[column] = evaluate(basis, self.fits[FOLDS].terms[0, terms]).var()
        return spread

    def at(
        self, queries: Queries, covariates: Covariates, variance: bool, context: Context
    ) -> Floats:
        """A column for each fit, and if wanted one for the last one's variance."""
        step = max(1, CELLS_PER_TASK // max(len(self.columns), 10))
        blocks = [queries[start : start + step] for start in range(0, max(len(queries), 1), step)]
        return np.vstack(list(context.map(_evaluate_block, blocks, self, covariates, variance)))

    def state(self) -> dict[str, Any]:
        fits = [dict(zip(STORED_FIT, fit, strict=True)) for fit in self.fits]
        terms = {"columns": self.columns, "codes": self.codes, "knots": self.knots}
        return terms | {"fits": fits, "folds": self.folds}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Trends":
        fits = [Trend(*(fit[key] for key in STORED_FIT)) for fit in state["fits"]]
        return cls(state["columns"], state["codes"], state["knots"], fits, state["folds"])

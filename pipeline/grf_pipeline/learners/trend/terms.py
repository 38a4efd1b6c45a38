"""The trend's inputs: each number as it is, each common level as 0 or 1, placed among knots."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Floats
from grf_kernels.learn.evaluate import Basis, locate
from grf_kernels.learn.state import KNOTS, STEPS
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.base import Queries

LEVELS = np.array([0.002, 0.02, *np.linspace(0.07, 0.93, KNOTS - 4), 0.98, 0.998])  # of the knots
MOST_LEVELS, FEWEST_ROWS = 40, 20  # of a category that get a term; and of each of those
HALF = 0.5001  # a whole number often lies just half way between two codes, where units would tell


def choose_knots(inputs: Floats) -> Floats:
    """(terms, KNOTS), for `inputs` (terms, rows). A term without values gets zeros."""
    knots = np.zeros((len(inputs), KNOTS))
    for term, values in enumerate(inputs):
        if len(seen := np.sort(values[np.isfinite(values)])):
            distinct = np.unique(seen[(LEVELS * len(seen)).astype(int)])
            knots[term] = np.pad(distinct, (0, KNOTS - len(distinct)), "edge")
    return knots


def make_basis(inputs: Floats, knots: Floats) -> Basis:
    """`inputs` is (terms, rows)."""
    basis = Basis(np.empty(inputs.shape, np.uint8), np.empty(inputs.shape, np.float32))
    locate(np.ascontiguousarray(inputs), np.ascontiguousarray(knots), basis)
    return basis


def from_codes(codes: Bytes) -> Basis:
    cells = np.minimum(codes // STEPS, KNOTS - 1).astype(np.uint8)
    return Basis(cells, np.divide(codes - cells * np.uint8(STEPS), STEPS, dtype=np.float32))


def to_codes(basis: Basis) -> Bytes:
    return basis.cells * np.uint8(STEPS) + (basis.shares * STEPS + HALF).astype(np.uint8)


class Terms(NamedTuple):
    columns: Counts  # each term's covariate
    levels: Counts  # and its level's code, or 0 for a number or a date

    @classmethod
    def choose(cls, covariates: Covariates, columns: Sequence[int]) -> "Terms":
        terms = []
        for column in columns:
            if covariates.kinds[column] != "category":
                terms.append((column, 0))
                continue
            counts, codes = np.bincount(covariates.ranks[column]), covariates.commonest(column)
            codes = codes[len(codes) == 2 : MOST_LEVELS].astype(int)  # one of two levels tells all
            terms += [(column, code) for code in codes if counts[code] >= FEWEST_ROWS]
        return cls(*np.array(terms, np.int64).reshape(-1, 2).T.copy())

    def take(self, terms: Counts) -> "Terms":
        return Terms(self.columns[terms], self.levels[terms])

    def inputs(self, queries: Queries, covariates: Covariates) -> Floats:
        """(terms, queries)"""
        if queries.coded is not None:
            inputs = np.array([queries.coded.column(j) for j in self.columns.tolist()])
        elif queries.points is None:
            inputs = np.array([covariates.column(j, queries.rows) for j in self.columns.tolist()])
        else:
            inputs = queries.points.T[self.columns]
        inputs, is_level = inputs.reshape(len(self.columns), len(queries)), self.levels > 0
        inputs[is_level] = inputs[is_level] == self.levels[is_level, None]
        return inputs

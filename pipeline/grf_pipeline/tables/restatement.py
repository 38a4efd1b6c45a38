"""A covariate that restates the outcome or the treatment would explain it away."""

import itertools

import numpy as np
import scipy.stats

from grf_kernels.arrays import Counts, Floats
from grf_kernels.records import MISSING
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.sample import Sample

SCREENED_ROWS, COMPARED_ROWS, FEWEST_ROWS = 30, 20_000, 30
SAME_ORDER = 0.99995  # a rank correlation that last year's value of the outcome does not reach


def _suspects(table: Covariates, values: Floats, rows: Counts) -> Counts:
    """The columns that a quick look at the lowest, highest and some middle `rows` cannot clear."""
    rising = rows[np.argsort(values[rows], kind="stable")]
    spaced = rising[:: max(1, len(rising) // SCREENED_ROWS)]
    rows = np.unique(np.concatenate([rising[:SCREENED_ROWS], spaced, rising[-SCREENED_ROWS:]]))
    ranks, order = table.ranks[:, rows].astype(float), scipy.stats.rankdata(values[rows])
    seen = ranks != MISSING
    counts = seen.sum(axis=1, keepdims=True).clip(1)
    first, second = (
        seen * (side - (side * seen).sum(axis=1, keepdims=True) / counts) for side in (ranks, order)
    )
    sizes = (first**2).sum(axis=1) * (second**2).sum(axis=1)
    return np.flatnonzero((first * second).sum(axis=1) ** 2 >= 0.25 * sizes)


def _restates(ranks: Counts, values: Floats, ordered: bool, coarse: bool) -> bool:
    """Whether the `ranks` of a column follow `values` one to one; or if `coarse`, in bands."""
    ranks, values = ranks[ranks != MISSING].astype(np.int64), values[ranks != MISSING]
    covariate, role = (np.unique(column, return_inverse=True)[1] for column in (ranks, values))
    if len(covariate) < FEWEST_ROWS or not covariate.any() or not role.any():
        return False
    pairs = len(np.unique(covariate * (role.max() + 1) + role))
    if pairs == covariate.max() + 1 == role.max() + 1 <= len(covariate) / 10:
        return True
    if not ordered:
        return False
    correlation = scipy.stats.spearmanr(covariate, role).statistic
    signed = covariate * int(np.sign(correlation) or 1)
    monotone = (np.diff(signed[np.lexsort((signed, role))]) >= 0).all()
    rounded = abs(correlation) > 0.98 or (coarse and pairs == role.max() + 1)
    return bool((monotone and rounded) or abs(correlation) > SAME_ORDER)


def refuse_restatements(sample: Sample, unchosen: bool = False) -> None:
    """Stop at a covariate or control that is a role in another unit, or its logarithm.

    Among `unchosen` covariates, which the user never listed, bands of the outcome count too.
    """
    rows = sample.spaced_rows(COMPARED_ROWS)
    for role in ("outcome", "treatment", "instrument"):
        if not (columns := sample.roles.get(role)):
            continue
        labelled, coarse = bool(columns.labels), unchosen and role == "outcome"
        series = [columns.values.argmax(axis=1).astype(float)] if labelled else columns.values.T
        named_series = zip(columns.names, series, strict=False)
        tables = filter(None, (sample.covariates, sample.controls))
        for (name, values), table in itertools.product(named_series, tables):
            # Labels have no order that a correlation could show.
            alike = np.flatnonzero(table.level_counts == len(np.unique(values[rows])))
            unordered = (column for column in alike if labelled or column in table.categorical)
            for column in sorted({*_suspects(table, values, rows), *unordered}):
                ordered = table.kinds[column] != "category" and not labelled
                if _restates(table.ranks[column, rows], values[rows], ordered, coarse):
                    raise InputError(
                        f"The covariate {table.names[column]!r} restates the {role}"
                        f"{f' {name!r}' * (not labelled)}, and would explain it away. Leave it "
                        "out of the covariates."
                    )

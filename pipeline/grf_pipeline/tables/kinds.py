"""Tell a covariate's kind from its column, and read it as numbers."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.cautions import Warn
from grf_pipeline.runtime.errors import InputError, issue_warning
from grf_pipeline.tables.cell_text import CLOCK, MISSING_WORDS, TEXT, as_text, normalised_text, tidy
from grf_pipeline.tables.columns import to_numbers
from grf_pipeline.tables.dates import DATE, DateReader, to_days

Kind = Literal["number", "date", "category"]
MOST_LEVELS = 100_000
UNSEEN = 0.0  # the code of a level that the training data lack
# Also 12% and $1 200, and durations; but not a band such as (18, 25].
_NUMBER_LIKE = rf"(?:\W*\d(?:[\d.' ]|,\d)*(?:e[+-]?\d+)?\W*|(?:-?\d+ days?,? )?{CLOCK})"


class Covariate(NamedTuple):
    """One column, read."""

    kind: Kind
    values: Floats  # a date's is its day number, and a category's its code
    labels: list[str]  # of a category's codes 1, 2, …
    day_first: bool | None = None  # the order that a date's text showed, if any


def to_level_codes(column: pd.Series, labels: list[str]) -> Floats:
    """Codes count from 1 along `labels`. A blank is NaN, and any other level is `UNSEEN`.

    Examples
    --------
    >>> to_level_codes(pd.Series(["b", "new", None]), ["a", "b"]).tolist()
    [2.0, 0.0, nan]
    """
    positions, distinct = pd.factorize(column)
    text, known = tidy(pd.Series(distinct, name=column.name)), pd.Index(labels, dtype=TEXT)
    if not known.str.match(r"0\d").any():  # training saw 007 as 7, if it saw it as a number
        text = text.str.replace(r"^0+(\d+)$", r"\1", regex=True)
    codes = known.get_indexer(text) + 1.0
    codes[(codes == UNSEEN) & text.str.lower().isin(MISSING_WORDS).to_numpy()] = np.nan
    return np.append(codes, np.nan)[positions]


def _levels(column: pd.Series) -> list[str]:
    """In order of appearance, which no spelling can change."""
    labels = normalised_text(pd.Series(column.unique(), name=column.name)).dropna().unique()
    if len(labels) > MOST_LEVELS:
        raise InputError(
            f"Column {column.name!r} has {len(labels):,} categories; the limit is "
            f"{MOST_LEVELS:,}. If it is an id, leave it out of the covariates."
        )
    return labels.tolist()


def _is_declared_category(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.ArrowDtype):
        return pa.types.is_dictionary(column.dtype.pyarrow_dtype)
    return isinstance(column.dtype, pd.CategoricalDtype)


def kind_of_text(column: pd.Series) -> Kind:
    """What most of a text column's cells look like.

    Examples
    --------
    >>> kind_of_text(pd.Series(["12%", "7%", "unknown"]))
    'number'
    """
    positions, distinct = pd.factorize(as_text(column))
    text = normalised_text(pd.Series(distinct)).str.lower()
    counts = np.bincount(positions[positions >= 0], minlength=len(text)) * text.notna().to_numpy()
    if 2 * counts[text.str.match(DATE, na=False)].sum() >= counts.sum() > 0:
        return "date"
    numbers = counts[text.str.fullmatch(_NUMBER_LIKE, na=False)].sum()
    return "number" if 2 * numbers >= counts.sum() else "category"


def _read_dates(column: pd.Series, warn: Warn) -> Covariate:
    reader = DateReader(warn=warn)
    return Covariate("date", to_days(reader.read(column)), [], reader.day_first)


def read_covariate(column: pd.Series, warn: Warn = issue_warning) -> Covariate:
    """Read a column as the kind that its type declares, or that most of its cells are.

    Examples
    --------
    >>> read_covariate(pd.Series(["north", "south", "north"]))[:3]
    ('category', array([1., 2., 1.]), ['north', 'south'])
    """
    if column.dtype.kind == "M":
        return _read_dates(column, warn)
    if not _is_declared_category(column):
        try:
            return Covariate("number", to_numbers(column), [])
        except InputError as error:
            if pd.api.types.is_complex_dtype(column):
                raise
            if (kind := kind_of_text(column)) == "date":
                return _read_dates(column, warn)
            if kind == "number":
                raise InputError(
                    f"{error} If it holds categories, list it in data.categorical, or in Python "
                    'give it the dtype "category".'
                ) from None
    labels = _levels(column)
    return Covariate("category", to_level_codes(column, labels), labels)

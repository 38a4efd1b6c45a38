"""Columns that tell rows apart rather than describe them, and so are no default covariates."""

import re
from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.cell_text import normalised_text
from grf_pipeline.tables.columns import normalised_name, to_numbers
from grf_pipeline.tables.kinds import kind_of_text

SERIAL, ID, UNIQUE_TEXT = "a serial number", "an id", "text that differs in every row"
COMPOSITE = "a struct, list or binary column"
FEWEST_ROWS = 20  # in fewer, a real covariate may well have no value twice
ROWS_SEEN = 200  # to rule most columns out at little cost
NEARLY_ALL = 0.95
_UNIT = (
    "user|customer|cust|client|account|member|person|individual|household|hh|respondent|resp"
    "|subject|subj|participant|patient|student|pupil|employee|case|order|visitor|session"
)
_ID_NAME = re.compile(rf"(?:.* )?(?:id|uuid|guid|key|identifier)|id .*|(?:{_UNIT}|[pu])id|{_UNIT}")
_NUMBERED_NAME = re.compile(r".+ (?:no|nr|num|number|code)|seqn")
_ROW_NAME = re.compile(
    r"(?:(?:row|record|rec|obs|observation|line|serial|seq|sequence)"
    r" ?(?:id|no|nr|num|number|index|names?)?"
    r"|index|idx|no|nr|number|unnamed \d+|level 0|index level \d+)(?: \d+)?"
)
_MEASURE_NAME = re.compile(
    r"\b(?:year|yr|month|week|day|date|time|timestamp|hour|minute|period|quarter|wave|age|dose"
    r"|income|salary|wage|price|amount|score|rank|size|count|distance|t)s?\b"
)


def name_words(name: str) -> str:
    """A column's name as lower-case words.

    Examples
    --------
    >>> name_words("CustomerID"), name_words("row.no")
    ('customer id', 'row no')
    """
    return normalised_name(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", name))


def _numbers(column: pd.Series) -> Floats | None:
    """Its filled cells, if they all read as numbers."""
    with suppress(InputError):
        values = to_numbers(column)
        return values[~np.isnan(values)]
    return None


def _counts_rows(values: Floats, name: str) -> bool:
    """Measurements repeat long before they fill their range, unless there is one row for each."""
    low, high = values.min(), values.max()
    years = low >= 1800 and high <= 2100
    if len(values) < FEWEST_ROWS or years or _MEASURE_NAME.search(name):
        return False
    return high - low < 1.25 * len(values) and len(np.unique(values)) == len(values)


def _may_identify(column: pd.Series, named: bool) -> bool:
    """A glance at the first rows: no fractions and, unless the name hints at an id, no repeats."""
    if column.dtype.kind in "bmMc":
        return False
    with suppress(TypeError, ValueError):
        if float(column.array[0]) % 1 > 0:
            return False
    if named:
        return True
    head = column.array[:ROWS_SEEN]
    return len(head) >= FEWEST_ROWS and len(head.unique()) >= len(head) / 2


def why_identifier(column: pd.Series) -> str | None:
    """Say whether a column is a serial number, an id or text that is unique to each row.

    None means that it may be a covariate. A name such as `customer_id` lowers the bar.

    Examples
    --------
    >>> [why_identifier(pd.Series(range(18, 78), name=name)) for name in ("x", "age")]
    ['a serial number', None]
    """
    name = name_words(str(column.name))
    row_name, id_name = _ROW_NAME.fullmatch(name), _ID_NAME.fullmatch(name)
    named = bool(row_name or id_name or _NUMBERED_NAME.fullmatch(name))
    if not _may_identify(column, named):
        return None
    kind = "number" if column.dtype.kind in "iuf" else kind_of_text(column.iloc[:ROWS_SEEN])
    numbers = _numbers(column) if kind != "date" else None
    # Text reads as numbers if it holds durations; and a stray word among numbers is an error.
    if kind != ("category" if numbers is None else "number"):
        return None
    if numbers is not None:
        if len(numbers) < 3 or not np.isfinite(numbers).all() or (numbers % 1).any():
            return None
        if row_name and np.mean(np.diff(numbers) == 1) >= NEARLY_ALL:
            return SERIAL  # which may start again in each part
        if not named:
            return SERIAL if _counts_rows(numbers, name) else None
    cells = column.dropna() if column.dtype.kind in "iuf" else normalised_text(column).dropna()
    # A customer may have two rows. A store with many is a stratum, and so a real covariate.
    if len(cells) < (3 if named else FEWEST_ROWS):
        return None
    share = 0.5 if id_name and len(cells) >= FEWEST_ROWS else NEARLY_ALL
    if cells.nunique() < share * len(cells):
        return None
    return SERIAL if row_name else ID if named else UNIQUE_TEXT


def default_covariates(
    table: pd.DataFrame, roles: Collection[str] = (), keep: Collection[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """A `Source` frame's covariates, unless the user lists others; and why any are left out.

    `roles` are its columns that have another role. `keep` are those that the user has named as
    covariates in some other way.
    """
    used, names, left_out = {*roles, *table.attrs["index"]}, [], {}
    for name, column in table.items():
        if name in used:
            continue
        if reason := name not in keep and why_identifier(column):
            left_out[name] = reason
        else:
            names.append(name)
    return names, left_out | dict.fromkeys(table.attrs["composite"], COMPOSITE)

"""Guess a file's outcome, treatment and id from its columns' names and values."""

import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from grf_pipeline.errors import InputError
from grf_pipeline.outputs.exports import RESERVED
from grf_pipeline.tables.columns import role_numbers
from grf_pipeline.tables.identifiers import ID, UNIQUE_TEXT, name_words
from grf_pipeline.tables.kinds import read_covariate

MOST_ARMS = 10
# Words in a name, from the surest hint to the weakest.
_OUTCOME_HINTS = [
    r"\boutcome\b|^(?:y|target|response|label)$",
    r"\b(?:spend|spent|revenue|sales|profit|conver(?:ted|sion)|churn(?:ed)?|purchased?|retained)\b",
    r"\b(?:score|result|earnings|yield|clicked|clicks|post)\b",
]
_TREATMENT_HINTS = [
    r"\b(?:treat\w*|trt|intervention|arm|variant)\b|^w$",
    r"\b(?:assign\w*|expos\w*|dose|campaign|promo\w*|coupon)\b"
    r"|^(?:d|(?:test |study |experiment\w* )?(?:group|condition))$",
]
_BEFORE_TREATMENT = re.compile(r"\b(?:pre|prior|prev\w*|past|last|baseline|before|lag\w*)\b")


@dataclass(frozen=True)
class Column:
    """What `grf init` knows of one column.

    Examples
    --------
    >>> Column.of(pd.Series(["treated", "control", "treated"], name="arm")).binary
    True
    """

    name: str
    kind: str  # a covariate's kind, or why the column is unusable
    levels: int = 0  # distinct values
    blanks: int = 0
    binary: bool = False  # whether it reads as 0 and 1
    worded: bool = False  # whether its words name a treated and a control arm

    @classmethod
    def of(cls, cells: pd.Series) -> "Column":
        """Describe a column of a file."""
        try:
            read = read_covariate(cells)
        except InputError as error:
            return cls(str(cells.name), f"unusable as it is. {' '.join(str(error).split())}")
        blank = np.isnan(read.values)
        levels = len(np.unique(read.values[~blank]))
        binary, worded = (
            levels == 2 and _is_binary(cells, own) for own in ("outcome", "treatment")
        )
        return cls(str(cells.name), read.kind, levels, int(blank.sum()), worded, worded > binary)


def _is_binary(cells: pd.Series, role: str) -> bool:
    with suppress(InputError):
        values = role_numbers(cells, role)
        return set(values[~np.isnan(values)]) == {0, 1}
    return False


def _hint(column: Column, hints: list[str]) -> int:
    """0 if the name gives none; more for a surer one."""
    words = name_words(column.name)
    found = (len(hints) - rank for rank, hint in enumerate(hints) if re.search(hint, words))
    return -1 if _BEFORE_TREATMENT.search(words) else next(found, 0)


def guess_roles(columns: list[Column]) -> tuple[Column | None, Column | None]:
    """The likely outcome and treatment. Where names give no hint, later columns are likelier.

    Parameters
    ----------
    columns : Those that are neither ids nor serial numbers.

    Examples
    --------
    >>> columns = [Column("spend", "number", 500), Column("age", "number", 40)]
    >>> guess_roles(columns)[0].name
    'spend'
    """
    varying = [column for column in reversed(columns) if column.levels > 1]

    def treatment_hint(column: Column) -> int:
        return _hint(column, _TREATMENT_HINTS) + 2 * column.worded

    def as_outcome(column: Column) -> tuple[bool, int, bool, bool]:
        hint = _hint(column, _OUTCOME_HINTS)
        return hint > 0 or treatment_hint(column) <= 0, hint, not column.blanks, not column.binary

    def as_treatment(column: Column) -> tuple[float, bool]:
        # A weak hint in a name does not outweigh a column of 0 and 1.
        return treatment_hint(column) + 1.5 * column.binary, not column.blanks

    def may_be_treatment(column: Column) -> bool:
        if treatment_hint(column) <= 0:
            return column.binary and not column.blanks
        return column.kind == "number" or (column.kind == "category" and column.levels <= MOST_ARMS)

    numbers = [own for own in varying if own.kind == "number" or (own.binary and not own.worded)]
    outcome = max(numbers, key=as_outcome, default=None)
    treatments = [own for own in varying if own is not outcome and may_be_treatment(own)]
    return outcome, max(treatments, key=as_treatment, default=None)


def guess_id(identifiers: dict[str, str]) -> str | None:
    """The column that best names the rows. A row number names nothing that `row` does not.

    Parameters
    ----------
    identifiers : What each of a file's identifying columns is.

    Examples
    --------
    >>> guess_id({"index": "a serial number", "customer_id": "an id"})
    'customer_id'
    """
    usable = {name: what for name, what in identifiers.items() if name not in RESERVED}
    return next(
        (name for kind in (ID, UNIQUE_TEXT) for name in usable if usable[name] == kind), None
    )

"""Guess a file's outcome, treatment and id from its columns' names and values."""

import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from grf_pipeline.publish.exports import RESERVED
from grf_pipeline.runtime.cautions import Warn
from grf_pipeline.runtime.errors import InputError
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
    """What `grf init` knows of one column."""

    name: str
    kind: str  # a covariate's kind, or why the column is unusable
    levels: int = 0  # distinct values
    blanks: int = 0
    binary: bool = False  # whether it reads as 0 and 1
    named_arms: bool = False  # whether its values name a treated and a control arm

    @classmethod
    def of(cls, cells: pd.Series, warn: Warn) -> "Column":
        """Describe a column of a file."""
        try:
            read = read_covariate(cells, warn)
        except InputError as error:
            return cls(str(cells.name), f"unusable as it is. {' '.join(str(error).split())}")
        blank = np.isnan(read.values)
        levels = len(np.unique(read.values[~blank]))
        zero_one = levels == 2 and _is_binary(cells, "outcome")
        binary = levels == 2 and _is_binary(cells, "treatment")  # which also reads "control" as 0
        return cls(str(cells.name), read.kind, levels, int(blank.sum()), binary, binary > zero_one)


def _is_binary(cells: pd.Series, role: str) -> bool:
    with suppress(InputError):
        values = role_numbers(cells, role)
        return set(values[~np.isnan(values)]) == {0, 1}
    return False


def _hint(column: Column, hints: list[str]) -> int:
    """0 if the name gives none; more for a surer one."""
    name = name_words(column.name)
    scores = (len(hints) - rank for rank, hint in enumerate(hints) if re.search(hint, name))
    return -1 if _BEFORE_TREATMENT.search(name) else next(scores, 0)


def guess_roles(columns: list[Column]) -> tuple[Column | None, Column | None]:
    """The likely outcome and treatment. Where names give no hint, later columns are likelier."""
    varying = [column for column in reversed(columns) if column.levels > 1]

    def treatment_hint(column: Column) -> int:
        return _hint(column, _TREATMENT_HINTS) + 2 * column.named_arms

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

    def may_be_outcome(column: Column) -> bool:
        return column.kind == "number" or (column.binary and not column.named_arms)

    outcome = max(filter(may_be_outcome, varying), key=as_outcome, default=None)
    treatments = filter(may_be_treatment, (column for column in varying if column is not outcome))
    return outcome, max(treatments, key=as_treatment, default=None)


def guess_id(identifiers: dict[str, str]) -> str | None:
    """The column that best names the rows. A row number names nothing that `row` does not."""
    usable = {name: what for name, what in identifiers.items() if name not in RESERVED}
    return next(
        (name for kind in (ID, UNIQUE_TEXT) for name in usable if usable[name] == kind), None
    )

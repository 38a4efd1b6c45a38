"""A condition on rows, written as in SQL's WHERE. It is parsed here, and never run as code.

As in SQL, a comparison with a blank is neither true nor false, and does not select the row.
"""

import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from grf_pipeline.runtime.errors import InputError, blaming
from grf_pipeline.tables.cell_text import MISSING_WORDS, TEXT, TRUTH_WORDS, normalised_text, tidy
from grf_pipeline.tables.columns import find_column, normalised_name, to_numbers
from grf_pipeline.tables.dates import DATE, DateReader, to_days

MOST_CHARACTERS, MOST_NESTING = 1_000_000, 50
MOST_DIGITS = 15  # that a float holds. A longer whole number is compared as text
_TOKEN = re.compile(
    r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|[<>=!]=|<>|[<>=(),\[\]&|]|[^\s<>=!(),\[\]&|'"`]+|\S"""
)
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?"
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
Value = float | str


@dataclass
class _Test:
    """One column's: that it is "in" the values, "blank", or in one of _ORDERS to the value."""

    name: str
    relation: str
    values: list[Value]
    _dates: DateReader = field(default_factory=DateReader)

    def _comparable(self, column: pd.Series) -> tuple[pd.Series, list[Any]]:
        """The cells and the values, both as numbers or both as text."""
        if all(isinstance(value, float) for value in self.values):
            return pd.Series(to_numbers(column)), self.values
        given = tidy(pd.Series(self.values, name=self.name, dtype=object))
        if column.dtype.kind == "M" or given.str.lower().str.match(DATE).all():
            days = to_days(DateReader().read(given)).tolist()
            return pd.Series(to_days(self._dates.read(column))), days
        if self.relation in _ORDERS and given.str.fullmatch(_NUMBER).all():
            return pd.Series(to_numbers(column)), to_numbers(given).tolist()
        text = tidy(column).reset_index(drop=True)
        return text.mask(text.str.lower().isin(MISSING_WORDS) & ~text.isin(given)), given.tolist()

    def holds(self, column: pd.Series) -> Any:
        if self.relation == "blank":
            return pd.array(normalised_text(column).isna(), "boolean")
        cells, values = self._comparable(column)
        order = _ORDERS.get(self.relation)
        met = order(cells, values[0]) if order else cells.isin(values)
        return pd.arrays.BooleanArray(np.array(met, bool), np.array(cells.isna()))


class _Joined(NamedTuple):
    word: str  # "and", "or" or "not"
    parts: list[Any]


def _unquoted(token: str) -> str | None:
    mark = token[0]
    return token[1:-1].replace(2 * mark, mark) if mark in "'\"`" and token[1:] else None


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(text))]  # a stack
        self.names: list[str] = []

    def _accept(self, *words: str) -> str | None:
        return self._tokens.pop().lower() if self._tokens[-1].lower() in words else None

    def _refuse(self, wanted: str) -> InputError:
        found = repr(self._tokens[-1]) if self._tokens[-1] else "the end"
        return InputError(
            f"expected {wanted}, but found {found}. Write it like: age >= 18 and "
            "region in ('north', 'east') and \"sign-up date\" < '2024-01-31'."
        )

    def _require(self, wanted: str, *words: str) -> str:
        if (found := self._accept(*words)) is None:
            raise self._refuse(wanted)
        return found

    def _value(self) -> Value:
        token = self._tokens[-1].lower()
        value: Value | None = _unquoted(self._tokens[-1] or " ")
        if re.fullmatch(rf"\d{{4}}-\d\d-\d\d|-?\d{{{MOST_DIGITS + 1},}}", token):
            value = token
        elif re.fullmatch(_NUMBER, token) or token in ("true", "false"):
            value = TRUTH_WORDS[token] if token in TRUTH_WORDS else float(token)
        if value is None:
            raise self._refuse("a number, or text in quotes")
        self._tokens.pop()
        return value

    def _list(self) -> list[Value]:
        closing, values = {"(": ")", "[": "]"}[self._require("a list", "(", "[")], [self._value()]
        while self._require(f"a comma or {closing}", ",", closing) == ",":
            values.append(self._value())
        return values

    def _test(self) -> Any:
        token = self._tokens[-1]
        if not (name := _unquoted(token or " ") or (re.match(r"\w", token) and token)):
            raise self._refuse("a column's name")
        self._tokens.pop()
        self.names.append(name)
        if self._accept("is"):
            negated, test = bool(self._accept("not")), _Test(name, "blank", [])
            self._require("null", "null", "none", "blank")
            return _Joined("not", [test]) if negated else test
        negated = bool(self._accept("not"))
        found = self._relation(name)
        return _Joined("not", [found]) if negated else found

    def _relation(self, name: str) -> Any:
        word = self._require("a comparison", "in", "between", "=", "==", "!=", "<>", *_ORDERS)
        if word == "between":
            lowest = _Test(name, ">=", [self._value()])
            self._require("and", "and")
            return _Joined("and", [lowest, _Test(name, "<=", [self._value()])])
        values = self._list() if word == "in" else [self._value()]
        test = _Test(name, word if word in _ORDERS else "in", values)
        return _Joined("not", [test]) if word in ("!=", "<>") else test

    def _factor(self, depth: int) -> Any:
        if depth > MOST_NESTING:
            raise InputError(f"it is nested more than {MOST_NESTING} deep. Simplify it.")
        if self._accept("not"):
            return _Joined("not", [self._factor(depth + 1)])
        if not self._accept("("):
            return self._test()
        inner = self._either(depth + 1)
        self._require("a closing bracket", ")")
        return inner

    def _series(self, part: Callable[[], Any], *words: str) -> _Joined:
        parts = [part()]
        while self._accept(*words):
            parts.append(part())
        return _Joined(words[0], parts)

    def _either(self, depth: int) -> _Joined:
        def both() -> _Joined:
            return self._series(lambda: self._factor(depth), "and", "&")

        return self._series(both, "or", "|")

    def parse(self) -> _Joined:
        tree = self._either(0)
        self._require("and, or, or the end", "")
        return tree


def _truth(node: Any, frame: pd.DataFrame) -> Any:
    """True, false or unknown for each row. A column that the frame lacks is unknown."""
    if isinstance(node, _Test):
        if normalised_name(node.name) not in map(normalised_name, frame.columns):
            return pd.array([None] * len(frame), "boolean")
        return node.holds(frame[find_column(frame, node.name)])
    parts = (_truth(part, frame) for part in node.parts)
    if node.word == "not":
        return ~next(parts)
    return functools.reduce(operator.and_ if node.word == "and" else operator.or_, parts)


class RowFilter:
    """The condition in `text`. Errors name it as `key`.

    Examples
    --------
    >>> adults = RowFilter("age >= 18 and town != 'Oslo'")
    >>> adults.select(pa.table({"age": [17, 30, 40], "town": ["Rome", "Rome", None]})).to_pydict()
    {'age': [30], 'town': ['Rome']}
    """

    def __init__(self, text: str, key: str = "data.filter") -> None:
        self.key = key
        with blaming(key):
            if len(text) > MOST_CHARACTERS:
                raise InputError(f"it has over {MOST_CHARACTERS:,} characters. Shorten it.")
            self._tree = (parser := _Parser(text)).parse()
        self.names = list(dict.fromkeys(parser.names))

    def may_select(self, keys: list[dict[str, str | None]]) -> list[bool]:
        """For each part: whether any row with its partition values could be selected."""
        with blaming(self.key):
            frame = pd.DataFrame(keys, index=range(len(keys)), dtype=TEXT)
            return _truth(self._tree, frame).to_numpy(bool, na_value=True).tolist()

    def select(self, table: pa.Table) -> pa.Table:
        with blaming(self.key):
            heading = pd.DataFrame(columns=table.column_names)
            used = table.select(list({find_column(heading, name) for name in self.names}))
            options = {"date_as_object": False, "integer_object_nulls": True}
            frame = used.to_pandas(ignore_metadata=True, **options)
            return table.filter(_truth(self._tree, frame).to_numpy(bool, na_value=False))

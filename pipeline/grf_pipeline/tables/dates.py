"""Dates as people write them, and as days since 1970."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.errors import InputError, issue_warning
from grf_pipeline.tables.cell_text import normalised_text

YEAR = 365.25  # days
_DAY, _EPOCH = np.timedelta64(1, "D"), np.datetime64(0, "us")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR_FIRST = r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
_YEAR_LAST = r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
_BEFORE_YEAR = rf"(?:\d\d?[-/.]\d\d?[-/.]|\d\d?[- ]?{_MONTH}[- ,]*|{_MONTH}\.? \d\d?,? )"
_SHORT_YEAR = rf"(?i)^({_BEFORE_YEAR})(\d\d)\b"
DATE = rf"(?:{_YEAR_FIRST}|{_BEFORE_YEAR}(?:\d{{4}}|\d\d\b))"  # the start of one, in lower case


def day_numbers(moments: Any) -> Floats:
    """NumPy's datetimes as days since 1970."""
    return (np.asarray(moments, "datetime64[us]") - _EPOCH) / _DAY


def today() -> float:
    """The end of today wherever it ends last, in days since 1970.

    Examples
    --------
    >>> today() > 20_000
    True
    """
    return float(day_numbers(np.datetime64("now"))) + 1


def to_days(moments: pd.Series) -> Floats:
    """Timestamps as days since 1970, in UTC. A time without a zone is taken as UTC.

    Examples
    --------
    >>> to_days(pd.to_datetime(pd.Series(["1970-01-02 12:00"]))).tolist()
    [1.5]
    """
    stamps = pa.array(moments, from_pandas=True).cast(pa.timestamp("us"), safe=False)
    return day_numbers(stamps.to_numpy(zero_copy_only=False))


def show_date(days: float) -> str:
    """Days since 1970 as a date, with its time unless that is midnight.

    Examples
    --------
    >>> show_date(1.5), show_date(2_932_896)
    ('1970-01-02 12:00:00', '9999-12-31')
    """
    moment = np.datetime64(round(days * 86400), "s")
    return str(moment).replace("T", " ").removesuffix(" 00:00:00")


def _parse(text: pd.Series) -> Any:
    """Dates whose year has four digits, and comes first unless the month is a word; else NaT."""
    with suppress(pa.ArrowInvalid):  # plain ISO dates, of any century
        return pa.array(text).cast(pa.timestamp("us")).to_numpy(zero_copy_only=False).copy()
    # pandas would swap the day and the month of 2024-13-01, rather than refuse it.
    sound = text.str.lower().str.match(DATE, na=False)
    sound &= ~text.str.match(r"\d{4}-(?:1[3-9]|[2-9]\d)", na=False)
    moments = pd.to_datetime(text.where(sound), format="mixed", utc=True, errors="coerce")
    return np.array(moments.dt.tz_localize(None), "datetime64[us]")


def _unclear_dates(name: Any, problem: str) -> InputError:
    return InputError(f"Column {name!r} {problem}. Write them as 2024-01-31.")


@dataclass
class DateReader:
    """Reads one column's dates, batch after batch, and learns whether its day comes first.

    `day_first` is assumed unless the dates show another order. `latest` is the last day, counted
    from 1970, that a two-digit year can stand for, and `warn` hears of doubtful such years.

    Examples
    --------
    >>> reader = DateReader()
    >>> _ = reader.read(pd.Series(["31/01/2024"]))
    >>> str(reader.read(pd.Series(["03/04/2024"]))[0])
    '2024-04-03 00:00:00'
    """

    day_first: bool | None = None
    latest: float = field(default_factory=today)
    warn: Warn = issue_warning
    _in_use: bool = False  # whether earlier rows were read in this order

    def _refuse_year_first(self, fields: Any, example: str, name: Any) -> None:
        """Read as day first, 24-01-31 and its neighbours would fall in 1931 and in 2001 to now."""
        this_year, (first, _, last) = int(show_date(today())[2:4]), fields
        days_of_a_month = len(set(last)) >= 20 and last.min() >= 1 and this_year < last.max() <= 31
        if days_of_a_month and first.max() <= this_year:
            problem = f"has dates such as {example!r}, whose year may come first or last"
            raise _unclear_dates(name, problem)

    def _settle_order(self, dates: pd.Series) -> None:
        fields = dates.str.extract(f"^{_YEAR_LAST}").astype(int).to_numpy().T
        first, second, _ = fields
        self._refuse_year_first(fields, dates.iloc[0], dates.name)
        proofs = {
            order: dates[late].iloc[0]
            for order, late in ((True, first > 12), (False, second > 12))
            if late.any()
        }
        if len(proofs) == 2 or (self._in_use and proofs and self.day_first not in proofs):
            problem = "has the day first in some dates and the month first in others"
            examples = " and ".join(map(repr, proofs.values()))
            raise _unclear_dates(dates.name, f"{problem}, such as {examples}")
        self.day_first = next(iter(proofs), self.day_first)
        self._in_use |= bool((first != second).any())
        if self.day_first is None and self._in_use:
            example = dates[first != second].iloc[0]
            doubt = "which do not show whether the day or the month comes first"
            raise _unclear_dates(dates.name, f"has dates such as {example!r}, {doubt}")

    def _in_century(self, text: pd.Series, century: int) -> Any:
        """Rewritten with the year first, a date can be read one way only."""
        # A replacement cannot set digits right after a group's number, so a mark parts them.
        text = text.str.replace(_SHORT_YEAR, rf"\1§{century}\2", regex=True).str.replace("§", "")
        order = r"\3-\2-\1" if self.day_first else r"\3-\1-\2"
        text = text.str.replace(f"^{_YEAR_LAST}", order, regex=True)
        text = text.str.replace(f"^{_YEAR_FIRST}", r"\1-\2-\3", regex=True)
        text = text.str.replace(r"^(\d{4})-(\d)-", r"\1-0\2-", regex=True)
        return _parse(text.str.replace(r"^(\d{4}-\d\d)-(\d)\b", r"\1-0\2", regex=True))

    def _read_text(self, text: pd.Series) -> Any:
        if text.dropna().str.match(r"\d{4}-\d\d-\d\d").all():
            return _parse(text)
        if (numeric := text.str.match(_YEAR_LAST, na=False)).any():
            self._settle_order(text[numeric])
        moments = self._in_century(text, 20)
        short = text.str.lower().str.match(rf"{_BEFORE_YEAR}\d\d\b", na=False).to_numpy()
        if (future := short & (day_numbers(moments) > self.latest)).any():
            moments[future] = self._in_century(text[future], 19)
            ages = (self.latest - day_numbers(moments[short])) / YEAR
            if (ages > 90).any() and (ages < 10).any():
                self.warn(
                    Caution(
                        "two_digit_years",
                        f"{text.name!r} has two-digit years, which are read as past ones: the "
                        f"earliest is {np.nanmin(moments[short]).astype('datetime64[D]')}. If "
                        "some lie in the future, write four digits.",
                    )
                )
        return moments

    def read(self, column: pd.Series) -> pd.Series:
        """The column as timestamps. A cell that is neither a date nor a blank is an error."""
        if column.dtype.kind == "M":
            return column
        if pd.api.types.is_numeric_dtype(column) and column.notna().any():
            raise _unclear_dates(column.name, "must hold dates, but has numbers")
        positions, distinct = pd.factorize(column, use_na_sentinel=False)
        text = normalised_text(pd.Series(distinct, name=column.name))
        moments = self._read_text(text)
        if (bad := text.notna().to_numpy() & np.isnat(moments)).any():
            row = int(np.argmax(bad[positions]))
            raise InputError(
                f"Column {column.name!r} must hold dates, but has {text[positions[row]]!r} in data "
                f"row {row + 1}. Write it as 2024-01-31, or leave the column out."
            )
        return pd.Series(moments[positions], column.index, name=column.name)

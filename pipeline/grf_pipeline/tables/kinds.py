"""Tell a covariate's kind from its column, and read dates and categories as numbers."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.errors import InputError
from grf_pipeline.tables.columns import MISSING_WORDS, to_numbers

Kind = Literal["number", "date", "category"]
MOST_LEVELS = 100_000
UNSEEN = 0.0  # the code of a level that the training data lack
EPOCH = pd.Timestamp(0, unit="s", tz="UTC")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY_AND_MONTH = r"(\d\d?)[-/.](\d\d?)[-/.](?:\d\d){1,2}\b"
_DATE = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_DAY_AND_MONTH}"
    rf"|\d\d?[- ]?{_MONTH}[- ,]*\d\d|{_MONTH}\.? \d\d?,? \d{{4}}"
)
_NUMBER_LIKE = r"\W*\d[\d.,' \x{a0}\x{202f}]*(e[+-]?\d+)?\W*"  # also 12% and $1 200


def to_text(column: pd.Series) -> pd.Series:
    """Blanks are missing, and 5, 5.0 and "5" are one level, as are Unicode's twin spellings."""
    text = (
        column.astype("str")
        .str.normalize("NFKC")
        .str.strip()
        .str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
    )
    return text.mask(text.str.lower().isin(MISSING_WORDS))


def _day_comes_first(text: pd.Series, name: Any) -> bool:
    first, second = text.str.extract(f"^{_DAY_AND_MONTH}").dropna().astype(int).to_numpy().T
    if (first > 12).any() != (second > 12).any():
        return bool((first > 12).any())
    if (first != second).any():
        example = text[text.str.match(_DAY_AND_MONTH)].iloc[int(np.argmax(first != second))]
        raise InputError(
            f"Column {name!r} has dates such as {example!r}, which do not show whether the day or "
            "the month comes first. Write them as 2024-01-31."
        )
    return False


def to_days(column: pd.Series) -> Floats:
    """Days since 1970, in UTC. A time without a zone is taken as UTC."""
    if pd.api.types.is_numeric_dtype(column) and column.notna().any():
        raise InputError(f"Column {column.name!r} must hold dates, but has numbers.")
    if not pd.api.types.is_datetime64_any_dtype(column):
        text = to_text(column)
        text = text.str.replace(r"^(\d{4})[/.](\d\d?)[/.]", r"\1-\2-", regex=True)
        day_first = _day_comes_first(text, column.name)
        column = pd.to_datetime(text, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
        if (bad := (text.notna() & (column.isna() | ~text.str.lower().str.match(_DATE)))).any():
            row = int(np.argmax(bad))
            raise InputError(
                f"Column {text.name!r} must hold dates, but has {text.iloc[row]!r} in data row "
                f"{row + 1}. Correct it, or leave the column out."
            )
    elapsed = pd.to_datetime(column, utc=True).dt.as_unit("us") - EPOCH
    return (elapsed / pd.Timedelta(days=1)).to_numpy(np.float64, na_value=np.nan)


def show_date(days: float) -> str:
    return f"{EPOCH + pd.Timedelta(seconds=round(days * 86400)):%Y-%m-%d %H:%M:%S}".removesuffix(
        " 00:00:00"
    )


def to_level_codes(column: pd.Series, labels: list[str]) -> Floats:
    """Codes count from 1 along `labels`."""
    positions, distinct = pd.factorize(column)
    text = to_text(pd.Series(distinct))
    codes = np.where(text.isna(), np.nan, pd.Index(labels, dtype="str").get_indexer(text) + 1)
    return np.append(codes, np.nan)[positions]


def _levels(column: pd.Series) -> list[str]:
    """In order of appearance, which no spelling can change."""
    labels = to_text(pd.Series(column.unique())).dropna().unique()
    if len(labels) > MOST_LEVELS:
        raise InputError(
            f"Column {column.name!r} has {len(labels):,} categories; the limit is "
            f"{MOST_LEVELS:,}. If it is an id, leave it out of the covariates."
        )
    return labels.tolist()


def read_covariate(column: pd.Series) -> tuple[Kind, Floats, list[str]]:
    """Its kind, its values and any levels. Text is what most of its cells are."""
    if pd.api.types.is_datetime64_any_dtype(column):
        return "date", to_days(column), []
    if not isinstance(column.dtype, pd.CategoricalDtype):
        try:
            return "number", to_numbers(column), []
        except InputError as error:
            if pd.api.types.is_complex_dtype(column):
                raise
            text = to_text(column).dropna().str.lower()
            if text.str.match(_DATE).mean() >= 0.5:
                return "date", to_days(column), []
            if text.str.fullmatch(_NUMBER_LIKE).mean() >= 0.5:
                raise InputError(
                    f"{error} If it holds categories, list it in data.categorical, or in Python "
                    'give it the dtype "category".'
                ) from None
    labels = _levels(column)
    return "category", to_level_codes(column, labels), labels

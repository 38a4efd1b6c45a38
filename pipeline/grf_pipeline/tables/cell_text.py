"""What the words in a cell mean: a blank, a truth value, an arm of a trial or a duration."""

import string
from collections.abc import Collection

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.errors import InputError

# pandas 3's "str". On pandas 2 that name means Python objects, among which a blank reads "nan".
TEXT = (
    pd.StringDtype("pyarrow_numpy")
    if pd.__version__.startswith("2.2.")
    else pd.StringDtype("pyarrow", na_value=np.nan)
)
MISSING_WORDS = [
    *("", ".", "na", "n/a", "#n/a", "nan", "null", "<na>"),
    *("#null!", "\\n"),  # SPSS, and MySQL's \N
    *(f".{letter}" for letter in string.ascii_lowercase + "_"),  # Stata and SAS
]
# An arm or a cluster is blank only as programs spell that: Nan is a province.
MISSING_LABELS = [*MISSING_WORDS, *map(str.upper, MISSING_WORDS), "NaN"]
TRUTH_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
INTEGER = r"(?:0|-?[1-9]\d{0,17})"  # text that loses nothing as an int64
NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
CLOCK = r"[+-]?\d+:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
DURATION = rf"(?:{CLOCK}|-?\d+ days?(?:,? {CLOCK})?|p(?:\d+d)?t(?:[\d.]+[hms])+)"
_PAIRS = [{"y": 1.0, "n": 0.0}, {"t": 1.0, "f": 0.0}, {"t": 1.0, "c": 0.0}]
_CONTROLS = {"control", "ctrl", "untreated", "not treated", "unexposed", "placebo", "holdout"}
_CONTROLS |= {"comparison", "none"}


def as_text(column: pd.Series) -> pd.Series:
    """Any column of single values as text, in which a blank stays a blank.

    Examples
    --------
    >>> as_text(pd.Series([1.5, None])).tolist()
    ['1.5', nan]
    """
    if column.dtype == TEXT:
        return column
    if column.dtype == object:
        first = next((cell for cell in column if cell is not None and cell is not np.nan), None)
        if isinstance(first, list | dict | set | np.ndarray):
            raise InputError(
                f"Column {column.name!r} holds lists or structs. Give each of their fields a "
                "column of its own, or leave it out."
            )
    try:
        return column.astype(TEXT)
    except UnicodeDecodeError:
        raise InputError(f"Column {column.name!r} holds raw bytes. Leave it out.") from None


def normalised_text(column: pd.Series) -> pd.Series:
    """Text in which 5, 5.0 and "5" are the same, as are Unicode's twin spellings.

    Examples
    --------
    >>> normalised_text(pd.Series([" Oslo", "5.0", "NA"])).tolist()
    ['Oslo', '5', nan]
    """
    text = tidy(column)
    return text.mask(text.str.lower().isin(MISSING_WORDS))


def tidy(column: pd.Series) -> pd.Series:
    """`normalised_text`, but words such as NA stay words.

    Examples
    --------
    >>> tidy(pd.Series([" NA"])).tolist()
    ['NA']
    """
    text = as_text(column).str.normalize("NFKC").astype(TEXT).str.strip()
    return text.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)


def two_way_coding(words: Collection[str], arms: bool) -> dict[str, float] | None:
    """The 1 or 0 that each word stands for, or None if they are no such pair.

    `words` are a column's distinct words, in lower case. If they name a trial's `arms`, the one
    beside a control is the treated.

    Examples
    --------
    >>> two_way_coding(["email", "control"], arms=True)
    {'email': 1.0, 'control': 0.0}
    """
    for pair in _PAIRS:
        if set(words) <= (coding := TRUTH_WORDS | pair).keys():
            return coding
    others = [word for word in words if word not in _CONTROLS]
    if arms and len(words) == 2 and len(others) == 1:
        treated = others[0][:1].isalpha() and TRUTH_WORDS.get(others[0], 1)
        return {word: float(word in others) for word in words} if treated else None
    return None


def durations_in_days(text: pd.Series) -> Floats | None:
    """Lower-case text such as 1:30, 2 days 03:00:00 or pt90m, or None if any of it is not.

    Examples
    --------
    >>> durations_in_days(pd.Series(["6:00", "2 days 12:00:00"], dtype=TEXT)).tolist()
    [0.25, 2.5]
    """
    if not text.dropna().str.fullmatch(DURATION).all():
        return None
    text = text.str.replace(r"(^|\s)([+-]?\d+:\d\d)$", r"\1\2:00", regex=True)
    text = text.mask(text.str.startswith("p", na=False), text.str.upper())
    elapsed = pd.to_timedelta(text.astype(object))
    return (elapsed / pd.Timedelta(days=1)).to_numpy(np.float64, na_value=np.nan)

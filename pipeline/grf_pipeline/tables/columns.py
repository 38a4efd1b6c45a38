"""Turn the tables and columns that users pass into numbers or labels, or say what is wrong."""

import contextlib
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from grf_kernels.arrays import Flags, Floats, Indices
from grf_pipeline.runtime.errors import InputError, suggest
from grf_pipeline.tables.cell_text import (
    DURATION,
    MISSING_LABELS,
    MISSING_WORDS,
    NUMBER,
    TEXT,
    TRUTH_WORDS,
    as_text,
    durations_in_days,
    normalised_text,
    two_way_coding,
)
from grf_pipeline.tables.row_labels import collected


@dataclass(frozen=True)
class Columns:
    """The numeric columns that play one role."""

    names: list[str]
    values: Floats  # (rows, columns)
    labels: list[Any] | None = None  # what each column indicates, if the role holds labels


def _with_blanks(masked: Any) -> Any:
    """A masked array as a plain one, of a type that can hold a blank."""
    kind = masked.dtype.kind
    array = np.array(masked, float if kind in "biuf" else masked.dtype if kind in "mM" else object)
    array[masked.mask] = None
    return array


def repeated_column(name: str) -> InputError:
    return InputError(f"Column {name!r} appears more than once. Rename or drop one.")


def as_frame(data: Any, stem: str) -> pd.DataFrame:
    """Any table, column or array as a DataFrame. Unnamed columns are called `stem`0, `stem`1, …

    A lone unnamed column is `stem` itself. attrs["named"] says whether the names are the user's.
    A Dask collection is computed, and masked cells become blanks.
    """
    if isinstance(data := collected(data), pd.Series):
        frame = data.to_frame(0 if data.name is None else data.name)
    elif isinstance(data, pd.DataFrame):
        frame = data.copy(deep=False)
    elif hasattr(data, "to_pandas"):
        return as_frame(data.to_pandas(), stem)
    elif scipy.sparse.issparse(data):
        raise InputError(f"{stem} is sparse, which is not supported. Pass {stem}.toarray().")
    else:
        array = np.asarray(data, dtype=object if isinstance(data, list | tuple) else None)
        if np.ma.is_masked(data):
            array = _with_blanks(data)
        if array.ndim not in (1, 2):
            raise InputError(f"{stem} must be a column or a table; it has {array.ndim} dimensions.")
        frame = pd.DataFrame(array, copy=False).infer_objects()
    names = frame.columns.tolist()
    named = any(isinstance(name, str) for name in names)
    if not named:
        lone = len(names) == 1 and stem != "x"
        names = [stem] if lone else [f"{stem}{i}" for i in range(len(names))]
    if not named or not all(type(name) is str for name in names):
        frame.columns = names = list(map(str, names))
    if len(set(names)) < len(names):
        raise repeated_column(frame.columns[frame.columns.duplicated()][0])
    frame.attrs["named"] = named
    return frame


def normalised_name(name: str) -> str:
    """Names that differ only in letter case, spaces or underscores are the same name."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def column_names(value: Any) -> list[str]:
    """The column names in a config value, which may also be absent, a number or a table."""
    value = list(value.values()) if isinstance(value, dict) else value
    values = value if isinstance(value, list) else [value]
    return [name for name in values if isinstance(name, str)]


def find_column(frame: pd.DataFrame, name: str) -> str:
    """The frame's own spelling of a name."""
    if name in frame.columns:
        return name
    matches = [
        column for column in frame.columns if normalised_name(column) == normalised_name(name)
    ]
    if len(matches) > 1:
        raise InputError(f"Column {name!r} could be any of {matches}. Spell it exactly.")
    if not matches:
        raise InputError(f"There is no column {name!r}. {suggest(name, frame.columns)}")
    return matches[0]


def select(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """The named columns, in that order and under those names."""
    return frame[[find_column(frame, name) for name in names]].set_axis(names, axis="columns")


def _first(bad: Any) -> str:
    """Rows are counted from 1 in messages, the header aside."""
    count = int(np.sum(bad))
    where = f"data row {int(np.argmax(bad)) + 1}"
    return where if count == 1 else f"{count:,} rows (the first is {where})"


def _plain_digits(cells: pd.Series) -> pd.Series:
    """Rewrite full-width digits, and thousands parted by spaces. Without any, return `cells`."""
    text = pa.array(cells)
    plain = pc.utf8_normalize(text, "NFKC")
    grouped = pc.match_substring_regex(plain, r"^[+-]?\d{1,3}( \d{3})+(\.\d+)?$")
    plain = pc.if_else(grouped, pc.replace_substring(plain, " ", ""), plain)
    plain = pc.replace_substring(plain, "\N{MINUS SIGN}", "-")
    changed = pc.and_(pc.match_substring_regex(plain, NUMBER), pc.not_equal(plain, text))
    if not pc.any(changed).as_py():
        return cells
    return pd.Series(pc.if_else(changed, plain, text), dtype=TEXT)


def _parse(column: pd.Series) -> Floats:
    text = pa.array(as_text(column), pa.large_string(), from_pandas=True)
    with contextlib.suppress(pa.ArrowInvalid):  # most columns need no cleaning
        return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    text = pc.if_else(pc.is_in(text, pa.array(MISSING_WORDS)), None, text)
    try:
        return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        cells = pd.Series(text, dtype=TEXT)
    if (plain := _plain_digits(cells)) is not cells:
        return _parse(plain.set_axis(column.index).rename(column.name))
    if cells.dropna().isin(list(TRUTH_WORDS)).all():
        return cells.map(TRUTH_WORDS).astype("float64").to_numpy()
    if (days := durations_in_days(cells)) is not None:
        return days
    forms = (cells.str.match(form, na=False) for form in (NUMBER, f"{DURATION}$"))
    bad = (cells.notna() & ~max(forms, key=np.sum)).to_numpy()
    remedy = "Correct it, or leave the column out."
    if bad[0] and not bad[1:].any():
        remedy = "Correct it, or remove that row if it holds units or the rest of the header."
    raise InputError(
        f"Column {column.name!r} must hold numbers, but has text in {_first(bad)}: "
        f"{column.iloc[int(np.argmax(bad))]!r}. {remedy}"
    )


def to_numbers(column: pd.Series) -> Floats:
    """A float64 column in which NaN means missing.

    TRUE/FALSE and yes/no are 1 and 0. A duration, or a time of day, is a number of days.
    """
    if pd.api.types.is_complex_dtype(column):
        raise InputError(f"Complex data not supported: make column {column.name!r} real.")
    if column.dtype.kind == "m":
        return column.astype("timedelta64[us]").to_numpy() / np.timedelta64(1, "D")
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    return _parse(column)


def role_numbers(column: pd.Series, role: str) -> Floats:
    """`to_numbers` for a column with a role, in which more pairs of words are 1 and 0.

    Y and N are such a pair. For a treatment or an instrument, "control" is 0 and the other arm 1.

    Examples
    --------
    >>> role_numbers(pd.Series(["Treated", "Control"]), "treatment").tolist()
    [1.0, 0.0]
    """
    try:
        return to_numbers(column)
    except InputError as error:
        if pd.api.types.is_complex_dtype(column):
            raise
        text = normalised_text(column).str.lower()
        words = text.dropna().unique().tolist()
        if coding := two_way_coding(words, arms=role in ("treatment", "instrument")):
            return text.map(coding).astype("float64").to_numpy()
        if role == "treatment" and not text.str.match(NUMBER, na=False).any():
            raise InputError(
                f"{error} If these are arms, write them as treated and control, or use the "
                "multi_arm moment, which takes any labels."
            ) from None
        raise


def are_plain_numbers(frame: pd.DataFrame) -> bool:
    """If so, the columns can be read together, which is far quicker when there are many."""
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in set(frame.dtypes))


def as_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({name: to_numbers(frame[name]) for name in frame}, frame.index, copy=False)


def require_finite(values: Floats, name: str, role: str) -> None:
    for fault, bad in (("blank", np.isnan(values)), ("infinite", np.isinf(values))):
        if bad.any():
            raise InputError(
                f"The {role} {name!r} is {fault} in {_first(bad)}. Fill in or remove such rows."
            )


def finite_columns(frame: pd.DataFrame, role: str) -> Columns:
    values = np.empty(frame.shape)
    for position, name in enumerate(frame.columns):
        values[:, position] = role_numbers(frame[name], role)
        require_finite(values[:, position], name, role)
    return Columns(list(frame.columns), values)


def _factorize(column: pd.Series) -> tuple[Any, Any]:
    """Each row's code, which is −1 for a blank, and the labels. Spaces around them do not count."""
    codes, labels = pd.factorize(column)
    if np.asarray(labels[:1]).dtype.kind not in "OU":
        return codes, labels
    stripped = [label.strip() if isinstance(label, str) else label for label in labels.tolist()]
    labels = pd.Series(stripped, dtype=object)
    merged, labels = pd.factorize(labels.mask(labels.isin(MISSING_LABELS)))
    return np.append(merged, -1)[codes], labels


def blank_labels(column: pd.Series) -> Flags:
    """The rows that `to_codes` would refuse as blank.

    Examples
    --------
    >>> blank_labels(pd.Series(["Nan", "NA", None])).tolist()
    [False, True, True]
    """
    return _factorize(column)[0] < 0


def to_codes(frame: pd.DataFrame, role: str) -> tuple[Indices, list[Any]]:
    """Number one column's labels in order of appearance, which no spelling can change."""
    if frame.shape[1] != 1:
        raise InputError(f"The {role} must be one column, not {frame.shape[1]}.")
    codes, labels = _factorize(frame.iloc[:, 0])
    require_finite(np.where(codes < 0, np.nan, 0.0), frame.columns[0], role)
    return codes.astype(np.uint32), labels.tolist()


def indicators(frame: pd.DataFrame, role: str, limit: int) -> Columns:
    """One 0/1 column per label, in sorted order. Text that is all numbers sorts as numbers."""
    codes, labels = to_codes(frame, role)
    name = frame.columns[0]
    if not 2 <= len(labels) <= limit:
        raise InputError(
            f"The {role} {name!r} has {len(labels):,} distinct value(s); it needs 2 to {limit}."
        )
    labels = [x if isinstance(x, str | int | float) else str(x) for x in labels]
    numbers = pd.to_numeric(pd.Series(labels), errors="coerce")
    keys = numbers.to_numpy() if numbers.notna().all() else np.array([str(x) for x in labels])
    _, firsts, ranks = np.unique(keys, return_index=True, return_inverse=True)
    labels = [labels[first] for first in firsts]
    values = ranks[codes][:, None] == np.arange(len(labels))
    return Columns([str(label) for label in labels], values.astype(np.float64), labels)

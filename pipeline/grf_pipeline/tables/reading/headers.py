"""Find the header among the first rows of a text file or a sheet, and name the columns by it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pyarrow.compute as pc

from grf_pipeline.tables.cell_text import MISSING_WORDS
from grf_pipeline.tables.columns import normalised_name, repeated_column

MOST_TITLE_ROWS = 100
TEXT_MARK = {b"text": b""}  # the schema metadata of a table that has no types of its own


class Header(NamedTuple):
    """The likeliest header. Of two for the same file, the greater is the likelier."""

    matches: int  # how many of the expected names it holds
    tabular: bool  # whether it has several cells, and most rows below have as many
    words: int  # its distinct cells that are neither numbers nor dates
    row: int


def _count_words(cells: Sequence[str]) -> int:
    words = {cell for cell in cells if cell.lstrip(" _(#%$")[:1].isalpha()}
    return sum(word.strip().lower() not in MISSING_WORDS for word in words)


def find_header(rows: Sequence[Sequence[str]], names: Collection[str]) -> Header | None:
    """The row with the most of `names`; failing that, the first wide row with the most words.

    There may be no `names`. If every cell is empty, there is no header.

    Examples
    --------
    >>> find_header([["Trial"], ["", "age", "spend"], ["0", "31", "9.5"]], []).row
    1
    """
    filled = [sum(map(bool, map(str.strip, cells))) for cells in rows]
    if not (widest := max(filled, default=0)):
        return None
    spelt = set(map(normalised_name, names))
    matches = [
        len(spelt.intersection(map(normalised_name, set(row)))) if spelt else 0 for row in rows
    ]
    fits = [(matched, 2 * count > widest) for matched, count in zip(matches, filled, strict=True)]
    best = max(fits)
    words = {row: _count_words(rows[row]) for row, fit in enumerate(fits) if fit == best}
    row = max(words, key=words.__getitem__)
    width, below = len(rows[row]), [len(cells) for cells in rows[row + 1 :] if cells]
    return Header(matches[row], width > 1 and 2 * below.count(width) >= len(below), words[row], row)


def _without_empty_rows(columns: list[Any]) -> list[Any]:
    filled = pc.not_equal(columns[0], "")
    for column in columns[1:]:
        if pc.all(filled).as_py():
            return columns
        filled = pc.or_(filled, pc.not_equal(column, ""))
    return [column.filter(filled) for column in columns]


def name_columns(header: Sequence[str], cells: Sequence[Any]) -> dict[str, Any]:
    """Arrow columns of trimmed text by name, without empty rows and without unnamed columns."""
    columns: dict[str, Any] = {}
    for name, column in zip(map(str.strip, header), _without_empty_rows(list(cells)), strict=True):
        if name in columns:
            raise repeated_column(name)
        if name and name != "Unnamed: 0":  # row numbers, as R and pandas write them
            columns[name] = column
    return columns

"""Decimal commas and thousands separators in a text file's numbers."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow.compute as pc

from grf_pipeline.runtime.errors import InputError

SPACES = " \u00a0\u202f"  # as thousands separators
OTHER = {".": ",", ",": "."}


class _Cells:
    """A column of text. Patterns are slow, so each is matched once."""

    def __init__(self, column: Any) -> None:
        self.column, self._matches = column, dict[str, Any]()

    def are_numbers(self, mark: str) -> Any:
        if mark not in self._matches:
            whole = rf"(\d*|[1-9]\d{{0,2}}([{OTHER[mark]}{SPACES}]\d{{3}})+)"
            pattern = rf"^[+-]?{whole}([{mark}]\d+)?([eE][+-]?\d+)?$"
            self._matches[mark] = pc.match_substring_regex(self.column, pattern)
        return self._matches[mark]

    def may_hold(self, characters: str) -> bool:
        """A search of the raw bytes, which is far quicker than one by cell."""
        parts = (bytes(chunk.buffers()[2] or b"") for chunk in self.column.chunks)
        return any(character.encode() in part for part in parts for character in characters)

    def with_points(self, mark: str) -> Any:
        plain = self.column
        if self.may_hold(OTHER[mark] + SPACES):
            plain = pc.replace_substring_regex(plain, f"[{OTHER[mark]}{SPACES}]", "")
        if mark == ",":
            plain = pc.replace_substring(plain, mark, ".")
        if plain is self.column:
            return plain
        return pc.if_else(self.are_numbers(mark), plain, self.column)


@dataclass
class Decimals:
    """Unless it is `given`, the mark is what the numbers prove: 1,5 and 0.125 read one way only."""

    given: str | None
    semicolons: bool  # only they hint that 1.234 could be a thousand and more
    guess: bool = False  # whether a doubtful mark is taken for a point, rather than refused
    _proof: dict[str, str] = field(default_factory=dict)  # gathered from chunk to chunk

    def _weigh(self, name: str, cells: _Cells) -> str | None:
        """Add a column's proof, and return any doubt that it raises."""
        rest = cells.column
        if self._proof:
            rest = rest.filter(pc.invert(cells.are_numbers(next(iter(self._proof)))))
        marked = _Cells(rest.filter(pc.match_substring_regex(rest, "[.,]")))
        for mark, other in OTHER.items():
            only = pc.and_not(marked.are_numbers(mark), marked.are_numbers(other))
            if len(examples := marked.column.filter(only)):
                self._proof.setdefault(mark, f"{examples[0]} in column {name!r}")
        either = marked.column.filter(pc.and_(*map(marked.are_numbers, OTHER)))
        if not self.semicolons:
            either = either.filter(pc.match_substring(either, ","))
        return f"{either[0]} in column {name!r}" if len(either) else None

    def _find_mark(self, columns: dict[str, _Cells]) -> str:
        doubts = list(filter(None, map(self._weigh, columns, columns.values())))
        if len(self._proof) == 2:
            proofs = " but ".join(self._proof.values())
            raise InputError(f"The decimal mark varies: {proofs}. Use one.")
        if doubts and not self._proof and not self.guess:
            raise InputError(
                f"{doubts[0]} could be a decimal or thousands. "
                'Say which: set data.decimal to "," or ".".'
            )
        return next(iter(self._proof), ".")

    def with_points(self, columns: dict[str, Any]) -> dict[str, Any]:
        """One chunk's columns, with their numbers written plainly."""
        cells = {name: _Cells(column) for name, column in columns.items()}
        mark = self.given or self._find_mark(cells)
        return {name: column.with_points(mark) for name, column in cells.items()}

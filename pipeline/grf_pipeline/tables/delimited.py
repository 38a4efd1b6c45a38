"""Delimited text as people save it. Every cell is read as text; numbers are parsed later."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator
from typing import IO, Any

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from grf_pipeline.errors import InputError
from grf_pipeline.tables.columns import spelling

ENCODINGS = ["utf_8", "utf_16", "cp932", "cp1252"]
DELIMITERS = ",;\t|"
SPACES = " \u00a0\u202f"  # as thousands separators
MOST_TITLE_LINES = 100
CHUNK = 1 << 25


def _decode(stream: IO[bytes]) -> IO[str]:
    head = stream.read(CHUNK)
    stream.seek(0)
    if len(head) == CHUNK and b"\0" not in head:  # whole characters only; UTF-16's are even
        head = head.rpartition(b"\n")[0]
    decoded = charset_normalizer.from_bytes(head, cp_isolation=ENCODINGS, threshold=1.0).best()
    if decoded is None or "\0" in str(decoded)[:4096]:
        raise InputError("The file is not text. Save it as CSV in UTF-8, or as Parquet.")
    return io.TextIOWrapper(
        stream, "utf_8_sig" if decoded.encoding == "utf_8" else decoded.encoding
    )


def _find_header(text: IO[str], names: Collection[str]) -> tuple[list[str], str]:
    """The header is the line that holds the most wanted names. Leaves `text` just after it."""
    wanted, best = set(map(spelling, names)), None
    for line in itertools.islice(iter(text.readline, ""), MOST_TITLE_LINES):
        for delimiter in DELIMITERS:
            cells = [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            fit = len(wanted & set(map(spelling, cells))), sum(map(bool, cells))
            if best is None or fit > best[0]:
                best = fit, cells, delimiter, text.tell()
    if best is None or not best[0][1]:
        raise InputError("The file is empty. It needs a header and rows of data.")
    text.seek(best[3])
    return best[1], best[2]


def _parse(body: bytes, width: int, delimiter: str, rows_before: int) -> pa.Table:
    ragged: list[Any] = []

    def on_ragged(row: Any) -> str:
        if not row.text.strip(f' \t"{delimiter}\x1a'):
            return "skip"
        ragged.append(row)
        return "error"

    positions = list(map(str, range(width)))
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(body + b"\n"),
            pyarrow.csv.ReadOptions(column_names=positions, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise
        row = ragged[0]
        raise InputError(
            f"Data row {rows_before + row.number} has {row.actual_columns} cell(s), but the header "
            f"has {width}: {row.text[:60]!r}. Mend or remove that row."
        ) from error


def _number_pattern(decimal: str) -> str:
    grouping = ("," if decimal == "." else ".") + SPACES
    return rf"^[+-]?(\d*|[1-9]\d{{0,2}}([{grouping}]\d{{3}})+)([{decimal}]\d+)?([eE][+-]?\d+)?$"


def _decimal_mark(columns: dict[str, Any], delimiter: str, proof: dict[str, str]) -> str:
    """The mark that the numbers themselves prove: 1,5 and 0.125 can be read one way only.

    `proof` gathers such numbers from chunk to chunk.
    """
    doubt = None
    for name, column in columns.items():
        column = column.filter(pc.match_substring_regex(column, "[.,]"))
        point, comma = (pc.match_substring_regex(column, _number_pattern(mark)) for mark in ".,")
        for mark, only in ((".", pc.and_not(point, comma)), (",", pc.and_not(comma, point))):
            if len(cells := column.filter(only)):
                proof.setdefault(mark, f"{cells[0]} in column {name!r}")
        either = column.filter(pc.and_(point, comma))
        if delimiter != ";":  # only semicolons hint that 1.234 could be a thousand and more
            either = either.filter(pc.match_substring(either, ","))
        if len(either):
            doubt = doubt or f"{either[0]} in column {name!r} could be a decimal or thousands"
    if len(proof) == 2:
        raise InputError(f"The decimal mark varies: {' but '.join(proof.values())}. Use one.")
    if doubt and not proof:
        raise InputError(f'{doubt}. Say which: set data.decimal to "," or ".".')
    return next(iter(proof), ".")


def _with_decimal_point(column: Any, decimal: str) -> Any:
    plain = pc.replace_substring_regex(column, f"[{',' if decimal == '.' else '.'}{SPACES}]", "")
    numeric = pc.match_substring_regex(column, _number_pattern(decimal))
    return pc.if_else(numeric, pc.replace_substring(plain, decimal, "."), column)


def _without_empty_rows(columns: list[Any]) -> list[Any]:
    filled = pc.not_equal(columns[0], "")
    for column in columns[1:]:
        if pc.all(filled).as_py():
            return columns
        filled = pc.or_(filled, pc.not_equal(column, ""))
    return [column.filter(filled) for column in columns]


def _chunks(text: IO[str]) -> Iterator[bytes]:
    """Whole lines, which end outside quotes."""
    chunk = ""
    while more := text.read(CHUNK) + text.readline():
        chunk += more
        if chunk.count('"') % 2 == 0:
            yield chunk.encode()
            chunk = ""
    if chunk:
        yield chunk.encode()


def read_delimited(
    stream: IO[bytes], names: Collection[str], labels: Collection[str], decimal: str | None
) -> Iterator[pa.Table]:
    """`names` locate the header. Columns named in `labels` are never read as numbers."""
    text, exempt, rows, proof = _decode(stream), set(map(spelling, labels)), 0, dict[str, str]()
    header, delimiter = _find_header(text, names)
    for body in _chunks(text):
        parsed = _parse(body, len(header), delimiter, rows)
        cells, rows = [pc.utf8_trim_whitespace(column) for column in parsed], rows + len(parsed)
        cells = _without_empty_rows(cells)
        columns: dict[str, Any] = {}
        for name, column in zip(header, cells, strict=True):
            if name in columns:
                raise InputError(f"Column {name!r} appears more than once. Rename or drop one.")
            if name and name != "Unnamed: 0":  # row numbers, as R and pandas write them
                columns[name] = column
        if decimal or delimiter != "," or b'"' in body:
            numeric = {name: own for name, own in columns.items() if spelling(name) not in exempt}
            mark = decimal or _decimal_mark(numeric, delimiter, proof)
            columns |= {name: _with_decimal_point(own, mark) for name, own in numeric.items()}
        yield pa.table(columns, metadata={"text": ""})

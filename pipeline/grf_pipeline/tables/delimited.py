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
from grf_pipeline.tables.decimals import Decimals

ENCODINGS = ["utf_8", "utf_16", "cp932", "cp1252"]
DELIMITERS = ",;\t|"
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
    text, exempt, rows = _decode(stream), set(map(spelling, labels)), 0
    header, delimiter = _find_header(text, names)
    decimals = Decimals(decimal, semicolons=delimiter == ";")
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
            columns |= decimals.with_points(numeric)
        yield pa.table(columns, metadata={"text": ""})

"""Delimited text as people save it. Every cell is read as text; numbers are parsed later."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO, Any

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.reading import headers
from grf_pipeline.tables.reading.decimals import Decimals
from grf_pipeline.tables.reading.request import Request

ENCODINGS = ["utf_8", "utf_16", "cp932", "cp1252"]
DELIMITERS = ",;\t|"
CHUNK = 1 << 25


def _decode(stream: IO[bytes]) -> IO[str]:
    head = stream.read(CHUNK)
    stream.seek(0)
    if len(head) == CHUNK and b"\0" not in head:  # whole characters only; UTF-16's are even
        head = head.rpartition(b"\n")[0]
    matches = charset_normalizer.from_bytes(head, cp_isolation=ENCODINGS, threshold=1.0)
    # Nothing is valid UTF-8 by chance, though the library may find its accents likelier as cp932.
    decoded = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if decoded is None or "\0" in str(decoded)[:4096].partition("\n")[0]:
        raise InputError("The file is not text. Save it as CSV in UTF-8, or as Parquet.")
    encoding = "utf_8_sig" if decoded.encoding == "utf_8" else decoded.encoding
    return io.TextIOWrapper(stream, encoding)


def _split_header(lines: list[str], names: Collection[str]) -> tuple[list[str], str, int]:
    """The header's cells, the delimiter, and the number of lines up to the header's end."""
    candidates: list[tuple[Any, list[str], str, int]] = []
    for delimiter in DELIMITERS:
        if candidates and not any(delimiter in line for line in lines):
            continue
        reader, rows, ends = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [], []
        with suppress(csv.Error):  # under a wrong delimiter, a wide line is one overlong cell
            for cells in reader:
                rows.append(cells)
                ends.append(reader.line_num)
        if header := headers.find_header(rows, names):
            candidates.append((header[:-1], rows[header.row], delimiter, ends[header.row]))
    if not candidates:
        raise InputError("The file is empty. It needs a header and rows of data.")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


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
            pa.BufferReader(body),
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


def _chunks(start: str, text: IO[str]) -> Iterator[bytes]:
    """Whole lines, which end outside quotes. NULs pad the cells of some fixed-width exports."""
    pieces, quotes = [start], start.count('"')
    while pieces:
        more = [text.read(CHUNK), text.readline()]
        pieces += more
        quotes += sum(piece.count('"') for piece in more if '"' in piece)
        if quotes % 2 == 0 or not more[1]:
            body, pieces = "".join([*pieces, "\n"]).encode(), [""] if more[1] else []
            yield body.replace(b"\0", b"")


def read_delimited(stream: IO[bytes], request: Request) -> Iterator[pa.Table]:
    """Read a text file a chunk at a time, with its numbers written plainly.

    The request's `names` locate the header, and its `labels` stay as they were typed.

    Examples
    --------
    >>> stream = io.BytesIO(b"age;spend\\n31;9,5")
    >>> next(read_delimited(stream, Request("a.csv", ["age"]))).to_pydict()
    {'age': ['31'], 'spend': ['9.5']}
    """
    text, rows = _decode(stream), 0
    lines = list(itertools.islice(iter(text.readline, ""), headers.MOST_TITLE_ROWS))
    header, delimiter, end = _split_header(lines, request.names)
    decimals = Decimals(request.decimal, semicolons=delimiter == ";", guess=request.preview)
    for body in _chunks("".join(lines[end:]), text):
        parsed = _parse(body, len(header), delimiter, rows)
        cells, rows = parsed.columns, rows + len(parsed)
        if not body.isascii() or any(mark.encode() in body for mark in set(' \t"') - {delimiter}):
            cells = list(map(pc.utf8_trim_whitespace, cells))
        columns = headers.name_columns(header, cells)
        if request.decimal or delimiter != "," or b'"' in body:
            numeric = {name: columns[name] for name in columns if not request.is_label(name)}
            columns |= decimals.with_points(numeric)
        yield pa.table(columns, metadata=headers.TEXT_MARK)

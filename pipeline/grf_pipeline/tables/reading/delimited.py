"""Delimited text as people save it. Every cell is read as text; numbers are parsed later."""

import codecs
import csv
import io
import itertools
from collections.abc import Collection, Iterable, Iterator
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
CHUNK, BLOCK = 1 << 24, 1 << 21  # bytes that are read at a time; and that one thread parses


def _as_utf_8(stream: IO[bytes]) -> IO[bytes]:
    head = stream.read(2 * CHUNK)
    stream.seek(0)
    if len(head) == 2 * CHUNK and b"\0" not in head:  # whole characters only; UTF-16's are even
        head = head.rpartition(b"\n")[0]
    matches = charset_normalizer.from_bytes(head, cp_isolation=ENCODINGS, threshold=1.0)
    # Nothing is valid UTF-8 by chance, though the library may find its accents likelier as cp932.
    decoded = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if decoded is None or "\0" in str(decoded)[:4096].partition("\n")[0]:
        raise InputError("The file is not text. Save it as CSV in UTF-8, or as Parquet.")
    return pa.transcoding_input_stream(pa.PythonFile(stream, "r"), decoded.encoding, "utf_8")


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

    def read(handler: Any) -> pa.Table:
        positions = list(map(str, range(width)))
        return pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(
                column_names=positions, use_threads=not handler, block_size=BLOCK
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=b'"' in body, invalid_row_handler=handler
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
        )

    with suppress(pa.ArrowInvalid):  # threads are quicker, but cannot number a ragged row
        return read(None)
    try:
        return read(on_ragged)
    except pa.ArrowInvalid as error:
        if not ragged:
            raise
        row = ragged[0]
        raise InputError(
            f"Data row {rows_before + row.number} has {row.actual_columns} cell(s), but the header "
            f"has {width}: {row.text[:60]!r}. Mend or remove that row."
        ) from error


def _whole_lines(stream: IO[bytes]) -> Iterator[bytes]:
    """Blocks whose lines all end in a line feed. NULs pad the cells of some fixed-width exports."""
    rest, more = b"", True
    while more:
        block = stream.read(CHUNK)
        more, end = len(block) == CHUNK, block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        if more and not end:
            rest += block
            continue
        lines = b"".join([rest, memoryview(block)[:end]] if more else [rest, block, b"\n"])
        rest = block[end:]
        for old, new in ((b"\0", b""), (b"\r\n", b"\n"), (b"\r", b"\n")):
            lines = lines.replace(old, new) if old[:1] in lines else lines
        yield lines


def _outside_quotes(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Joins those that end within a quoted cell to the next."""
    held, quotes = [], 0
    for block in blocks:
        held.append(block or b"\n")
        quotes += block.count(b'"') if b'"' in block else 0
        if quotes % 2 == 0:
            yield b"".join(held)
            held.clear()
    if held:
        yield b"".join(held)


def read_delimited(stream: IO[bytes], request: Request) -> Iterator[pa.Table]:
    """Read a text file a chunk at a time, with its numbers written plainly.

    The request's `names` locate the header, and its `labels` stay as they were typed.

    Examples
    --------
    >>> stream = io.BytesIO(b"age;spend\\n31;9,5")
    >>> next(read_delimited(stream, Request("a.csv", ["age"]))).to_pydict()
    {'age': ['31'], 'spend': ['9.5']}
    """
    blocks, rows = _whole_lines(_as_utf_8(stream)), 0
    head, lines = b"", list[bytes]()
    while len(lines) < headers.MOST_TITLE_ROWS and (block := next(blocks, None)):
        head = (head + block).removeprefix(codecs.BOM_UTF8)
        lines = list(itertools.islice(io.BytesIO(head), headers.MOST_TITLE_ROWS))
    header, delimiter, end = _split_header([line.decode() for line in lines], request.names)
    head = head[sum(map(len, lines[:end])) :]
    decimals = Decimals(request.decimal, semicolons=delimiter == ";", guess=request.preview)
    for body in _outside_quotes(itertools.chain([head], blocks)):
        parsed = _parse(body, len(header), delimiter, rows)
        cells, rows = parsed.columns, rows + len(parsed)
        if not body.isascii() or any(mark.encode() in body for mark in set(' \t"') - {delimiter}):
            cells = list(map(pc.utf8_trim_whitespace, cells))
        columns = headers.name_columns(header, cells)
        if request.decimal or delimiter != "," or b'"' in body:
            numeric = {name: columns[name] for name in columns if not request.is_label(name)}
            columns |= decimals.with_points(numeric)
        yield pa.table(columns, metadata=headers.TEXT_MARK)

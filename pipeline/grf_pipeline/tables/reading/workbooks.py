"""Excel and OpenDocument workbooks. A sheet is read as the text that its CSV would hold."""

import datetime
import itertools
import zipfile
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from grf_pipeline.runtime.errors import InputError, suggest
from grf_pipeline.tables.columns import normalised_name
from grf_pipeline.tables.reading import headers
from grf_pipeline.tables.reading.decimals import Decimals
from grf_pipeline.tables.reading.extras import import_extra
from grf_pipeline.tables.reading.parts import open_archive
from grf_pipeline.tables.reading.request import Request

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def _as_text(cell: Any) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if isinstance(cell, str | int | datetime.date | datetime.time | datetime.timedelta):
        return str(cell).strip()
    return cell.value  # an error, such as #DIV/0!


def _rows(sheet: Any, most: int | None = None) -> list[list[Any]]:
    return sheet.to_python(nrows=most, preserve_errors=True)


def _top(sheet: Any) -> list[list[str]]:
    return [list(map(_as_text, row)) for row in _rows(sheet, headers.MOST_TITLE_ROWS)]


def _choose_sheet(book: Any, visible: list[str], request: Request) -> Any:
    """The one that was asked for, or else the only one that fits the names as well."""
    if request.sheet is not None:
        for name in book.sheet_names:
            if normalised_name(name) == normalised_name(request.sheet):
                return book.get_sheet_by_name(name, load_merged_cells=False)
        raise InputError(
            f"There is no sheet {request.sheet!r}. {suggest(request.sheet, book.sheet_names)}"
        )
    fits: dict[tuple[int, bool], list[Any]] = {}
    for name in visible:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        if header := headers.find_header(_top(sheet), request.names):
            fits.setdefault((header.matches, header.tabular), []).append(sheet)
    if not fits:
        raise InputError("The workbook is empty. It needs a header and rows of data.")
    if len(best := fits[max(fits)]) > 1 and not request.preview:
        raise InputError(
            f"The data could be in any of the sheets {[sheet.name for sheet in best]}. "
            "Say which: set data.sheet, or predict.sheet for a run's new rows."
        )
    return max(best, key=lambda sheet: sheet.height * sheet.width)


def _with_points(header: list[str], columns: list[Any], request: Request) -> list[Any]:
    """Each column as text. Only numbers that were typed as text can have a decimal comma."""
    text = [pa.chunked_array([list(map(_as_text, cells))], pa.string()) for cells in columns]
    typed, is_typed = {}, {}
    for position, (name, cells) in enumerate(zip(header, columns, strict=True)):
        mask = pa.array([isinstance(cell, str) for cell in cells], pa.bool_())
        if name.strip() and not request.is_label(name):
            is_typed[name] = position, mask
            typed[name] = pc.if_else(mask, text[position], "")
    decimals = Decimals(request.decimal, semicolons=False, guess=request.preview)
    for name, plain in decimals.with_points(typed).items():
        position, mask = is_typed[name]
        text[position] = pc.if_else(mask, plain, text[position])
    return text


def read_workbook(stream: IO[bytes], request: Request) -> pa.Table:
    """Read the sheet that the request's `sheet` or `names` choose, whole and as text.

    The stream needs random access. If there are several sheets, the metadata name the one read.
    """
    library = import_extra("python_calamine")
    if zipfile.is_zipfile(stream):
        open_archive(stream)
    stream.seek(0)
    try:
        book = library.CalamineWorkbook.from_filelike(stream)
        visible = [
            entry.name
            for entry in book.sheets_metadata
            if entry.typ == library.SheetTypeEnum.WorkSheet
            and entry.visible == library.SheetVisibleEnum.Visible
        ]
        sheet = _choose_sheet(book, visible, request)
    except library.CalamineError as error:
        raise InputError(f"the workbook cannot be read: {error}. Save it again.") from error
    if not (located := headers.find_header(top := _top(sheet), request.names)):
        raise InputError(f"The sheet {sheet.name!r} is empty. It needs a header and rows of data.")
    header, body = top[located.row], itertools.islice(_rows(sheet), located.row + 1, None)
    columns = list(zip(*body, strict=True)) or [()] * len(header)
    named = headers.name_columns(header, _with_points(header, columns, request))
    sheet_name = {b"sheet": sheet.name.encode()} if len(book.sheet_names) > 1 else {}
    return pa.table(named, metadata=headers.TEXT_MARK | sheet_name)

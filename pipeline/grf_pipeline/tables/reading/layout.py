"""One set of columns and types for all the parts of a data set."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa
from pyarrow import types

from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import normalised_name, repeated_column

MOST_FILE_COLUMNS = 50_000
_REMEDY = "Give every part the same columns, or list data.covariates without it."


def is_composite(kind: Any) -> bool:
    """Whether an Arrow type holds structs, lists or bytes, none of which a tree can split.

    Examples
    --------
    >>> is_composite(pa.list_(pa.int8())), is_composite(pa.string())
    (True, False)
    """
    if isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    kind = _values(kind)
    return types.is_nested(kind) or types.is_fixed_size_binary(kind) or _is_bytes(kind)


def _values(kind: Any) -> Any:
    return kind.value_type if types.is_dictionary(kind) else kind


def _is_bytes(kind: Any) -> bool:
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def _is_text(kind: Any) -> bool:
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)


def _is_date(kind: Any) -> bool:
    return types.is_date(kind) or types.is_timestamp(kind)


def _common_type(first: Any, second: Any, untyped: bool) -> Any:
    """A type that holds the values of both, or None. Text of an `untyped` part can hold any."""
    if types.is_null(first) or types.is_null(second):
        return second if types.is_null(first) else first
    if types.is_dictionary(first) or types.is_dictionary(second):
        values = _common_type(_values(first), _values(second), untyped)
        return None if values is None else pa.dictionary(pa.int32(), values)
    if _is_text(first) + _is_text(second) + untyped >= 2:
        return pa.large_string()
    if _is_date(first) and _is_date(second):  # a time without a zone is taken as UTC
        zoned = getattr(first, "tz", None) or getattr(second, "tz", None)
        return pa.timestamp("us", "UTC" if zoned else None)
    numbers = (pa.int8() if types.is_boolean(kind) else kind for kind in (first, second))
    try:
        schemas = [pa.schema({"": kind}) for kind in numbers]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return None


def _cast(column: Any, kind: Any) -> Any:
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if types.is_dictionary(kind):
        return _cast(column, kind.value_type).dictionary_encode().cast(kind)
    return column.cast(kind, safe=not types.is_timestamp(kind))  # nanoseconds may go


class Layout:
    """The columns of the first part, with types that widen to hold those of each later one.

    Examples
    --------
    >>> layout, second = Layout(), pa.table({"AGE": [31.5]})
    >>> layout.admit("1.parquet", pa.schema({"age": pa.int8()}))
    >>> layout.admit("2.parquet", second.schema)
    >>> layout.conform(second).to_pydict()
    {'age': [31.5]}
    """

    def __init__(self) -> None:
        self.types: dict[str, Any] = {}
        self.untyped = False  # whether any part is a text file or a sheet
        self._first = ""

    def _common_names(self, names: list[str]) -> list[str]:
        if all(name in self.types for name in names):
            return names
        spelt = {normalised_name(name): name for name in self.types.keys() - set(names)}
        return [
            name if name in self.types else spelt.pop(normalised_name(name), name) for name in names
        ]

    def admit(self, part: str, schema: Any, blank: Collection[str] = ()) -> None:
        """Widen the types for a part, or say which of its columns does not fit.

        A column that is `blank` throughout has whatever type its writer chose, so that is ignored.
        """
        if len(schema) > MOST_FILE_COLUMNS:
            raise InputError(f"It has over {MOST_FILE_COLUMNS:,} columns.")
        if len(set(schema.names)) < len(schema):
            raise repeated_column(next(n for n in schema.names if schema.names.count(n) > 1))
        if not self._first:
            self._first, self.types = part, dict.fromkeys(schema.names, pa.null())
        names = self._common_names(schema.names)
        for name in sorted(self.types.keys() - set(names)):
            raise InputError(f"It lacks the column {name!r}, which {self._first} has. {_REMEDY}")
        for name in sorted(names - self.types.keys()):
            raise InputError(f"It has the column {name!r}, which {self._first} lacks. {_REMEDY}")
        for name, stored, kind in zip(names, schema.names, schema.types, strict=True):
            if kind == (earlier := self.types[name]) or stored in blank:
                continue
            if (common := _common_type(earlier, kind, self.untyped)) is None:
                raise InputError(
                    f"Column {name!r} holds {_values(kind)} here, but {_values(earlier)} in other "
                    "parts. Write them all with one type."
                )
            self.types[name] = pa.large_string() if types.is_string_view(common) else common

    def conform(self, table: pa.Table) -> pa.Table:
        """An admitted part's rows, with the common names, order and types."""
        stored = zip(table.schema.names, table.schema.types, strict=True)
        if list(stored) == list(self.types.items()):
            return table
        columns = dict(zip(self._common_names(table.column_names), table.columns, strict=True))
        return pa.table({name: _cast(columns[name], kind) for name, kind in self.types.items()})

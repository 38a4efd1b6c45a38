"""Read a file, a folder of parts or a glob as one table."""

import csv
import glob
import hashlib
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from grf_pipeline.errors import InputError
from grf_pipeline.tables.delimited import read_delimited

_UNREADABLE = (
    OSError,
    EOFError,
    pa.ArrowException,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
    csv.Error,
)


def list_files(path: Path) -> list[Path]:
    """The parts in natural order, so that part 10 follows part 9."""
    if path.is_file():
        return [path]
    found = path.rglob("*") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    base = path if path.is_dir() else None
    files = [
        file
        for file in found
        if file.is_file()
        and not any(
            part[0] in "._" for part in (file.relative_to(base).parts if base else [file.name])
        )
    ]
    if not files:
        raise InputError(f"{path}: there is no such file, or no data file in it. Check the path.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda m: m[0].zfill(20), str(file)))


def fingerprint(path: Path) -> str:
    """SHA-256 over the SHA-256 of each part."""
    digest = hashlib.sha256()
    for file in list_files(path):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _is_parquet(file: Path) -> bool:
    with file.open("rb") as stream:
        return file.suffix.lower() in (".parquet", ".pq") or stream.read(4) == b"PAR1"


def _read_parquet(files: list[Path], root: Path) -> pa.Table:
    """Parts may differ in their types, as when a column is blank throughout one of them."""
    sources, options = list(map(str, files)), {}
    if not root.is_file():
        options = {"partitioning": "hive", "partition_base_dir": str(root)}
    parts = pyarrow.dataset.dataset(sources, format="parquet", **options)
    schemas = [parts.schema, *(part.physical_schema for part in parts.get_fragments())]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    return pyarrow.dataset.dataset(sources, schema, format="parquet", **options).to_table()


def _read_other(
    file: Path, names: Collection[str], labels: Collection[str], decimal: str | None
) -> pa.Table:
    if file.suffix.lower() == ".dta":
        return pa.Table.from_pandas(pd.read_stata(file, convert_categoricals=False))
    compression = fsspec.utils.infer_compression(file.name)
    with fsspec.filesystem("file").open(str(file), "rb", compression=compression) as stream:
        return read_delimited(stream.read(), names, labels, decimal)


def read_table(
    path: Path, names: Collection[str], labels: Collection[str] = (), decimal: str | None = None
) -> pd.DataFrame:
    """See `read_delimited` for the arguments. attrs["index"] lists a stored pandas index."""
    files, where = list_files(path), path
    try:
        if _is_parquet(files[0]):
            table = _read_parquet(files, path)
        else:
            parts = []
            for where in files:
                parts.append(_read_other(where, names, labels, decimal))
                if set(parts[-1].column_names) != set(parts[0].column_names):
                    raise InputError(f"Its columns differ from those of {files[0]}.")
            table = pa.concat_tables(parts, promote_options="permissive")
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    except (*_UNREADABLE, ValueError) as error:
        raise InputError(f"{where}: the file cannot be read: {error}") from error
    if not table.num_rows:
        raise InputError(f"{path}: the file is empty: it has no rows of data.")
    frame = table.to_pandas(ignore_metadata=True)
    stored = (table.schema.pandas_metadata or {}).get("index_columns", [])
    frame.attrs["index"] = [name for name in stored if isinstance(name, str)]
    return frame

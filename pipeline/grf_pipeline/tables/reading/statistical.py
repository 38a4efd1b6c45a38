"""The files of Stata, SPSS and SAS. Values are read, not their labels."""

from typing import IO, Any

import pandas as pd
import pyarrow as pa

from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.reading.extras import import_extra

_READERS = {
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
STATISTICAL_SUFFIXES = (".dta", *_READERS)


def _nominal_columns(frame: pd.DataFrame, metadata: Any) -> list[str]:
    """Those whose numbers only stand for labels. Two codes are as good as a number."""
    return [
        name
        for name, labels in metadata.variable_value_labels.items()
        if metadata.variable_measure.get(name) not in ("scale", "ordinal")
        and len(labels) > 2
        and frame[name].dropna().isin(list(labels)).all()
    ]


def read_statistical(stream: IO[bytes], suffix: str) -> pa.Table:
    """Read a whole file, with random access. Every kind of missing value it declares is a blank."""
    if suffix == ".dta":
        frame = pd.read_stata(stream, convert_categoricals=False)
    else:
        library = import_extra("pyreadstat")
        try:
            frame, metadata = getattr(library, _READERS[suffix])(stream)
        except (library.ReadstatError, library.PyreadstatError) as error:
            raise InputError(f"the file cannot be read: {error}") from error
        frame = frame.astype(dict.fromkeys(_nominal_columns(frame, metadata), "category"))
    return pa.Table.from_pandas(frame, preserve_index=False)

"""The heavy readers, which are installed only by those who need them."""

import importlib
from typing import Any

from grf_pipeline.runtime.errors import InputError

EXTRAS = {
    "deltalake": ("delta", "Delta tables"),
    "python_calamine": ("excel", "workbooks"),
    "pyreadstat": ("stats", "SPSS and SAS files"),
}


def import_extra(module: str) -> Any:
    """Import a reader, or say which extra installs it.

    Parameters
    ----------
    module : A key of `EXTRAS`.

    Examples
    --------
    >>> import_extra("deltalake").DeltaTable  # doctest: +SKIP
    <class 'deltalake.table.DeltaTable'>
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra, files = EXTRAS[module]
        raise InputError(
            f"Reading {files} needs the extra {extra!r}: pip install 'grf-pipeline[{extra}]'."
        ) from error

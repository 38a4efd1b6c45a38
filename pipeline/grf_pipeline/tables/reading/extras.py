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
    """Import one of the readers in `EXTRAS`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra, files = EXTRAS[module]
        raise InputError(
            f"Reading {files} needs the extra {extra!r}: pip install 'grf-pipeline[{extra}]'."
        ) from error

"""Paths and fsspec URLs alike."""

from pathlib import Path
from typing import Any

import fsspec

from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.redaction import note_credentials, redact

Location = str | Path


def is_url(location: Location) -> bool:
    return "://" in str(location)


def anchor(location: Location, folder: Path) -> str:
    """An absolute path or a URL. A relative path starts at `folder`."""
    location = str(location).removeprefix("file://")
    if is_url(location):
        note_credentials(url := location.rstrip("/"))
        return url
    return str((folder / Path(location).expanduser()).resolve())


def open_location(location: Location) -> tuple[Any, str]:
    """Its file system, and its path there."""
    if not is_url(location):
        return fsspec.filesystem("file"), Path(location).absolute().as_posix()
    note_credentials(str(location))
    try:
        return fsspec.core.url_to_fs(str(location), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(redact(f"{location}: {error}")) from None

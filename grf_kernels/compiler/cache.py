"""Where Numba keeps compiled kernels between runs.

Numba's cache has two gaps. It checks only the file that defines a function, so it misses an edit
to a callee. And it trusts its own files: it fails on a truncated one in every later run, and
executes an altered one. So each kernel gets a folder that is named after all the kernels' sources,
and that holds a checksum of what Numba wrote there.
"""

import atexit
import functools
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
import platformdirs

_NUMBA_FILES = "*.nb[ic]"  # indexes and code
_config: Any = numba.config


def source_hash(folder: Path = Path(__file__).parents[1], pattern: str = "*.py") -> str:
    """Digest of every matching file below `folder`."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def cache_folder() -> Path:
    """A writable folder named after all kernel sources."""
    root = Path(_config.CACHE_DIR or platformdirs.user_cache_dir("grf-pipeline"))
    folder = root / (source_hash() + ("-checked" if _config.BOUNDSCHECK else ""))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        # Cache entries are pickles, so a shared temporary folder with a known name is not safe.
        folder = Path(tempfile.mkdtemp(prefix="grf-kernels-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _folder_of(function: Callable[..., Any]) -> Path:
    return cache_folder() / f"{function.__module__}.{function.__name__}"


def write_checksum(function: Callable[..., Any]) -> None:
    """Vouch for what Numba has just saved. If this fails, a later run compiles it again."""
    folder = _folder_of(function)
    with suppress(OSError):
        (folder / "checksum").write_bytes(source_hash(folder, _NUMBA_FILES).encode())


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / "checksum").read_bytes() == source_hash(folder, _NUMBA_FILES).encode()
    except OSError:
        return False


@contextmanager
def checked_cache(function: Callable[..., Any]) -> Iterator[None]:
    """Decorate `function` in here, to cache it in its folder. A damaged folder is emptied first."""
    folder, users_folder = _folder_of(function), _config.CACHE_DIR
    if not _is_intact(folder):
        for path in folder.rglob(_NUMBA_FILES):
            path.unlink(missing_ok=True)
    _config.CACHE_DIR = str(folder)
    try:
        yield
    finally:
        _config.CACHE_DIR = users_folder

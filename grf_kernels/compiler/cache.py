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

import locket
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
        warmed, folder = folder, Path(tempfile.mkdtemp(prefix="grf-kernels-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for kept in filter(Path.is_file, warmed.rglob("*")):  # as in a read-only image
            with suppress(OSError):
                (copy := folder / kept.relative_to(warmed)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copyfile(kept, copy)
    return folder


def _folder_of(function: Callable[..., Any]) -> Path:
    return cache_folder() / f"{function.__module__}.{function.__name__}"


def _checksum(folder: Path) -> bytes:
    return source_hash(folder, _NUMBA_FILES).encode()


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / "checksum").read_bytes() == _checksum(folder)
    except OSError:
        return False


@contextmanager
def own_folder(function: Callable[..., Any]) -> Iterator[None]:
    """Decorate `function` in here, to cache it in its folder."""
    users_folder, _config.CACHE_DIR = _config.CACHE_DIR, str(_folder_of(function))
    try:
        yield
    finally:
        _config.CACHE_DIR = users_folder


@contextmanager
def checked_cache(function: Callable[..., Any]) -> Iterator[None]:
    """Load or compile `function` in here. Other processes wait, and then find it compiled.

    A damaged folder is emptied first.
    """
    (folder := _folder_of(function)).mkdir(parents=True, exist_ok=True)
    with locket.lock_file(folder / "lock"):
        if not _is_intact(folder):
            for path in folder.rglob(_NUMBA_FILES):
                path.unlink(missing_ok=True)
        yield
        with suppress(OSError):  # a later run then compiles it again
            (folder / "checksum").write_bytes(_checksum(folder))

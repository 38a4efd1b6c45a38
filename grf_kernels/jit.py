"""Compiler options and the disk cache, set once for every kernel."""

import atexit
import functools
import hashlib
import importlib
import io
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import platformdirs
from numba.core import caching, config, types

Function = TypeVar("Function", bound=Callable[..., Any])

# Callers allocate every buffer, so kernels run without Numba's reference counting (_nrt), whose
# atomic operations would cost more than a small node's split search. No fastmath: every
# processor must round alike.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_config: Any = config
_NumbaFiles: Any = caching.IndexDataCacheFile
_fingerprint = importlib.import_module("numba._dispatcher").compute_fingerprint
# Numba compiles a step again for each literal that it is given. This cast hides the literal.
word_sized = cast(Callable[[int], int], np.int64)


def source_hash(folder: Path = Path(__file__).parent) -> str:
    """Digest of every Python file below `folder`."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def cache_folder() -> str:
    """A writable folder named after all kernel sources.

    Numba checks only the file that defines a function, so it would miss an edit to a callee.
    """
    root = Path(_config.CACHE_DIR or platformdirs.user_cache_dir("grf-pipeline"))
    folder = root / (source_hash() + ("-checked" if _config.BOUNDSCHECK else ""))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        # Cache entries are pickles, so a shared temporary folder with a known name is not safe.
        folder = Path(tempfile.mkdtemp(prefix="grf-kernels-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return os.fspath(folder)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _is_intact(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return len(content) > 4 and content.endswith(_checksum(content[:-4]))


class _CheckedFiles(_NumbaFiles):
    """Cache files that end in a checksum. A damaged one counts as absent, and is written again.

    Numba itself would fail on a truncated file in every later run, and execute an altered one.
    """

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[io.BytesIO]:
        yield (buffer := io.BytesIO())
        with super()._open_for_write(filepath) as file:
            file.write(buffer.getvalue() + _checksum(buffer.getvalue()))

    def _load_index(self) -> Any:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_intact(self._data_path(name)) else None


def kernel(function: Function) -> Function:
    """Compile, on first use, a function that Python calls or passes to another kernel."""
    folder, users_folder = cache_folder(), _config.CACHE_DIR
    _config.CACHE_DIR = folder
    try:
        dispatcher: Any = numba.njit(cache=True, **_OPTIONS)(function)
    finally:
        _config.CACHE_DIR = users_folder
    if not _config.DISABLE_JIT:
        dispatcher._cache._cache_file.__class__ = _CheckedFiles
    return cast(Function, dispatcher)


def step(function: Function) -> Function:
    """Compile a part of a kernel. It is inlined into its callers; Python cannot call it."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS, **_UNWRAPPED)(function))


def _remember_address(callback: Any, kind: Any) -> None:
    """Numba looks it up on every call, which costs as much as growing a hundred small trees."""
    if "get_compile_result" not in vars(callback):
        found = callback.get_compile_result(kind.signature)
        vars(found.library)["get_pointer_to_function"] = functools.cache(
            found.library.get_pointer_to_function
        )
        callback.get_compile_result = lambda signature: found


def kernel_with_callbacks(*callbacks: types.Type) -> Callable[[Function], Function]:
    """Like `kernel`, where the leading arguments are compiled functions of the given types.

    Typed as pointers they share one cache entry; otherwise each process would compile afresh.
    """

    def decorate(function: Function) -> Function:
        dispatcher: Any = kernel(function)
        compiled: dict[bytes, Any] = {}

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            # Numba's own digest of the types: `typeof` would cost more than a small task's work.
            data = arguments[len(callbacks) :]
            for callback, kind in zip(arguments, callbacks, strict=False):
                _remember_address(callback, kind)
            if (key := _fingerprint(data)) not in compiled:
                compiled[key] = dispatcher.compile((*callbacks, *map(numba.typeof, data)))
            return compiled[key](*arguments)

        return cast(Function, call)

    return decorate

"""Functions that users write: find them by name, and ship them to workers that lack their file."""

import pickle
import pkgutil
import platform
import runpy
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from grf_pipeline.runtime.errors import InputError, suggest
from grf_pipeline.runtime.version import library_version, mismatch

INSTALLED_EVERYWHERE = ("grf_pipeline", "sklearn", "functools")
_registry_lock = threading.Lock()


def is_reference(name: str) -> bool:
    return ".py:" in name


def load_reference(reference: str, folder: Path = Path()) -> Any:
    """Run the file in "file.py:name", relative to `folder`, and return what it calls `name`."""
    file, _, name = reference.rpartition(":")
    path = folder / Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"{reference}: there is no file {path}.")
    try:
        namespace = runpy.run_path(str(path))
    except Exception as error:
        raise InputError(f"{path} failed to run: {type(error).__name__}: {error}") from error
    if name not in namespace:
        functions = (key for key, value in namespace.items() if callable(value))
        raise InputError(f"{path} defines no {name!r}. {suggest(name, functions)}")
    return namespace[name]


def load_model(reference: str, folder: Path) -> Any:
    """A scikit-learn model from "file.py:name" or "module:name". A class is called for one."""
    try:
        if is_reference(reference):
            model = load_reference(reference, folder)
        else:
            model = pkgutil.resolve_name(reference)
        return model() if callable(model) else model
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"nuisance_model = {reference!r} cannot be loaded: {error}") from error


def _unpack_model(pickled: bytes, version: str) -> Any:
    if (installed := library_version("scikit-learn")) != version:
        raise mismatch(f"A worker on {platform.node()}", installed, version)
    return pickle.loads(pickled)


@dataclass
class _PackedModel:
    """Unpickles as its content, but only under the scikit-learn that pickled it."""

    pickled: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_model, (self.pickled, library_version("scikit-learn"))


def pack(*functions: Any) -> bytes:
    """Pickle functions by value, with the helpers and constants that they use from their files.

    Tasks carry the bytes, since a task that cannot be unpickled would take its worker down.
    """
    names = {getattr(function, "__module__", "") for function in functions}
    names = {name for name in names if name.split(".")[0] not in INSTALLED_EVERYWHERE}
    with _registry_lock:
        unregistered = names - cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in unregistered if name in sys.modules]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickled = cloudpickle.dumps(functions)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    # A pickle names the module of every class in it, however deeply that is nested.
    return pickle.dumps(_PackedModel(pickled)) if b"sklearn" in pickled else pickled

"""What decides the bits of a result, besides the data and the settings."""

import functools
import importlib.metadata
import sys
from pathlib import Path

from grf_kernels.compiler.cache import source_hash
from grf_pipeline.runtime.errors import ClusterError


@functools.cache
def library_version(name: str) -> str:
    """An installed library's name and version, such as "numpy 2.2.0"."""
    return f"{name} {importlib.metadata.version(name)}"


@functools.cache
def code_version() -> str:
    """Our own source, the libraries that do arithmetic for it, and Python.

    Users' functions travel as bytecode, which changes with Python's minor version.
    """
    source = source_hash()[:8] + source_hash(Path(__file__).parents[1])[:8]
    libraries = map(library_version, ("numba", "numpy", "scipy"))
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    return ", ".join([f"grf-pipeline source {source}", *libraries, python])


def mismatch(name: object, theirs: object, ours: str) -> ClusterError:
    """The error for the process `name`, which has `theirs` where the client has `ours`."""
    return ClusterError(f"{name} has {theirs}, but this client has {ours}. Install the same there.")

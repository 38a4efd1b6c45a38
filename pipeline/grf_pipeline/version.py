"""What decides the bits of a result, besides the data and the settings."""

import functools
import importlib.metadata
from pathlib import Path

from grf_kernels.jit import source_hash


@functools.cache
def code_version() -> str:
    """Our own source, and the libraries that do arithmetic for it."""
    own = source_hash()[:8] + source_hash(Path(__file__).parent)[:8]
    libraries = (
        f"{name} {importlib.metadata.version(name)}" for name in ("numba", "numpy", "scipy")
    )
    return ", ".join([f"grf-pipeline source {own}", *libraries])

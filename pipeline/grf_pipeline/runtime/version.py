"""What decides the bits of a result, besides the data and the settings."""

import functools
import hashlib
import importlib.metadata
import sys
from pathlib import Path

import numpy as np

from grf_kernels.compiler.cache import source_hash
from grf_pipeline.runtime.errors import UnlikeWorkerError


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


@functools.cache
def rounding() -> str:
    """A digest of how this process rounds.

    Our kernels round alike everywhere, but NumPy and its BLAS choose their code by the processor.
    """
    values = np.random.default_rng(0).random((32, 32)) + 0.01
    results = [function(values) for function in (np.exp, np.log, np.log1p, np.cos, np.tanh)]
    results += [values**0.6, np.einsum("ij,kj->ik", values, values), values @ values[0]]
    for square in (values[:size, :size] for size in (2, 3, 5, 32)):
        results += [square @ square, np.linalg.inv(square), np.linalg.eigvalsh(square)]
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()


def rounds_otherwise(name: object) -> UnlikeWorkerError:
    """The error for a worker whose `rounding` is not that of the others."""
    return UnlikeWorkerError(
        f"Worker {name} has another kind of processor than the others, so results would depend on "
        "where each task ran. Use one kind, or start every worker with OPENBLAS_CORETYPE=Haswell "
        'and NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR".'
    )


def mismatch(name: object, theirs: object, ours: str) -> UnlikeWorkerError:
    """The error for the process `name`, which has `theirs` where the client has `ours`."""
    return UnlikeWorkerError(
        f"{name} has {theirs}, but this client has {ours}. Install the same there."
    )

"""The three callbacks through which a moment enters the grower: signatures and defaults."""

from collections.abc import Callable
from typing import Any

import numba

from grf_kernels.arrays import Floats, Indices
from grf_kernels.compiler.jit import callback
from grf_kernels.records import Labels

Relabel = Callable[..., float]
Criterion = Callable[..., None]
Score = Callable[..., None]

_types: Any = numba.types
_floats, _matrix, _rows = _types.float64[::1], _types.float64[:, ::1], _types.uint32[::1]
_labels = _types.NamedTuple([_matrix, _floats, _matrix, _floats, _floats], Labels)

# score(theta, values, rows, weights, psi, jacobian): see grf_kernels.moments.smooth.
SCORE = _types.void(_floats, _matrix, _rows, _floats, _matrix, _matrix)
# relabel(labels, rows, score) fills labels.pseudo[:, rows] and returns its sum of squares, or 0
# if the node must be a leaf. The rows are consecutive.
RELABEL = _types.float64(_labels, _rows, _types.FunctionType(SCORE))
# criterion(labels, rows, gains, score) adds to each finite gains[i] the gain of sending
# rows[:i + 1] left.
CRITERION = _types.void(_labels, _rows, _floats, _types.FunctionType(SCORE))


@callback(SCORE)
def no_score(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """The `score` of moments whose relabeling needs none."""


@callback(CRITERION)
def no_criterion(labels: Labels, rows: Indices, gains: Floats, score: object) -> None:
    """The `criterion` of forests that split by the gradient."""

"""Compile a user's ψ of one observation into a score for moments/smooth.py: a loop over rows."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from grf_kernels.arrays import Floats, Indices
from grf_kernels.compiler.callbacks import SCORE


def _as_sequence(result: Any) -> Any:
    """Lets a moment of one equation return a bare number."""


@overload(_as_sequence, inline="always", strict=False)
def _choose_as_sequence(result: Any) -> Any:
    if isinstance(result, types.Number | types.Boolean):
        return lambda result: (result,)
    return lambda result: result


def _no_jacobian(theta: Floats, observation: Floats) -> tuple[tuple[float]]:
    return ((0.0,),)


def compile_score(
    psi: Callable[..., Any], jacobian: Callable[..., Any] | None, parameters: int
) -> Callable[..., None]:
    """Indices are checked, and a row for which the user's code raises gets NaN."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "boundscheck": True}
    equations, derivatives = (
        numba.njit(forceinline=True, **options)(getattr(function, "py_func", function))
        for function in (psi, jacobian or _no_jacobian)
    )

    def evaluate(
        theta: Floats, values: Floats, rows: Indices, weights: Floats, out: Floats, sums: Floats
    ) -> None:
        for position in range(len(rows)):
            result = _as_sequence(equations(theta, values[rows[position]]))
            if len(result) != len(out):
                raise ValueError
            for equation in range(len(result)):
                out[equation, position] = result[equation]
        for position in range(len(rows) if len(sums) else 0):
            slopes = derivatives(theta, values[rows[position]])
            for equation in range(len(out)):
                for index in range(parameters):
                    sums[equation, index] += weights[position] * slopes[equation][index]

    checked = numba.njit(**options)(evaluate)

    def score(
        theta: Floats, values: Floats, rows: Indices, weights: Floats, out: Floats, sums: Floats
    ) -> None:
        try:
            checked(theta[:parameters], values, rows, weights, out, sums)
        except Exception:
            out.fill(np.nan)
            sums.fill(np.nan)

    return numba.cfunc(SCORE, **options)(score)

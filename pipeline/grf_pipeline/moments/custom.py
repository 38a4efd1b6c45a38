"""The user's own ψ: a plain Python function of θ and one observation."""

import functools
import pickle
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numba.core.errors import NumbaError

from grf_kernels.arrays import Floats
from grf_kernels.compiler.user import compile_score
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.errors import InputError, fields_of, suggest
from grf_pipeline.runtime.user_code import pack
from grf_pipeline.solvers.smooth import Score, SmoothEquations
from grf_pipeline.tables.sample import ROLES, Sample

MOST_INFERRED_PARAMETERS = 50
_compiling = threading.Lock()


@functools.lru_cache(maxsize=32)
def _compile(packed: bytes, parameters: int) -> Callable[..., None]:
    psi, jacobian = pickle.loads(packed)
    try:
        return compile_score(psi, jacobian, parameters)
    except NumbaError as error:
        lines = filter(str.strip, re.sub(r"\x1b\[\d*m", "", str(error)).splitlines())
        cause = next((line for line in lines if "nopython mode pipeline" not in line), "")
        raise InputError(
            f"Numba cannot compile the moment {psi.__name__}: {cause.strip()} Use only numbers, "
            "math and NumPy, return a tuple of floats, and mark helpers with @numba.njit."
        ) from error


def _load(packed: bytes, parameters: int) -> Callable[..., None]:
    with _compiling:
        return _compile(packed, parameters)


@dataclass(kw_only=True, eq=False)
class CustomMoment(Moment):
    """Your own moment: a function ψ of θ and one row, whose mean is 0 at the true θ.

    Pass it to a `MomentForest` or a `LocalGMM`. A saved model holds no code, so open one with
    `load(path, moment=psi)`.

    Parameters
    ----------
    psi : callable
        `psi(theta, obs)` returns a number for each equation, as a tuple or an array. `obs` holds
        one row's outcome, treatment, instrument, regressor and event columns, in that order and
        without the roles that `fit` was not given. ψ must be smooth in θ. Numba compiles it, so
        it may use only numbers, `math`, NumPy and functions marked with `@numba.njit`.
    parameters : sequence of str, optional
        The names of θ's parts. By default "theta0", "theta1" and so on: as many as `start` has,
        or else as ψ has equations. Spare equations are combined by the whole sample's GMM weight
        matrix.
    interest : sequence of str, optional
        The parameters that are reported, and that splits target. By default, all.
    jacobian : callable, optional
        `jacobian(theta, obs)` returns ∂ψ/∂θ, with a line for each equation. By default, finite
        differences are used.
    start : sequence of float, optional
        Where the solver starts on the whole sample. Local solves start from that solution. By
        default, zeros.
    centre : sequence of str, default ()
        The roles from which a forest first subtracts their mean, given X: any of "outcome",
        "treatment", "instrument" and "regressors".

    Examples
    --------
    A treatment's effect on the log of the mean:

    >>> import math
    >>> from grf_pipeline import CustomMoment, MomentForest
    >>> def psi(theta, obs):
    ...     outcome, treatment = obs[0], obs[1]
    ...     residual = outcome - math.exp(theta[0] + theta[1] * treatment)
    ...     return residual, residual * treatment
    {example covariates}
    >>> treated = random.integers(2, size=n)
    >>> y = random.poisson(np.exp(2 + X.urban * treated))
    >>> moment = CustomMoment(psi, parameters=["level", "log_ratio"], interest=["log_ratio"])
    >>> forest = MomentForest(moment, n_estimators=50).fit(X, y, treatment=treated)
    >>> forest.predict(pd.DataFrame({"age": [40], "urban": [1]})).round().tolist()
    [1.0]
    """

    name = "custom"
    optional = ROLES[1:]
    stabilize = True

    psi: Callable[..., Any] = field(kw_only=False)
    parameters: Sequence[str] | None = None
    interest: Sequence[str] | None = None
    jacobian: Callable[..., Any] | None = None
    start: Sequence[float] | None = None
    centre: Sequence[Literal["outcome", "treatment", "instrument", "regressors"]] = ()

    @property
    def centred(self) -> tuple[str, ...]:
        return tuple(self.centre)

    def __getstate__(self) -> dict[str, Any]:
        """A worker may lack the user's files."""
        return vars(self) | {"psi": pack(self.psi, self.jacobian), "jacobian": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.psi, self.jacobian = pickle.loads(state["psi"])

    def options(self) -> dict[str, Any]:
        fields = fields_of(self, type(self))
        return {name: value for name, value in fields.items() if name not in ("psi", "jacobian")}

    def _try(self, function: Callable[..., Any], theta: Floats, observation: Floats) -> Floats:
        try:
            with np.errstate(all="ignore"):
                result = getattr(function, "py_func", function)(theta, observation.copy())
            return np.atleast_1d(np.array(result, float))
        except Exception as error:
            raise InputError(
                f"The moment {getattr(function, '__name__', function)} failed on the first row, "
                f"with {len(theta)} parameter(s) and {len(observation)} column(s): "
                f"{type(error).__name__}: {error}"
            ) from error

    def _count_parameters(self, observation: Floats) -> int:
        """Unless told, the least count for which ψ runs and has as many equations."""
        if given := self.parameters or self.start:
            return len(given)
        failures = []
        for count in range(1, MOST_INFERRED_PARAMETERS + 1):
            try:
                equations = len(self._try(self.psi, np.zeros(count), observation))
            except InputError as error:
                failures.append(error)
            else:
                if equations == count:
                    return count
        if len(failures) == MOST_INFERRED_PARAMETERS:
            raise failures[-1]
        raise InputError("Name the moment's `parameters`: their number is not clear from ψ.")

    def equations(self, sample: Sample) -> SmoothEquations:
        values = np.ascontiguousarray(np.hstack([sample.residuals(role) for role in ROLES]))
        count = self._count_parameters(values[0])
        names = list(self.parameters or (f"theta{index}" for index in range(count)))
        start = np.zeros(count) if self.start is None else np.array(self.start, float)
        if len(start) != count:
            raise InputError(f"start has {len(start)} values for the parameters {names}.")
        shape = self._try(self.psi, start, values[0]).shape
        if len(shape) > 1 or shape[0] < count:
            raise InputError(
                f"ψ must return {count} or more numbers, not an array of shape {shape}."
            )
        if self.jacobian and self._try(self.jacobian, start, values[0]).shape != (*shape, count):
            raise InputError(f"The Jacobian must have {shape[0]} line(s) of {count} number(s).")
        interest = list(self.interest or names)
        for name in interest:
            if name not in names:
                raise InputError(f"interest: {name!r} is not a parameter. {suggest(name, names)}")
        targets = [names.index(name) for name in interest]
        load = functools.partial(_load, pack(self.psi, self.jacobian), count)
        score = Score(load, values, start, shape[0], bool(self.jacobian), (), _balanced(sample))
        readout = np.eye(count)[targets], np.zeros(len(targets))
        return SmoothEquations(score, sample.weights, interest, readout, targets)


def _balanced(sample: Sample) -> tuple[int, ...]:
    """The columns of the instruments, or else of the treatments."""
    edges = np.cumsum([len(sample.names(role)) for role in ROLES]).tolist()
    return tuple(range(edges[1], edges[2]) or range(edges[0], edges[1]))

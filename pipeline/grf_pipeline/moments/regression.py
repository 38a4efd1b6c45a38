"""Non-linear regressions with varying coefficients: ψ = (1, R)·h(Y, θ₀ + θ′R)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from grf_kernels.arrays import Floats
from grf_kernels.moments import regression as scores
from grf_pipeline.moments.base import Moment, require_independent
from grf_pipeline.moments.quantile import Level
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import standardise
from grf_pipeline.solvers.smooth import Score, SmoothEquations
from grf_pipeline.tables.sample import Sample


def _load(name: str) -> Callable[..., None]:
    return getattr(scores, name)


@dataclass(frozen=True)
class _Outcome:
    """The outcome as the score sees it. The user's index is shift + scale × the score's."""

    values: Floats
    shift: float = 0.0
    scale: float = 1.0


@dataclass(kw_only=True, eq=False)
class Regression(Moment):
    """Splits target the slopes, or the intercept if there are no regressors."""

    optional = ("regressors",)
    single = ("outcome",)
    regression = True
    kinked: ClassVar[bool] = False
    score: ClassVar[str]  # its function in grf_kernels.moments.regression

    def check(self, sample: Sample) -> None:
        super().check(sample)
        sample.require_variation("outcome")
        require_independent(sample, "regressors")

    def _outcome(self, values: Floats, name: str) -> _Outcome:
        return _Outcome(values)

    def _start(self, values: Floats) -> Floats:
        """Start values for the score's `values`."""
        return np.zeros(values.shape[1] - 1)

    def _constants(self, outcome: _Outcome) -> tuple[float, ...]:
        return ()

    def equations(self, sample: Sample) -> SmoothEquations:
        outcome = self._outcome(sample.roles["outcome"].values[:, 0], sample.names("outcome")[0])
        regressors, means, scales = standardise(sample.residuals("regressors"))
        columns = [outcome.values, np.ones(len(sample)), regressors]
        values = np.ascontiguousarray(np.column_stack(columns))
        start, count = self._start(values), len(means)
        load, balanced = functools.partial(_load, self.score), tuple(range(2, 2 + count))
        constants = self._constants(outcome) + (1.0,) * self.kinked
        score = Score(load, values, start, len(start), True, constants, balanced, self.kinked)
        readout = np.eye(count + 1, len(start))
        readout[1:] /= scales[:, None]
        readout[0, 1 : count + 1] = -means / scales
        readout *= outcome.scale
        offset = np.append(outcome.shift, np.zeros(count))
        names, targets = ["intercept", *sample.names("regressors")], list(range(1, count + 1))
        return SmoothEquations(score, sample.weights, names, (readout, offset), targets or [0])


@dataclass(kw_only=True, eq=False)
class Logistic(Regression):
    name = "logistic"
    score = "score_logistic"

    def _outcome(self, values: Floats, name: str) -> _Outcome:
        if values.min() < 0 or values.max() > 1:
            raise InputError(f"The logistic outcome {name!r} must lie between 0 and 1. Recode it.")
        return _Outcome(values)


@dataclass(kw_only=True, eq=False)
class Poisson(Regression):
    name = "poisson"
    score = "score_poisson"

    def _outcome(self, values: Floats, name: str) -> _Outcome:
        if values.min() < 0:
            raise InputError(f"The Poisson outcome {name!r} must not be negative. Recode it.")
        return _Outcome(values / values.mean(), shift=float(np.log(values.mean())))


@dataclass(kw_only=True, eq=False)
class RobustRegression(Regression):
    """Also solves for the log of a residual scale, which it does not report."""

    def _outcome(self, values: Floats, name: str) -> _Outcome:
        centre = float(np.median(values))
        deviations = np.abs(values - centre)
        scale = float(np.median(deviations[deviations > 0]))
        return _Outcome((values - centre) / scale, centre, scale)

    def _start(self, values: Floats) -> Floats:
        """Least squares with outliers pulled in, and the scale of its residuals."""
        outcome, design = np.clip(values[:, 0], -10, 10), values[:, 1:]
        gram, cross = np.einsum("ia,ib->ab", design, design), np.einsum("ia,i->a", design, outcome)
        slopes = np.linalg.solve(gram, cross)
        spread = np.std(outcome - np.einsum("ia,a->i", design, slopes))
        return np.append(slopes, np.log(spread + scores.SMALLEST_SCALE))


@dataclass(kw_only=True, eq=False)
class Huber(RobustRegression):
    name = "huber"
    score = "score_huber"
    threshold: Annotated[float, Field(gt=0)] = scores.CLIP  # in residual scales

    def _constants(self, outcome: _Outcome) -> tuple[float, ...]:
        return (self.threshold,)


@dataclass(kw_only=True, eq=False)
class QuantileRegression(RobustRegression):
    name = "quantile_regression"
    score = "score_quantile"
    kinked = True
    quantile: Level = 0.5

    def _constants(self, outcome: _Outcome) -> tuple[float, ...]:
        return (self.quantile,)


@dataclass(kw_only=True, eq=False)
class SupportVector(RobustRegression):
    """ε-insensitive regression, without a ridge."""

    name = "support_vector"
    score = "score_insensitive"
    kinked = True
    # In the outcome's units. By default, a tenth of its median absolute deviation.
    epsilon: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None

    def _constants(self, outcome: _Outcome) -> tuple[float, ...]:
        return (0.1 if self.epsilon is None else self.epsilon / outcome.scale,)

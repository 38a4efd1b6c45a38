"""Scores of single-index regressions, ψ = x·h, for the solver in smooth.py.

An observation `obs` is a line of the values: (y, 1, regressors…).

The robust models also solve for a residual scale σ, as Huber's proposal 2 does: θ ends with log σ,
and one constant follows it. Their kinks are smoothed over σ·m^(−2/5)·0.6 for m effective rows,
times a second constant. That biases far less than sampling error does.
"""

import math

from grf_kernels.arrays import Floats, Indices
from grf_kernels.compiler.callbacks import SCORE
from grf_kernels.compiler.jit import callback, step

CLIP = 1.345
CLIPPED_VARIANCE = (  # E[min(u², CLIP²)] for standard normal u
    CLIP**2
    + (1 - CLIP**2) * math.erf(CLIP / math.sqrt(2))
    - CLIP * math.sqrt(2 / math.pi) * math.exp(-(CLIP**2) / 2)
)
SMALLEST_SCALE = 1e-5  # of the standardised outcome: keeps σ finite where residuals vanish


@step
def _index(theta: Floats, obs: Floats) -> float:
    total = 0.0
    for column in range(len(obs) - 1):
        total += theta[column] * obs[column + 1]
    return total


@step
def _emit(obs: Floats, score: float, slope: float, psi: Floats, jacobian: Floats) -> None:
    """Write x·score, and add slope × xx′ to the Jacobian if it is wanted."""
    for first in range(len(obs) - 1):
        psi[first] = obs[first + 1] * score
        for second in range(len(obs) - 1 if len(jacobian) else 0):
            jacobian[first, second] += slope * obs[first + 1] * obs[second + 1]


@step
def _emit_scaled(
    obs: Floats,
    fit: tuple[float, float, float],
    score: tuple[float, float, float],
    psi: Floats,
    jacobian: Floats,
) -> None:
    """`fit` is (u = residual/σ, σ, weight); `score` is h and its derivatives by u and log σ."""
    (residual, scale, weight), last = fit, len(obs) - 1
    _emit(obs, score[0], -weight * score[1] / scale, psi, jacobian)
    floor = (SMALLEST_SCALE / scale) ** 2
    psi[last] = min(residual**2, CLIP**2) - CLIPPED_VARIANCE + floor
    if len(jacobian):
        slope = 2 * residual if abs(residual) < CLIP else 0.0
        for column in range(last):
            jacobian[column, last] += weight * score[2] * obs[column + 1]
            jacobian[last, column] -= weight * slope / scale * obs[column + 1]
        jacobian[last, last] -= weight * (slope * residual + 2 * floor)


@step
def _bandwidth(weights: Floats, sharpening: float) -> float:
    squares = 0.0
    for weight in weights:
        squares += weight * weight
    return 0.6 * sharpening * squares**0.4


@step
def _smooth_step(distance: float, bandwidth: float) -> tuple[float, float]:
    """A logistic version of 1{distance > 0}, and its slope."""
    height = 1 / (1 + math.exp(-distance / bandwidth))
    return height, height * (1 - height) / bandwidth


@callback(SCORE)
def score_logistic(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """h = y − logistic(x′θ)."""
    for position in range(len(rows)):
        obs = values[rows[position]]
        odds = math.exp(min(_index(theta, obs), 300.0))
        mean, complement = odds / (1 + odds), 1 / (1 + odds)
        residual = obs[0] * complement - (1 - obs[0]) * mean  # exact in both tails
        _emit(obs, residual, -weights[position] * mean * complement, psi[:, position], jacobian)


@callback(SCORE)
def score_poisson(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """h = y − exp(x′θ)."""
    for position in range(len(rows)):
        obs = values[rows[position]]
        mean = math.exp(_index(theta, obs))
        _emit(obs, obs[0] - mean, -weights[position] * mean, psi[:, position], jacobian)


@callback(SCORE)
def score_huber(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """h = u, clipped at ± the constant."""
    scale, limit = math.exp(theta[len(psi) - 1]), theta[len(psi)]
    for position in range(len(rows)):
        obs = values[rows[position]]
        residual = (obs[0] - _index(theta, obs)) / scale
        slope = 1.0 if abs(residual) < limit else 0.0
        score = (min(max(residual, -limit), limit), slope, -slope * residual)
        _emit_scaled(obs, (residual, scale, weights[position]), score, psi[:, position], jacobian)


@callback(SCORE)
def score_quantile(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """h = q − 1{u < 0}, where the constant is q."""
    scale = math.exp(theta[len(psi) - 1])
    level = theta[len(psi)]
    bandwidth = _bandwidth(weights, theta[len(psi) + 1])
    for position in range(len(rows)):
        obs = values[rows[position]]
        residual = (obs[0] - _index(theta, obs)) / scale
        above, slope = _smooth_step(residual, bandwidth)
        score = (level - 1 + above, slope, -slope * residual)
        _emit_scaled(obs, (residual, scale, weights[position]), score, psi[:, position], jacobian)


@callback(SCORE)
def score_insensitive(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """h = 1{residual > ε} − 1{residual < −ε}, where the constant is ε."""
    scale, bandwidth = math.exp(theta[len(psi) - 1]), _bandwidth(weights, theta[len(psi) + 1])
    margin = theta[len(psi)] / scale
    for position in range(len(rows)):
        obs = values[rows[position]]
        residual = (obs[0] - _index(theta, obs)) / scale
        above, upper = _smooth_step(residual - margin, bandwidth)
        below, lower = _smooth_step(-residual - margin, bandwidth)
        drift = -upper * (residual - margin) - lower * (residual + margin)
        score = (above - below, upper + lower, drift)
        _emit_scaled(obs, (residual, scale, weights[position]), score, psi[:, position], jacobian)

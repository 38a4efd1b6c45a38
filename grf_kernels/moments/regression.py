"""Scores of single-index regressions, ψ = x·h, for the solver in smooth.py.

A line of the values is (y, 1, regressors…). The robust models also solve for a residual scale σ,
as Huber's proposal 2 does: θ ends with log σ, and one constant follows it. Their kinks are
smoothed over σ·m^(−2/5)·0.6 for m effective rows, times a second constant. That biases far less
than sampling error does.
"""

import math

from grf_kernels.arrays import Floats, Indices
from grf_kernels.jit import kernel, step

CLIP = 1.345
CLIPPED_VARIANCE = (  # E[min(u², CLIP²)] for standard normal u
    CLIP**2
    + (1 - CLIP**2) * math.erf(CLIP / math.sqrt(2))
    - CLIP * math.sqrt(2 / math.pi) * math.exp(-(CLIP**2) / 2)
)
SMALLEST_SCALE = 1e-5  # of the standardised outcome: keeps σ finite where residuals vanish


@step
def _index(theta: Floats, line: Floats) -> float:
    total = 0.0
    for column in range(len(line) - 1):
        total += theta[column] * line[column + 1]
    return total


@step
def _emit(line: Floats, score: float, slope: float, psi: Floats, jacobian: Floats) -> None:
    """Write x·score, and add slope × xx′ to the Jacobian if it is wanted."""
    for first in range(len(line) - 1):
        psi[first] = line[first + 1] * score
        for second in range(len(line) - 1 if len(jacobian) else 0):
            jacobian[first, second] += slope * line[first + 1] * line[second + 1]


@step
def _emit_scaled(
    line: Floats,
    fit: tuple[float, float, float],
    score: tuple[float, float, float],
    psi: Floats,
    jacobian: Floats,
) -> None:
    """`fit` is (u = residual/σ, σ, weight); `score` is h and its derivatives by u and log σ."""
    (residual, scale, weight), last = fit, len(line) - 1
    _emit(line, score[0], -weight * score[1] / scale, psi, jacobian)
    floor = (SMALLEST_SCALE / scale) ** 2
    psi[last] = min(residual**2, CLIP**2) - CLIPPED_VARIANCE + floor
    if len(jacobian):
        slope = 2 * residual if abs(residual) < CLIP else 0.0
        for column in range(last):
            jacobian[column, last] += weight * score[2] * line[column + 1]
            jacobian[last, column] -= weight * slope / scale * line[column + 1]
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


@kernel
def score_logistic(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """h = y − logistic(x′θ)."""
    for position in range(len(rows)):
        line = values[rows[position]]
        odds = math.exp(min(_index(theta, line), 300.0))
        chance, complement = odds / (1 + odds), 1 / (1 + odds)
        residual = line[0] * complement - (1 - line[0]) * chance  # exact in both tails
        _emit(line, residual, -weights[position] * chance * complement, psi[:, position], jacobian)


@kernel
def score_poisson(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """h = y − exp(x′θ)."""
    for position in range(len(rows)):
        line = values[rows[position]]
        mean = math.exp(_index(theta, line))
        _emit(line, line[0] - mean, -weights[position] * mean, psi[:, position], jacobian)


@kernel
def score_huber(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """h = u, clipped at ± the constant."""
    scale, limit = math.exp(theta[len(psi) - 1]), theta[len(psi)]
    for position in range(len(rows)):
        line = values[rows[position]]
        residual = (line[0] - _index(theta, line)) / scale
        slope = 1.0 if abs(residual) < limit else 0.0
        score = (min(max(residual, -limit), limit), slope, -slope * residual)
        _emit_scaled(line, (residual, scale, weights[position]), score, psi[:, position], jacobian)


@kernel
def score_quantile(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """h = q − 1{u < 0}, where the constant is q."""
    scale = math.exp(theta[len(psi) - 1])
    level = theta[len(psi)]
    bandwidth = _bandwidth(weights, theta[len(psi) + 1])
    for position in range(len(rows)):
        line = values[rows[position]]
        residual = (line[0] - _index(theta, line)) / scale
        above, slope = _smooth_step(residual, bandwidth)
        score = (level - 1 + above, slope, -slope * residual)
        _emit_scaled(line, (residual, scale, weights[position]), score, psi[:, position], jacobian)


@kernel
def score_insensitive(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """h = 1{residual > ε} − 1{residual < −ε}, where the constant is ε."""
    scale, bandwidth = math.exp(theta[len(psi) - 1]), _bandwidth(weights, theta[len(psi) + 1])
    margin = theta[len(psi)] / scale
    for position in range(len(rows)):
        line = values[rows[position]]
        residual = (line[0] - _index(theta, line)) / scale
        above, upper = _smooth_step(residual - margin, bandwidth)
        below, lower = _smooth_step(-residual - margin, bandwidth)
        drift = -upper * (residual - margin) - lower * (residual + margin)
        score = (above - below, upper + lower, drift)
        _emit_scaled(line, (residual, scale, weights[position]), score, psi[:, position], jacobian)

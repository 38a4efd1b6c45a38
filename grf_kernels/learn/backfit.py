"""Bayesian backfitting of a sum of piecewise-linear terms, each of which may be absent.

A term has K coefficients: its values at the knots, then one for blank inputs. Its prior is a
mixture of M = 1 + S × R normals: absence, then S shapes at R strengths. Given the other terms, its
posterior is a mixture of normals too, and a sweep replaces each term by that posterior's mean.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Bytes, Floats, Singles
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import sum_of
from grf_kernels.moments.matrices import dot


class Basis(NamedTuple):
    """Row i lies shares[t, i] of the way from coefficient cells[t, i] of term t to the next."""

    cells: Bytes  # (T, n)
    shares: Singles  # (T, n)


class Terms(NamedTuple):
    gram: Floats  # (T, K, K): of the centred basis, under the curvatures
    mass: Floats  # (T, K): each coefficient's share of the curvature
    axes: Floats  # (T, S, K, K): for each shape, the lines along which the posterior is independent
    variances: Floats  # (T, S, R, K): the posterior's along those, for each strength
    log_odds: Floats  # (T, M): each prior's log weight, less its Occam factor
    noise: Floats  # (T): the variance of a score, per unit of curvature


class Fit(NamedTuple):
    values: Floats  # (T, K)
    evidence: Floats  # (T, K): the scores summed by coefficient, were the term absent; over noise
    weights: Floats  # (T, M): the posterior over priors


@kernel
def locate(inputs: Floats, knots: Floats, cells: Bytes, shares: Singles) -> None:
    """One term's basis. Inputs beyond the ascending `knots` count as the end ones."""
    for row in range(len(inputs)):
        value, cell = min(max(inputs[row], knots[0]), knots[-1]), 0
        for knot in range(1, len(knots) - 1):
            cell += value > knots[knot]
        width = knots[cell + 1] - knots[cell]
        share = (value - knots[cell]) / width if width > 0 else 0.0
        blank = np.isnan(inputs[row])
        cells[row], shares[row] = len(knots) - 1 if blank else cell, 1.0 if blank else share


@step
def _at(basis: Basis, term: int, row: int, values: Floats) -> float:
    cell = basis.cells[term, row]
    return values[cell] + basis.shares[term, row] * (values[cell + 1] - values[cell])


@kernel
def add_terms(basis: Basis, values: Floats, out: Floats) -> None:
    for term in range(len(values)):
        coefficients = values[term]
        for row in range(len(out)):
            out[row] += _at(basis, term, row, coefficients)


@kernel
def read_terms(basis: Basis, values: Floats, out: Floats) -> None:
    """Each term by itself: `out` is (T, n)."""
    for term in range(len(values)):
        for row in range(out.shape[1]):
            out[term, row] = _at(basis, term, row, values[term])


@kernel
def add_grams(basis: Basis, curvature: Floats, out: Floats) -> None:
    """out (T, K, K) += Σ curvature × bb′, on and above the diagonal."""
    for term in range(len(out)):
        for row in range(len(curvature)):
            cell, upper = basis.cells[term, row], np.float64(basis.shares[term, row])
            out[term, cell, cell] += curvature[row] * (1 - upper) * (1 - upper)
            out[term, cell, cell + 1] += curvature[row] * (1 - upper) * upper
            out[term, cell + 1, cell + 1] += curvature[row] * upper * upper


@step
def _gather(basis: Basis, term: int, scores: Floats, terms: Terms, fit: Fit) -> None:
    evidence = fit.evidence[term]
    evidence.fill(0.0)
    for row in range(len(scores)):
        cell, upper = basis.cells[term, row], scores[row] * basis.shares[term, row]
        evidence[cell] += scores[row] - upper
        evidence[cell + 1] += upper
    total = sum_of(evidence)
    for first in range(len(evidence)):
        evidence[first] -= total * terms.mass[term, first]
        for second in range(len(evidence)):
            evidence[first] += terms.gram[term, first, second] * fit.values[term, second]
        evidence[first] /= terms.noise[term]


@step
def _weigh(term: int, terms: Terms, fit: Fit, pulls: Floats) -> None:
    """Fill each prior's weight, and `pulls` (S, K): the evidence along each shape's axes."""
    axes, variances, weights = terms.axes[term], terms.variances[term], fit.weights[term]
    weights[0] = highest = terms.log_odds[term, 0]
    for shape, pull in enumerate(pulls):
        for axis in range(len(pull)):
            pull[axis] = dot(axes[shape, axis], fit.evidence[term], len(pull))
        for strength, axis_variances in enumerate(variances[shape]):
            prior, explained = 1 + shape * variances.shape[1] + strength, 0.0
            for axis in range(len(pull)):
                explained += axis_variances[axis] * pull[axis] * pull[axis]
            weights[prior] = terms.log_odds[term, prior] + explained / 2
            highest = max(highest, weights[prior])
    for prior in range(len(weights)):
        weights[prior] = np.exp(weights[prior] - highest)
    total = sum_of(weights)
    for prior in range(len(weights)):
        weights[prior] /= total


@step
def _add_mean(term: int, terms: Terms, weights: Floats, pulls: Floats, out: Floats) -> None:
    strengths = terms.variances.shape[2]
    for shape in range(len(pulls)):
        for axis in range(len(out)):
            variance = 0.0
            for strength in range(strengths):
                weight = weights[1 + shape * strengths + strength]
                variance += weight * terms.variances[term, shape, strength, axis]
            for index in range(len(out)):
                out[index] += variance * pulls[shape, axis] * terms.axes[term, shape, axis, index]


@kernel
def sweep(basis: Basis, terms: Terms, rows: tuple[Floats, Floats], fit: Fit, work: Floats) -> None:
    """Update every term. `rows` is the scores, which stay current, and minus their slopes.

    `work` (S + 1, K) is scratch.
    """
    (scores, slopes), pulls, change = rows, work[:-1], work[-1]
    for term in range(len(fit.values)):
        _gather(basis, term, scores, terms, fit)
        _weigh(term, terms, fit, pulls)
        for index in range(len(change)):
            change[index] = -fit.values[term, index]
        _add_mean(term, terms, fit.weights[term], pulls, change)
        for index in range(len(change)):
            fit.values[term, index] += change[index]
        for row in range(len(scores)):
            scores[row] -= slopes[row] * _at(basis, term, row, change)

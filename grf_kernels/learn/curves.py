"""Gibbs steps on a sum of piecewise-linear curves, each of which may be absent.

A curve's prior is a mixture of normals, each a shape at a strength. Along orthonormal axes they
all have independent coefficients, so one histogram of the scores gives the exact posterior.
"""

import numpy as np

from grf_kernels.arrays import WIDTH, Bytes, Floats, Singles
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.grow.streams import choose, normal, uniform
from grf_kernels.learn.state import ABSENT, CODES, KNOTS, SIZE, STEPS, Curves, Part, Rows, Sampler
from grf_kernels.moments.matrices import dot

PRIOR_CURVES = 3.0  # how many curves' worth of weight the first guess at their priors has
REVIEWED, LEAST_REVIEWED = 5.0, 0.2  # terms whose presence a sweep decides anew; and their share


@kernel
def add_grams(codes: Bytes, curvature: Singles, counts: Floats, out: Floats) -> None:
    """out (terms, SIZE, SIZE) += Σ curvature × bb′, where b interpolates between knots.

    `counts` (CODES) is scratch.
    """
    for term in range(len(out)):
        counts.fill(0.0)
        for row in range(len(curvature)):
            counts[codes[term, row]] += curvature[row]
        for code in range(CODES):
            knot = min(code // STEPS, KNOTS - 1)
            upper = code / STEPS - knot
            out[term, knot, knot] += counts[code] * (1 - upper) ** 2
            out[term, knot, knot + 1] += counts[code] * (1 - upper) * upper
            out[term, knot + 1, knot] += counts[code] * (1 - upper) * upper
            out[term, knot + 1, knot + 1] += counts[code] * upper**2


@step
def _product(gram: Floats, first: Floats, second: Floats) -> float:
    total = gram[0, 0] * first[0] * second[0]
    for knot in range(1, SIZE):
        crossed = first[knot] * second[knot - 1] + first[knot - 1] * second[knot]
        total += gram[knot, knot] * first[knot] * second[knot] + gram[knot, knot - 1] * crossed
    return total


@kernel
def orthonormalise(grams: Floats, shapes: Floats) -> None:
    """Gram–Schmidt on each term's `shapes` (terms, axes, SIZE). One that adds nothing becomes 0."""
    for term in range(len(shapes)):
        gram, axes = grams[term], shapes[term]
        for axis in range(len(axes)):
            shape = axes[axis]
            length = _product(gram, shape, shape)
            for earlier in range(axis):
                along = _product(gram, axes[earlier], shape)
                for knot in range(SIZE):
                    shape[knot] -= along * axes[earlier, knot]
            left = _product(gram, shape, shape)
            factor = 1 / np.sqrt(left) if left > 1e-5 * length else 0.0
            for knot in range(SIZE):
                shape[knot] *= factor


@step
def _reach(gram: Floats) -> int:
    """The last of a curve's values that any row reads."""
    knot = KNOTS
    while knot > 0 and gram[knot, knot] == 0:
        knot -= 1
    return knot


@step
def _histogram(rows: Rows, term: int, reach: int, out: Floats) -> None:
    """The scores, shared out between the knots on either side of each row.

    That is the second difference of Σ score × min(code, knot), which vectors can add up.
    """
    codes = rows.codes[term]
    out.fill(0.0)
    earlier, total = 0.0, 0.0
    for knot in range(0, reach, 4):
        whole = sum1 = sum2 = sum3 = sum4 = lanes.singles(0.0)
        end1, end2 = lanes.singles(STEPS * (knot + 1)), lanes.singles(STEPS * (knot + 2))
        end3, end4 = lanes.singles(STEPS * (knot + 3)), lanes.singles(STEPS * (knot + 4))
        for start in range(0, len(codes), WIDTH):
            code = lanes.singles(lanes.read(codes, start))
            score = lanes.read(rows.curvature, start) * lanes.read(rows.residuals, start)
            whole += score
            sum1 += score * lanes.smaller(code, end1)
            sum2 += score * lanes.smaller(code, end2)
            sum3 += score * lanes.smaller(code, end3)
            sum4 += score * lanes.smaller(code, end4)
        total = np.float64(lanes.total(whole))
        sums = lanes.total(sum1), lanes.total(sum2), lanes.total(sum3), lanes.total(sum4)
        for offset in range(4):
            beyond, earlier = (sums[offset] - earlier) / STEPS, float(sums[offset])
            out[knot + offset] -= beyond
            out[knot + offset + 1] += beyond
    out[0] += total


@step
def _subtract(rows: Rows, term: int, change: Floats, table: Singles) -> None:
    """Take a curve from the residuals. `table` (CODES) is scratch."""
    for knot in range(KNOTS):
        slope = (change[knot + 1] - change[knot]) / STEPS
        for offset in range(STEPS + 1):
            table[knot * STEPS + offset] = change[knot] + slope * offset
    codes, residuals = rows.codes[term], rows.residuals
    for row in range(len(codes)):
        residuals[row] -= table[codes[row]]


@step
def _draw_prior(part: Part, term: int, pulls: Floats, review: bool, sampler: Sampler) -> int:
    """The other curves of the part teach which priors are likely. Only a `review` gives ABSENT."""
    priors, count = sampler.priors, len(sampler.priors.guess)
    weights, evidence, present = sampler.work[2, : count + 1], sampler.work[3], 0
    highest = 0.0 if review else -np.inf
    for prior in range(count):
        weights[prior] = PRIOR_CURVES * priors.guess[prior]
        explained = lanes.load(priors.shrinkage[prior], 0) * lanes.load(pulls, 0)
        evidence[prior] = lanes.total(explained * lanes.load(pulls, 0)) / 2
        evidence[prior] -= part.curves.occam[term, prior]
        highest = max(highest, evidence[prior])
    for other in range(part.settings.terms):
        if other != term and part.curves.priors[other] != ABSENT:
            weights[part.curves.priors[other]] += 1
            present += 1
    odds = (1 + present) / (part.settings.absence + part.settings.terms - 1 - present)
    for prior in range(count):
        weights[prior] *= odds / (PRIOR_CURVES + present) * np.exp(evidence[prior] - highest)
    weights[count] = np.exp(-highest) if review else 0.0
    chosen = choose(sampler.stream, weights)
    return chosen if chosen < count else ABSENT


@step
def _pull(curves: Curves, term: int, deviation: float, scores: Floats, out: Floats) -> None:
    """Least squares along each axis, in standard errors, given the histogram of the `scores`."""
    for knot in range(SIZE):
        for other in range(max(knot - 1, 0), min(knot + 2, SIZE)):
            scores[knot] += curves.gram[term, knot, other] * curves.values[term, other]
    for axis in range(KNOTS):
        out[axis] = dot(curves.axes[term, axis], scores, SIZE) / deviation


@step
def update_curves(rows: Rows, part: Part, variance: float, sampler: Sampler) -> None:
    """One sweep. `variance` is that of a sum of scores, per unit of curvature."""
    curves, change, pulls = part.curves, sampler.work[0], sampler.work[1]
    for term in range(part.settings.terms):
        review = uniform(sampler.stream) < max(REVIEWED / part.settings.terms, LEAST_REVIEWED)
        was_absent = curves.priors[term] == ABSENT
        if not review and (was_absent or uniform(sampler.stream) < 0.5):
            continue
        deviation = np.sqrt(variance * part.inflation[term])
        _histogram(rows, term, _reach(curves.gram[term]), change)
        _pull(curves, term, deviation, change, pulls)
        prior = curves.priors[term] = _draw_prior(part, term, pulls, review, sampler)
        if prior == ABSENT and was_absent:
            continue
        for knot in range(SIZE):
            change[knot] = -curves.values[term, knot]
        for axis in range(KNOTS if prior != ABSENT else 0):
            shrinkage = sampler.priors.shrinkage[prior, axis]
            if shrinkage > 0 and pulls[axis] != 0:
                size = shrinkage * pulls[axis] + np.sqrt(shrinkage) * normal(sampler.stream)
                for knot in range(SIZE):
                    change[knot] += size * deviation * curves.axes[term, axis, knot]
        for knot in range(SIZE):
            curves.values[term, knot] += change[knot]
        _subtract(rows, term, change, sampler.table)

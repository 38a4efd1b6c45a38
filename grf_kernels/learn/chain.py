"""Sweeps of the chain: each part in turn draws its constant, its curves and its trees.

Every step reads the rows only through sums, so its cost is linear in them.
"""

import numpy as np

from grf_kernels.arrays import WIDTH, Bytes, Singles
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import copy
from grf_kernels.grow.streams import normal, uniform
from grf_kernels.learn.curves import update_curves
from grf_kernels.learn.state import ABSENT, DEPTHS, LEAF, NODES, Curves, Part, Rows, Sampler
from grf_kernels.learn.trees import Noise, trees_of, update_trees

LEAST_NOISE = 1e-6  # of the outcome's variance; single precision could not follow an exact fit
FEWEST_ROWS = 2.5  # in a leaf, of typical curvature
SMALLEST_SCALE = 1e-3  # of the prior's


@step
def _weighted(first: Singles, second: Singles, weights: Singles) -> float:
    """Σ first × second × weights."""
    sums = lanes.singles(0.0)
    for start in range(0, len(weights), WIDTH):
        sums += lanes.read(first, start) * lanes.read(weights, start) * lanes.read(second, start)
    return np.float64(lanes.total(sums))


@step
def _update_constant(rows: Rows, part: Part, sampler: Sampler) -> tuple[float, float]:
    """Also gives the scores' variance per unit of curvature, and a typical row's curvature."""
    scores = squares = curvatures = counts = lanes.singles(0.0)
    for start in range(0, len(rows.residuals), WIDTH):
        curvature = lanes.read(rows.curvature, start)
        score = curvature * lanes.read(rows.residuals, start)
        scores += score
        squares += score * score
        curvatures += curvature
        counts = lanes.where(curvature > 0.0, counts + 1.0, counts)
    whole = lanes.total(curvatures) + 1e-30
    # A part that rests on few rows could fit them exactly, so it borrows the level's noise.
    own = part.settings.own_noise
    variance = own * lanes.total(squares) / whole + (1 - own) * sampler.level_noise[0]
    variance = max(variance, LEAST_NOISE)
    if own == 1:
        sampler.level_noise[0] = variance
    change = (lanes.total(scores) + np.sqrt(variance * whole) * normal(sampler.stream)) / whole
    for start in range(0, len(rows.residuals), WIDTH):
        lanes.write(rows.residuals, start, lanes.read(rows.residuals, start) - change)
    return variance, whole / max(lanes.total(counts), 1.0)


@step
def _count_uses(part: Part, sampler: Sampler) -> None:
    for term in range(len(sampler.uses)):
        sampler.uses[term] = part.curves.priors[term] != ABSENT
    for tree in trees_of(part):
        for term in sampler.trees.terms[tree]:
            if term > LEAF:
                sampler.uses[term] += 1


@step
def _update_splitting(part: Part, sampler: Sampler) -> None:
    """Learn how often nodes split at each depth. Where little is to be found, few trees grow."""
    for depth in range(DEPTHS - 1):
        nodes, splits = part.settings.firmness, part.settings.firmness * part.splitting[1, depth]
        for tree in trees_of(part):
            for term in sampler.trees.terms[tree, 1 << depth : 2 << depth]:
                nodes, splits = nodes + (term != ABSENT), splits + (term > LEAF)
        part.splitting[0, depth] = splits / nodes


@step
def _update_scale(part: Part, sampler: Sampler) -> None:
    """A Metropolis step for the trees' half-normal scale, given their leaves."""
    trees, leaves, squares = sampler.trees, 0, 0.0
    for tree in trees_of(part):
        for node in range(NODES):
            if trees.terms[tree, node] == LEAF:
                leaves, squares = leaves + 1, squares + trees.values[tree, node] ** 2
    old, stretch = part.settings.scale, normal(sampler.stream) / np.sqrt(leaves)
    new = old * np.exp(stretch)
    gain = (1 - part.settings.thrift - leaves) * stretch
    gain += squares * part.settings.trees * (1 / old**2 - 1 / new**2) / 2
    gain += (old**2 - new**2) / part.settings.usual_scale**2 / 2
    if np.log(uniform(sampler.stream)) < gain and new > SMALLEST_SCALE * part.settings.usual_scale:
        part.settings.scale = new


@step
def _stretch_trees(rows: Rows, part: Part, variance: float, sampler: Sampler) -> None:
    """Draw the scale again, with the leaves in proportion. That lets idle trees fade quickly."""
    fitted, relative = part.from_trees, part.settings.scale / part.settings.usual_scale
    size = _weighted(fitted, fitted, rows.curvature) / variance
    pull = _weighted(fitted, rows.residuals, rows.curvature) / variance + size
    precision = size + relative**2
    factor = pull / precision + normal(sampler.stream) / np.sqrt(precision)
    accepted = uniform(sampler.stream) < abs(factor) ** -part.settings.thrift
    if accepted and abs(factor) * relative > SMALLEST_SCALE:
        for start in range(0, len(fitted), WIDTH):
            old = lanes.read(fitted, start)
            residuals = lanes.read(rows.residuals, start) + old * (1 - factor)
            lanes.write(rows.residuals, start, residuals)
            lanes.write(fitted, start, old * factor)
        for tree in trees_of(part):
            for node in range(NODES):
                sampler.trees.values[tree, node] *= factor
        part.settings.scale *= abs(factor)


@step
def _update_part(rows: Rows, part: Part, sampler: Sampler) -> None:
    variance, typical = _update_constant(rows, part, sampler)
    update_curves(rows, part, variance, sampler)
    if part.settings.trees and part.settings.terms:
        before = sampler.before[1]
        copy(rows.residuals, before)
        _count_uses(part, sampler)
        noise = Noise(variance, part.settings.scale**2 / part.settings.trees, FEWEST_ROWS * typical)
        update_trees(rows, part, noise, sampler)
        for start in range(0, len(before), WIDTH):
            change = lanes.read(before, start) - lanes.read(rows.residuals, start)
            lanes.write(part.from_trees, start, lanes.read(part.from_trees, start) + change)
        _update_scale(part, sampler)
        _update_splitting(part, sampler)
        _stretch_trees(rows, part, variance * part.settings.inflation, sampler)


@step
def _visit(data: tuple[Bytes, Singles], part: Part, sampler: Sampler) -> None:
    """Update a part on the residuals in its own units, which are over its basis."""
    (codes, residuals), before, own = data, sampler.before[0], sampler.before[2]
    for start in range(0, len(residuals), WIDTH):
        basis = lanes.read(part.basis, start)
        ratio = lanes.where(basis == 0.0, 0.0, lanes.read(residuals, start) / basis)
        lanes.write(before, start, ratio)
        lanes.write(own, start, ratio)
    _update_part(Rows(codes, own, part.curvature), part, sampler)
    for start in range(0, len(residuals), WIDTH):
        change = lanes.read(own, start) - lanes.read(before, start)
        lanes.write(part.fitted, start, lanes.read(part.fitted, start) - change)
        change *= lanes.read(part.basis, start)
        lanes.write(residuals, start, lanes.read(residuals, start) + change)


@kernel
def sweep(data: tuple[Bytes, Singles], parts: Part, sampler: Sampler, sweeps: int) -> None:
    """`data` is the rows' codes, and their residuals, which stay current."""
    axes, gram, occam, values, priors = parts.curves
    for _ in range(sweeps):
        for index in range(len(parts.settings)):
            part = Part(
                parts.basis[index],
                parts.curvature[index],
                parts.inflation[index],
                parts.fitted[index],
                parts.from_trees[index],
                parts.splitting[index],
                parts.settings[index],
                Curves(axes[index], gram[index], occam[index], values[index], priors[index]),
            )
            _visit(data, part, sampler)

"""Gibbs steps on a sum of small trees.

A step takes a leaf, or a node whose children are leaves. From a histogram of its rows at a few
cuts of one term, it draws whether and where to split, and then the leaves' values.
"""

from typing import Any, NamedTuple

import numpy as np

from grf_kernels.arrays import WIDTH, Bytes, Floats
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import step
from grf_kernels.compiler.views import bit_length, sum_of
from grf_kernels.grow.streams import below, choose, normal, uniform
from grf_kernels.learn.state import ABSENT, LEAF, NODES, Part, Rows, Sampler

TRIED = 4  # cuts in one histogram
VISITS = 0.35  # the chance that a sweep takes up a node
REDRAWS = 0.25  # the chance that a leaf which stays one gets a new value, at the cost of a pass
CONCENTRATION = 0.2  # the uses with which every term starts; a low number keeps the choice sparse


class Twig(NamedTuple):
    """A node as a pair of leaves. If it is itself a leaf, both have its value."""

    node: int
    split: bool
    cut: int
    left: float
    right: float


class Noise(NamedTuple):
    variance: float  # of a sum of scores, per unit of curvature
    leaf_variance: float  # the prior's
    least_curvature: float  # of a leaf


@step
def trees_of(part: Part) -> range:
    return range(part.settings.first_tree, part.settings.first_tree + part.settings.trees)


@step
def _leaves(twig: Twig) -> tuple[int, int]:
    first = 2 * twig.node if twig.split else twig.node
    return first, first + twig.split


@step
def _add_where(chosen: Any, values: tuple[Any, Any], sums: tuple[Any, Any]) -> tuple[Any, Any]:
    first, second = lanes.where(chosen, values[0], 0.0), lanes.where(chosen, values[1], 0.0)
    return sums[0] + first, sums[1] + second


@step
def _histogram(rows: Rows, labels: Bytes, term: int, twig: Twig, out: Floats) -> None:
    """out[1] and out[2]: the scores and curvature up to each cut in out[0], then in all.

    The scores are those that the node's rows would have without it.
    """
    codes, cuts = rows.codes[term], out[0]
    cut0, cut1, cut2, cut3 = cuts[0], cuts[1], cuts[2], cuts[3]
    g0 = g1 = g2 = g3 = g = h0 = h1 = h2 = h3 = h = lanes.singles(0.0)
    first, second = _leaves(twig)
    left = lanes.singles(twig.left)
    for start in range(0, len(labels), WIDTH):
        label, code = lanes.read(labels, start), lanes.singles(lanes.read(codes, start))
        inside = (label == first) | (label == second)
        curvature = lanes.where(inside, lanes.read(rows.curvature, start), 0.0)
        own = lanes.where(label == first, left, twig.right)
        score = curvature * (lanes.read(rows.residuals, start) + own)
        g, h = g + score, h + curvature
        g0, h0 = _add_where(code <= cut0, (score, curvature), (g0, h0))
        g1, h1 = _add_where(code <= cut1, (score, curvature), (g1, h1))
        g2, h2 = _add_where(code <= cut2, (score, curvature), (g2, h2))
        g3, h3 = _add_where(code <= cut3, (score, curvature), (g3, h3))
    out[1, 0], out[1, 1], out[1, 2] = lanes.total(g0), lanes.total(g1), lanes.total(g2)
    out[2, 0], out[2, 1], out[2, 2] = lanes.total(h0), lanes.total(h1), lanes.total(h2)
    out[1, 3], out[1, TRIED] = lanes.total(g3), lanes.total(g)
    out[2, 3], out[2, TRIED] = lanes.total(h3), lanes.total(h)


@step
def _replace(rows: Rows, labels: Bytes, term: int, old: Twig, new: Twig) -> None:
    """Move the node's rows to their new leaves, and keep the residuals current."""
    codes, residuals = rows.codes[term], rows.residuals
    (first, second), (low, high) = _leaves(old), _leaves(new)
    moved = old.split != new.split or (new.split and old.cut != new.cut)
    cut, lows = new.cut, lanes.integers(low)
    old_left, new_left = lanes.singles(old.left), lanes.singles(new.left)
    for start in range(0, len(labels), WIDTH):
        label, goes_right = lanes.read(labels, start), lanes.singles(lanes.read(codes, start)) > cut
        inside = (label == first) | (label == second)
        change = lanes.where(label == first, old_left, old.right)
        change -= lanes.where(goes_right, new.right, new_left)
        change = lanes.where(inside, change, 0.0)
        lanes.write(residuals, start, lanes.read(residuals, start) + change)
        if moved:
            leaf = lanes.where(goes_right, high, lows)
            lanes.write(labels, start, lanes.where(inside, leaf, label))


@step
def _log_evidence(score: float, curvature: float, noise: Noise) -> float:
    spread = 1 + noise.leaf_variance * curvature / noise.variance
    return (noise.leaf_variance * (score / noise.variance) ** 2 / spread - np.log(spread)) / 2


@step
def _draw_value(score: float, curvature: float, noise: Noise, sampler: Sampler) -> float:
    precision = curvature / noise.variance + 1 / noise.leaf_variance
    return score / noise.variance / precision + normal(sampler.stream) / np.sqrt(precision)


@step
def _draw_twig(node: int, odds: float, noise: Noise, sampler: Sampler) -> Twig:
    """From the histogram in the scratch. `odds` are the prior's, of a split against a leaf."""
    work = sampler.work
    cuts, scores, curvatures, weights = work[0], work[1], work[2], work[3, : TRIED + 1]
    score, curvature = scores[TRIED], curvatures[TRIED]
    weights[TRIED] = highest = _log_evidence(score, curvature, noise) - np.log(odds / TRIED)
    for tried in range(TRIED):
        left, right = curvatures[tried], curvature - curvatures[tried]
        weights[tried] = -np.inf
        if min(left, right) >= noise.least_curvature:
            weights[tried] = _log_evidence(scores[tried], left, noise)
            weights[tried] += _log_evidence(score - scores[tried], right, noise)
            highest = max(highest, weights[tried])
    for tried in range(TRIED + 1):
        weights[tried] = np.exp(weights[tried] - highest)
    chosen = choose(sampler.stream, weights)
    left = right = _draw_value(scores[chosen], curvatures[chosen], noise, sampler)
    if chosen < TRIED:
        right = _draw_value(score - scores[chosen], curvature - curvatures[chosen], noise, sampler)
    return Twig(node, chosen < TRIED, int(cuts[chosen % TRIED]), left, right)


@step
def _offer_cuts(term: int, old: Twig, sampler: Sampler) -> None:
    """Evenly spaced cuts, near or far apart. Any present one has a random place among them."""
    count, stream = sampler.cuts.counts[term], sampler.stream
    codes = sampler.cuts.codes[term, :count]
    anchor = sampler.cuts.places[term, old.cut] if old.split else below(stream, count)
    stride = max(1, count // TRIED >> max(0, below(stream, 8) - 2))
    anchor += (count - stride) * below(stream, TRIED)
    for tried in range(TRIED):
        sampler.work[0, tried] = codes[(anchor + tried * stride) % count]


@step
def _offer_term(part: Part, sampler: Sampler, uses: float) -> int:
    """Half the time any term, so that new ones get a hearing; else one by its `uses` so far."""
    if uses > 0 and uniform(sampler.stream) < 0.5:
        return choose(sampler.stream, sampler.uses)
    return below(sampler.stream, part.settings.terms)


@step
def _split_odds(node: int, share: float, uses: float, part: Part) -> float:
    """The prior odds of a split on a term that has a `share` of the uses, over its offer's."""
    terms = part.settings.terms
    prior = (CONCENTRATION + share) / (CONCENTRATION * terms + uses)
    offer = (1 / terms + share / uses) / 2 if uses > 0 else 1 / terms
    depth = bit_length(node) - 1
    chance, next_chance = part.splitting[0, depth], part.splitting[0, depth + 1]
    return chance / (1 - chance) * (1 - next_chance) ** 2 * prior / offer


@step
def update_trees(rows: Rows, part: Part, noise: Noise, sampler: Sampler) -> None:
    """One sweep. `sampler.uses` must be current, and stays so."""
    uses, trees = sum_of(sampler.uses), sampler.trees
    for tree in trees_of(part):
        terms, cuts, values = trees.terms[tree], trees.cuts[tree], trees.values[tree]
        for node in range(1, NODES // 2):
            term, left, right = terms[node], 2 * node, 2 * node + 1
            if term == ABSENT or max(terms[left], terms[right]) > LEAF:
                continue
            if uniform(sampler.stream) > VISITS:
                continue
            if term == LEAF:
                old = Twig(node, False, 0, values[node], values[node])
                term = _offer_term(part, sampler, uses)
            else:
                old = Twig(node, True, cuts[node], values[left], values[right])
                sampler.uses[term] -= 1
                uses -= 1
            _offer_cuts(term, old, sampler)
            _histogram(rows, trees.labels[tree], term, old, sampler.work)
            odds = _split_odds(node, sampler.uses[term], uses, part)
            variance = noise.variance * part.inflation[term]
            own = Noise(variance, noise.leaf_variance, noise.least_curvature)
            new = _draw_twig(node, odds, own, sampler)
            if not (old.split or new.split) and uniform(sampler.stream) > REDRAWS:
                continue
            _replace(rows, trees.labels[tree], term, old, new)
            terms[node], cuts[node] = term if new.split else LEAF, new.cut
            terms[left] = terms[right] = LEAF if new.split else ABSENT
            values[node], values[left], values[right] = new.left, new.left, new.right
            sampler.uses[term] += new.split
            uses += new.split

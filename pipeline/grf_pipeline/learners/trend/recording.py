"""Keep a chain's draws as it runs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_kernels.learn.evaluate import CurveList, NodeList
from grf_kernels.learn.state import ABSENT, DEPTHS, LEAF, NODES, SIZE
from grf_pipeline.learners.trend.chain import Chain
from grf_pipeline.learners.trend.draws import Draws, join_lists, list_curves
from grf_pipeline.learners.trend.terms import from_codes

DRAWS = 20
PROBED_ROWS, GLANCED_ROWS = 5000, 300
WORKING_SPLITS = 10.0  # what the splits on a term explain, in units of the noise, if it matters
MAIN_MEMBER = 0.25  # of an index's largest curve


class Recording(NamedTuple):
    draws: Draws
    unexplained: Floats  # what its fit of E[y | x] leaves of each row's outcome
    presence: Floats  # how often the coefficients read each shared term


def _snapshot(chain: Chain, draw: int) -> tuple[CurveList, NodeList]:
    """The stored parts, with the terms numbered as in `Draws`."""
    first, trees = chain.regression.first_stored, chain.sampler.trees
    numbers = np.append(chain.kept, chain.job.shared + np.arange(len(chain.index_knots)))
    settings, own = chain.parts.settings[first:], list_curves(chain.parts.curves.values[first:])
    slots = np.arange(draw * len(settings), (draw + 1) * len(settings), dtype=np.uint32)
    curves = CurveList(slots[own.slots], numbers[own.terms].astype(np.uint32), own.values)
    tree, node = np.nonzero(trees.terms[settings["first_tree"][0] :] != ABSENT)
    slots, at = np.repeat(slots, settings["trees"])[tree], (tree + settings["first_tree"][0], node)
    is_leaf = trees.terms[at] == LEAF
    values = np.where(is_leaf, trees.values[at], trees.cuts[at]).astype(np.float32)
    terms = np.where(is_leaf, LEAF, numbers[trees.terms[at]])
    return curves, NodeList(slots, node.astype(np.uint8), terms, values)


def _split_gains(chain: Chain) -> Floats:
    """(trees, NODES): the variance of each tree that lies between the two sides of each node."""
    trees, rows = chain.sampler.trees, slice(0, chain.rows, -(-chain.rows // GLANCED_ROWS))
    places = trees.labels[:, rows] + NODES * np.arange(len(trees.labels))[:, None]
    shares = np.bincount(places.ravel(), minlength=trees.values.size).reshape(-1, NODES)
    shares = shares / places.shape[1] + 1e-12
    sums, gains = shares * trees.values, np.zeros(shares.shape)
    for depth in reversed(range(DEPTHS - 1)):
        nodes = np.arange(2**depth, 2 ** (depth + 1))
        left, right = 2 * nodes, 2 * nodes + 1
        shares[:, nodes] += shares[:, left] + shares[:, right]
        sums[:, nodes] += sums[:, left] + sums[:, right]
        gaps = sums[:, left] / shares[:, left] - sums[:, right] / shares[:, right]
        gains[:, nodes] = gaps**2 * shares[:, left] * shares[:, right] / shares[:, nodes]
    return gains


def _terms_in_use(chain: Chain) -> Flags:
    """Of those that the chain kept. An index's main terms count if it does."""
    first, parts = chain.regression.first_stored, chain.parts
    in_use = np.any(parts.curves.priors[first:] != ABSENT, axis=0)
    terms, gains = chain.sampler.trees.terms, _split_gains(chain)
    for own, curvature in zip(parts.settings[first:], parts.curvature[first:], strict=True):
        its = slice(own["first_tree"], own["first_tree"] + own["trees"])
        splits = terms[its] > LEAF
        explained = np.bincount(terms[its][splits], gains[its][splits], len(in_use))
        noise = chain.sampler.level_noise[0] * own["inflation"]
        in_use |= explained * curvature.sum(dtype=float) > WORKING_SPLITS * noise
    sizes = np.ptp(chain.index_values[in_use[chain.indices]], axis=2)[:, chain.kept]
    members = sizes > MAIN_MEMBER * sizes.max(axis=1, keepdims=True, initial=0)
    return in_use[: len(chain.kept)] | members.any(axis=0)


def _centred(draws: Draws, chain: Chain) -> Draws:
    """So that each draw's variation is apart from the level's, which the blend finds."""
    leverage, job = chain.regression.leverage, chain.job
    rows = np.flatnonzero(leverage)
    rows = rows[:: -(-len(rows) // PROBED_ROWS)]
    values = draws.at(from_codes(job.codes[: job.shared].take(rows, axis=1)))[0]
    return replace(draws, levels=np.average(values, axis=2, weights=leverage[rows]))


def record(chain: Chain, sweeps: float) -> Recording:
    """Run so many sweeps."""
    regression, snapshots = chain.regression, []
    fitted, presence = np.zeros((len(regression.kinds), chain.rows)), np.zeros(chain.job.shared)
    for draw in range(DRAWS):
        chain.run(sweeps / DRAWS)
        snapshots.append(_snapshot(chain, draw))
        fitted += chain.parts.fitted[:, : chain.rows]
        presence[chain.kept] += _terms_in_use(chain) / DRAWS
    curves, trees = zip(*snapshots, strict=True)
    readout = chain.unit * regression.readout[:, regression.first_stored :]
    draws = Draws(
        indices=list_curves(chain.index_values),
        index_knots=chain.index_knots,
        curves=join_lists(CurveList, curves),
        trees=join_lists(NodeList, trees),
        readout=readout,
        levels=np.zeros((DRAWS, len(readout))),
        variances=list_curves(np.zeros((0, 0, SIZE))),
    )
    explained = chain.unit / DRAWS * np.einsum("fi,fi->i", regression.expected, fitted)
    return Recording(_centred(draws, chain), chain.outcome - explained, presence)

"""Keep a chain's draws as it runs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_kernels.learn.evaluate import CurveList, NodeList
from grf_kernels.learn.state import ABSENT, LEAF, SIZE
from grf_pipeline.learners.trend.chain import Chain
from grf_pipeline.learners.trend.draws import Draws, list_curves
from grf_pipeline.learners.trend.terms import from_codes

DRAWS = 20
PROBED_ROWS, GLANCED_ROWS = 5000, 300
WORKING_TREE = 10.0  # what a tree explains, in units of the noise, if its splits mean something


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


def _terms_in_use(chain: Chain) -> Flags:
    """Of those that the chain kept. A pair's terms count if its indices do."""
    first, parts = chain.regression.first_stored, chain.parts
    in_use = np.any(parts.curves.priors[first:] != ABSENT, axis=0)
    trees, rows = chain.sampler.trees, slice(0, chain.rows, -(-chain.rows // GLANCED_ROWS))
    spreads = np.take_along_axis(trees.values, trees.labels[:, rows], axis=1).var(axis=1)
    for own, curvature in zip(parts.settings[first:], parts.curvature[first:], strict=True):
        its = slice(own["first_tree"], own["first_tree"] + own["trees"])
        explained = spreads[its] * curvature.sum(dtype=float) / chain.sampler.level_noise[0]
        terms = trees.terms[its][explained > WORKING_TREE * own["inflation"]]
        in_use[terms[terms > LEAF]] = True
    members = chain.index_values[in_use[chain.indices]].any(axis=2)[:, chain.kept]
    return in_use[: len(chain.kept)] | members[members.sum(axis=1) == 2].any(axis=0)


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
        curves=CurveList(*map(np.concatenate, zip(*curves, strict=True))),
        trees=NodeList(*map(np.concatenate, zip(*trees, strict=True))),
        readout=readout,
        levels=np.zeros((DRAWS, len(readout))),
        variances=list_curves(np.zeros((0, 0, SIZE))),
    )
    explained = chain.unit / DRAWS * np.einsum("fi,fi->i", regression.expected, fitted)
    return Recording(_centred(draws, chain), chain.outcome - explained, presence)

"""The course of one chain: first without a fold of the rows, and then, if wanted, with them all.

The simplest explanations come first: the level before the effects, and curves before trees.
Otherwise a chain would stay for long with a signal spread over parts that it does not need.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.trend.chain import Chain, Job
from grf_pipeline.learners.trend.draws import Draws
from grf_pipeline.learners.trend.indices import add_link, add_pairs
from grf_pipeline.learners.trend.recording import record
from grf_pipeline.learners.trend.regression import ARM

EAGER_SPLITS, FIXED, LOOSE = 0.9, 1e9, 5.0  # a root's chance while exploring; and two firmnesses
INTRICATE = 300.0  # what trees explain, in units of the noise, before a chain runs longer
CLEARLY = 40.0  # in the same units, more than chance makes of two chains' difference in fit


class Result(NamedTuple):
    held_out: Draws
    unexplained: Floats  # of the fold's outcomes, by the held-out fit of E[y | x]
    presence: Floats  # how often the coefficients read each shared term
    final: Draws | None


def _explore(chain: Chain, usual: int, with_pairs: bool) -> bool:
    """Let in one ingredient after another. Gives whether any pairs were among them."""
    kinds = chain.regression.kinds
    chain.set_tree_priors(0.0, EAGER_SPLITS, FIXED)  # a pure interaction shows in no first split
    chain.admit(0, with_trees=False)
    add_link(chain, 0, usual / 40)
    pairs = with_pairs and add_pairs(chain, 0)
    chain.admit(0, with_trees=True)
    chain.run(usual / 20)
    if not chain.regression.is_mean:
        for part in (part for part, kind in enumerate(kinds) if part and kind != ARM):
            chain.admit(part, with_trees=False)
        add_link(chain, 1, usual / 20)
        pairs += with_pairs and add_pairs(chain, 1)
    chain.inflate(chain.residuals)
    for part in range(len(kinds)):
        chain.admit(part, with_trees=True)
    chain.run(usual / 5)
    return pairs > 0


def _start(job: Job, outcome: int, weights: Floats, seed: np.uint64) -> Chain:
    """A pair half explains a pattern of steps, and then keeps the trees from it. So try without."""
    chain = Chain(job, outcome, weights, seed)
    if not _explore(chain, job.sweeps[0], with_pairs=True):
        return chain
    _explore(rival := Chain(job, outcome, weights, seed), job.sweeps[0], with_pairs=False)
    return rival if rival.misfit() * (1 + CLEARLY / chain.rows) < chain.misfit() else chain


def _burn_in(chain: Chain, usual: int, most: int) -> float:
    """Gives the sweeps that the fit calls for: sharp and intricate ones mix slowly."""
    sweeps = np.clip(usual * np.sqrt(chain.explained_by_trees().sum() / INTRICATE), usual, most)
    if sweeps > usual:
        chain.set_tree_priors(-3.0, EAGER_SPLITS, FIXED)
        chain.run((sweeps - usual) / 5)
    kinds = chain.regression.kinds
    thrift, root_splits = np.array([(kind.thrift, kind.root_splits) for kind in kinds]).T
    chain.set_tree_priors(thrift, root_splits, LOOSE)
    chain.run(sweeps / 4)
    return float(sweeps)


def run_chain(task: tuple[int, int, np.uint64], job: Job) -> Result:
    """`task` is the outcome, the fold and the seed."""
    outcome, fold, seed = task
    weights, in_fold = job.regression.weights, job.folds == fold
    chain = _start(job, outcome, weights * ~in_fold, seed)
    sweeps = _burn_in(chain, *job.sweeps)
    held_out = record(chain, sweeps / 2)
    if not job.goes_on:
        return Result(held_out.draws, held_out.unexplained[in_fold], held_out.presence, None)
    chain.weigh(weights)
    chain.run(sweeps / 8)
    final = record(chain, sweeps / 2)
    return Result(held_out.draws, held_out.unexplained[in_fold], final.presence, final.draws)

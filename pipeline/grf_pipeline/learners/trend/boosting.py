"""Boosted trees for the effects or means of one sample of coded rows."""

from dataclasses import dataclass

import numpy as np

from grf_kernels.arrays import Bytes, Flags, Floats
from grf_kernels.learn.boost import CODES, MASS, PULL, Scratch, Tree, grow_step, take_step
from grf_kernels.learn.evaluate import NodeList
from grf_kernels.learn.state import LEAF
from grf_pipeline.learners.linear_moment import LinearMoment

NODES = 128  # six levels of splits
RATE = 0.2
PENALTY = 11.0  # what a split must gain, in variances of the noise
ROUNDS_PER_NOISE = 4  # after which that variance is measured again
FEWEST_ROWS = 100  # of a leaf, whose value is also shrunk as if by so many more
MOST_ROUNDS, PATIENCE = 80, 4  # boosting ends after so many trees in a row without a split


def _prune(tree: Tree, prior: float, penalty: float) -> tuple[Flags, Floats]:
    """Which nodes keep their split; and each node's value, which below a leaf is that leaf's.

    The tree is grown in full first, since an interaction may gain nothing by its first split.
    """
    values = tree.sums[:, PULL] / (tree.sums[:, MASS] + prior)
    best, splits = (values * tree.sums[:, PULL]).tolist(), np.zeros(NODES, bool)
    for node in range(NODES // 2 - 1, 0, -1):
        below = best[2 * node] + best[2 * node + 1] - penalty
        if tree.terms[node] != LEAF and below > best[node]:
            best[node], splits[node] = below, True
    for node in range(2, NODES):
        if not splits[node // 2]:
            splits[node], values[node] = False, values[node // 2]
    return splits, RATE * values


def _listed(tree: Tree, splits: Flags, values: Floats, slot: int) -> NodeList:
    nodes = np.flatnonzero((np.arange(NODES) == 1) | splits.repeat(2)[:NODES])
    terms = np.where(splits, tree.terms, LEAF)[nodes]
    stored = np.where(splits, tree.cuts, values)[nodes].astype(np.float32)
    return NodeList(np.full(len(nodes), slot, np.uint32), nodes.astype(np.uint8), terms, stored)


@dataclass
class Booster:
    """The rows must be in random order, as each tree is grown on a run of half of them."""

    codes: Bytes  # (n, terms)
    linear: LinearMoment
    random: np.random.Generator

    def __post_init__(self) -> None:
        half, terms = len(self.codes) // 2, self.codes.shape[1]
        self._tree = Tree(
            np.zeros(NODES, np.int64), np.zeros(NODES, np.uint8), np.zeros((NODES, 2))
        )
        histograms = np.empty((NODES // 2, terms * CODES * 2))
        self._scratch = Scratch(np.empty(half, np.uint8), np.empty(half + 1, np.uint32), histograms)
        self._rows = np.empty((half, 2))

    def _noise(self, residuals: Floats, lever: Floats) -> float:
        """The variance of the gradient per unit of curvature, which clusters may raise."""
        pulls, mass = self.linear.weights * lever * residuals, self.linear.weights * lever**2
        by_cluster = self.linear.by_cluster(pulls[:, None])
        return max((pulls**2).sum(), (by_cluster**2).sum()) / mass.sum()

    def _grow(self, residuals: Floats, lever: Floats, least: float) -> Tree:
        start = self.random.integers(len(residuals) - len(self._rows) + 1)
        span = slice(start, start + len(self._rows))
        weighted = self.linear.weights[span] * lever[span]
        self._rows[:, PULL], self._rows[:, MASS] = (
            weighted * residuals[span],
            weighted * lever[span],
        )
        grow_step(self.codes[span], self._rows, least, self._scratch, self._tree)
        return self._tree

    def _of_outcome(self, residuals: Floats, first_slot: int) -> list[NodeList]:
        """Each coefficient takes a step in turn. Columns are scaled, so units cannot matter."""
        linear, steps, idle = self.linear, [], 0
        unit, sizes = residuals.std() or 1.0, np.sqrt((linear.instrument**2).mean(axis=0))
        residuals = residuals / unit
        levers, slopes = ((own / sizes).T.copy() for own in (linear.instrument, linear.w))
        least = FEWEST_ROWS * linear.weights.mean()
        for done in range(MOST_ROUNDS):
            if done % ROUNDS_PER_NOISE == 0:
                penalties = [PENALTY * self._noise(residuals, lever) + 1e-9 for lever in levers]
            for k, (lever, slope) in enumerate(zip(levers, slopes, strict=True)):
                tree = self._grow(residuals, lever, least)
                splits, values = _prune(tree, least, penalties[k])
                reached = 2 << int(np.flatnonzero(splits).max(initial=0)).bit_length()
                take_step(self.codes, tree, values[:reached], slope, residuals)
                steps.append(_listed(tree, splits, values * unit / sizes[k], first_slot + k))
                idle = 0 if splits[1] else idle + 1
            if idle >= PATIENCE * len(levers):
                break
        return steps

    def fit(self, start: Floats) -> list[NodeList]:
        """Trees to add to `start` (n, parameters), each in the slot of its parameter."""
        left = self.linear.residuals(start + self.linear.level(start))
        width = self.linear.w.shape[1]
        return [step for k, own in enumerate(left.T) for step in self._of_outcome(own, k * width)]

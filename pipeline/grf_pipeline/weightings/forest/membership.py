"""Which trees draw a row of a partition. Any worker can tell, from the row's links alone."""

from dataclasses import dataclass

import numpy as np

from grf_kernels.alpha.fill import draw_by_hash
from grf_kernels.arrays import Counts, Flags, Indices
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.tables.sample import Links, scrambled
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.blocks import TreeBlock


@dataclass(frozen=True, eq=False)
class ForestFrame(Shared):
    """What routing needs besides the trees and the covariates."""

    units: Indices
    bag_size: int
    sample_fraction: float

    def _by_hash(self, links: Links, first: int, count: int) -> Flags:
        trees = np.arange(first, first + count)
        salts = scrambled(np.column_stack([2 * (trees // self.bag_size), 2 * trees + 1]))
        in_bag, drawn = 0.5 if self.bag_size > 1 else 1.0, np.empty((count, len(links.keys)), bool)
        keys, shares = (links.keys >> 32).astype(np.uint32), (in_bag, self.sample_fraction / in_bag)
        draw_by_hash(keys, salts.astype(np.uint32), shares, drawn.view(np.uint8))
        return drawn

    def _filled_by(self, block: TreeBlock, rows: Counts) -> Flags:
        """Whether the units of these core rows fill each tree's leaves."""
        fills = np.zeros((len(block), len(self.units)), bool)
        for flags, members in zip(fills, block.members_by_tree(), strict=True):
            flags[self.units[members]] = True
        return fills[:, self.units[rows]]

    def draws(self, block: TreeBlock, first: int, links: Links, filling: bool = False) -> Flags:
        """(trees, rows), for a block whose `first` tree has this number in the forest.

        A unit that the core has keeps the role that each tree gave it there. Any other is drawn by
        a hash, and then always fills. With `filling`, those that only grow a tree are left out.
        """
        drawn = self._by_hash(links, first, len(block))
        known = np.flatnonzero((links.anchors >= 0) & ~(links.in_core & filling))
        if len(anchors := links.anchors[known]):
            roles = (
                self._filled_by(block, anchors) if filling else block.drew(Queries(rows=anchors))
            )
            drawn[:, known] = roles
        return drawn

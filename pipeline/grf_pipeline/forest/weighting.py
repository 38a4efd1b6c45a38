"""A grown forest as a weighting."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.records import LEAF, MISSING, Shard
from grf_pipeline.errors import fields_of
from grf_pipeline.execution import Backend
from grf_pipeline.feedback import warn
from grf_pipeline.forest.growth import TreeBlock
from grf_pipeline.forest.routing import ForestFrame, Table, average_leaves, find_neighbourhoods
from grf_pipeline.forest.settings import ForestSettings
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Weighting
from grf_pipeline.weightings.neighbourhoods import Products

LEAVES_PER_TASK = 40_000_000  # queries × trees
MOST_FACTORED_STATISTICS = 64  # past this, M·statistics outweighs the forest many times


@dataclass(eq=False)
class ForestWeighting(Weighting):
    sample: Sample
    settings: ForestSettings
    blocks: list[TreeBlock]
    _averaged: tuple[Products, list[Table]] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        bag_size = self.settings.bag_size or 1
        self._frame = ForestFrame(self.sample.covariates, self.sample.units, bag_size)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_averaged": None}

    def finder(self, products: Products | None, backend: Backend) -> tuple[Any, ...]:
        means: list[Table] = []
        if products is not None and len(products.pairs) <= MOST_FACTORED_STATISTICS:
            averaged = self._averaged
            if averaged is None or averaged[0] is not products:
                statistics = Table(products.table())
                tables = backend.map("", average_leaves, self.blocks, statistics)
                averaged = self._averaged = products, list(tables)
            means = averaged[1]
        return find_neighbourhoods, self._frame, self.blocks, means

    def entries_per_query(self) -> float:
        sizes = np.diff(self.blocks[0].shard.leaf_starts).astype(float)
        met = (sizes**2).sum() / max(sizes.sum(), 1)  # a query tends to fall in the larger leaves
        return max(1.0, min(met * self.settings.n_estimators, len(self.sample)))

    def rows_per_task(self) -> int:
        return min(LEAVES_PER_TASK // self.settings.n_estimators, 100_000)

    def why_no_errors(self) -> str | None:
        if self.settings.sampling == "bootstrap":
            return "the theory behind them needs subsamples drawn without replacement"
        if not self.settings.honesty:
            return "the theory behind them needs honest trees, and honesty is off"
        if self.settings.bag_size == 1:
            return "they compare trees within little bags, and bag_size is 1"
        return None

    def check(self, points: Floats) -> None:
        covariates, blanks = self.sample.covariates, np.isnan(points).sum(axis=0)
        for column in np.flatnonzero(blanks):
            if MISSING not in covariates.ranks[column]:
                warn(
                    f"{covariates.names[column]!r} is blank in {blanks[column]:,} query row(s) but "
                    "never in training. Those rows are treated as having its lowest value."
                )

    def part(self, span: slice) -> "ForestWeighting":
        """The forest of some of the blocks. It shares their leaf means, if they are known."""
        part = ForestWeighting(self.sample, self.settings, self.blocks[span])
        part._frame = self._frame
        if self._averaged:
            part._averaged = self._averaged[0], self._averaged[1][span]
        return part

    @property
    def target_weights(self) -> Floats:
        """How much each training row counts in an average."""
        if self.settings.equalize_cluster_weights:
            return 1 / np.bincount(self.sample.units)[self.sample.units]
        return self.sample.weights

    def share_unsplit(self) -> float:
        return float(np.mean(np.concatenate([block.shard.roots for block in self.blocks]) >= LEAF))

    def describe(self) -> tuple[str, dict[str, Any]]:
        return "forest", fields_of(self.settings, ForestSettings)

    def state(self) -> dict[str, Any]:
        blocks = [[*block.shard, block.sampled] for block in self.blocks]
        return {"settings": fields_of(self.settings, ForestSettings), "blocks": blocks}

    @classmethod
    def restore(cls, sample: Sample, state: dict[str, Any]) -> "ForestWeighting":
        blocks = [TreeBlock(Shard(*arrays[:-1]), arrays[-1]) for arrays in state["blocks"]]
        return cls(sample, ForestSettings(**state["settings"]), blocks)

"""A grown forest as a weighting."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.records import COLUMN, LEAF, LEFT, RIGHT
from grf_pipeline.runtime.backend import Backend, Scratch
from grf_pipeline.runtime.errors import fields_of
from grf_pipeline.runtime.spill import LARGE
from grf_pipeline.solvers.neighbourhoods import Products
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Weighting
from grf_pipeline.weightings.forest.blocks import TreeBlock
from grf_pipeline.weightings.forest.membership import ForestFrame
from grf_pipeline.weightings.forest.routing import LeafMeans, average_leaves, find_neighbourhoods
from grf_pipeline.weightings.forest.settings import ForestSettings, block_edges

LEAVES_PER_TASK = 32_000_000  # queries × trees
RANKS_PER_TASK = 16_000_000  # queries × covariates
FEW_QUERIES = 100
IMPORTANT_DEPTHS = 4
MOST_MEANS_ON_DEMAND = 20_000_000
MOST_FACTORED_STATISTICS = 64  # past this, M·statistics outweighs a forest of small leaves
SMALL_LEAF = 5  # rows


def most_statistics(leaf_size: float) -> float:
    """That are worth keeping by leaf. Many arms have many, but their leaves are large and few."""
    return MOST_FACTORED_STATISTICS * max(1, leaf_size / SMALL_LEAF)


def is_large(sample: Sample, settings: ForestSettings) -> bool:
    return len(sample) * settings.n_estimators > LARGE


@dataclass(eq=False)
class ForestWeighting(Weighting):
    sample: Sample
    settings: ForestSettings
    blocks: list[TreeBlock]
    key: str = ""
    _averaged: tuple[Products, Any, list[Any]] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        bag_size, fraction = self.settings.bag_size or 1, self.settings.sample_fraction or 0.5
        self.frame = ForestFrame(self.sample.units, bag_size, fraction)
        self._filled: list[LeafMeans] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_averaged": None}

    def _leaf_means(self, products: Products, queries: int, backend: Backend) -> Any:
        """For all leaves, kept where the tasks run. A few queries average their own leaves."""
        place, averaged = getattr(backend, "client", None), self._averaged
        if averaged and averaged[0] is products and averaged[1] is place:
            return averaged[2]
        leaves_per_tree = len(self.blocks[0].arrays.leaf_starts) / len(self.blocks[0])
        cells = queries * sum(map(len, self.blocks)) * len(products.pairs)
        if queries < max(leaves_per_tree, FEW_QUERIES) and cells <= MOST_MEANS_ON_DEMAND:
            return products
        averaged = self._averaged = None  # free the old means first
        means = backend.keep(average_leaves, self.blocks, products)
        self._averaged = products, place, means
        return means

    def _may_factor(self, products: Products) -> bool:
        first = self.blocks[0].arrays
        return len(products.pairs) <= most_statistics(len(first.members) / len(first.leaf_starts))

    def finder(self, products: Products | None, queries: int, backend: Backend) -> tuple[Any, ...]:
        means = self._filled or []
        if not means and products is not None and self._may_factor(products):
            means = self._leaf_means(products, queries, backend)
        covariates = self.sample.covariates
        return find_neighbourhoods, covariates, self.frame, self.blocks, means, Scratch()

    def entries_per_query(self) -> float:
        sizes = np.diff(self.blocks[0].arrays.leaf_starts).astype(float)
        met = (sizes**2).sum() / max(sizes.sum(), 1)  # a query tends to fall in the larger leaves
        return max(1.0, min(met * self.settings.n_estimators, len(self.sample)))

    def rows_per_task(self) -> int:
        ranked = RANKS_PER_TASK // len(self.sample.covariates.names)
        return min(LEAVES_PER_TASK // sum(map(len, self.blocks)), ranked, 400_000)

    def why_no_errors(self) -> str | None:
        if self.settings.sampling == "bootstrap":
            return "the theory behind them needs subsamples drawn without replacement"
        if not self.settings.honesty:
            return "the theory behind them needs honest trees, and honesty is off"
        if self.settings.bag_size == 1:
            return "they compare trees within little bags, and bag_size is 1"
        return None

    def _cut(self, trees: float) -> int:
        """The number of blocks up to the edge nearest this many trees."""
        edges = np.array(block_edges(self.settings, self.sample)) * self.frame.bag_size
        nearest = edges[abs(edges - trees).argmin()]
        return int((np.cumsum(list(map(len, self.blocks))) <= nearest).sum())

    def _part(self, span: slice) -> "ForestWeighting":
        """It shares any leaf means that are known."""
        part = ForestWeighting(self.sample, self.settings, self.blocks[span], self.key)
        part.frame = self.frame
        part._averaged = self._averaged and (*self._averaged[:2], self._averaged[2][span])
        return part

    def filled(self, means: list[LeafMeans] | None) -> "ForestWeighting":
        """For solving only the equations of which these are the means over a whole table."""
        if means is None:
            return self
        forest = self._part(slice(None))
        forest._filled = means
        return forest

    def first(self, trees: int) -> "ForestWeighting":
        """The forest of about this many of the trees."""
        return self._part(slice(max(1, self._cut(trees))))

    def halves(self) -> list["ForestWeighting"]:
        """Two forests of about half the trees, or none if there is only one block."""
        cut = self._cut(self.settings.n_estimators / 2)
        spans = [slice(cut), slice(cut, None)] if 0 < cut < len(self.blocks) else []
        return [self._part(span) for span in spans]

    @property
    def target_weights(self) -> Floats:
        return self.sample.target_weights(self.settings.equalize_cluster_weights)

    def share_unsplit(self) -> float:
        return float(np.mean(np.concatenate([block.arrays.roots for block in self.blocks]) >= LEAF))

    def split_frequency(self) -> Floats:
        """For each covariate, Σ_{d≤4} d⁻² × (its share of the splits at depth d) / Σ d⁻²."""
        columns = len(self.sample.covariates.names)
        counts = np.zeros((IMPORTANT_DEPTHS, columns))
        for arrays in (block.arrays for block in self.blocks):
            nodes = arrays.roots
            for at_depth in counts:
                splits = arrays.splits[nodes[nodes < LEAF]]
                at_depth += np.bincount(splits[:, COLUMN] >> 1, minlength=columns)
                nodes = splits[:, [LEFT, RIGHT]].ravel()
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        return np.average(shares, axis=0, weights=np.arange(1, IMPORTANT_DEPTHS + 1) ** -2.0)

    def describe(self) -> tuple[str, dict[str, Any]]:
        return "forest", fields_of(self.settings, ForestSettings)

    def state(self) -> dict[str, Any]:
        blocks = [block.state() for block in self.blocks]
        return {"settings": fields_of(self.settings, ForestSettings), "blocks": blocks}

    @classmethod
    def restore(cls, sample: Sample, state: dict[str, Any]) -> "ForestWeighting":
        settings = ForestSettings(**state["settings"])
        large = is_large(sample, settings)
        return cls(sample, settings, [TreeBlock.restore(part, large) for part in state["blocks"]])

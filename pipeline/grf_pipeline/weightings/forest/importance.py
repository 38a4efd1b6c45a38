"""Which covariates the trees split on."""

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.records import COLUMN, LEAF, LEFT, RIGHT
from grf_pipeline.weightings.forest.weighting import ForestWeighting

DEPTHS = 4


def split_frequency(forest: ForestWeighting) -> Floats:
    """Σ_{d≤4} d⁻² × (the column's share of the splits at depth d) / Σ d⁻²."""
    columns = len(forest.sample.covariates.names)
    counts = np.zeros((DEPTHS, columns))
    for shard in (block.shard for block in forest.blocks):
        nodes = shard.roots
        for line in counts:
            splits = shard.splits[nodes[nodes < LEAF]]
            line += np.bincount(splits[:, COLUMN] >> 1, minlength=columns)
            nodes = splits[:, [LEFT, RIGHT]].ravel()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return np.average(shares, axis=0, weights=np.arange(1, DEPTHS + 1) ** -2.0)

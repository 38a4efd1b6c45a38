"""Grow a forest as blocks of little bags, one task per block, reusing those already grown."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.special

from grf_kernels.arrays import Counts, Uint64s
from grf_kernels.grow.state import Options
from grf_pipeline.runtime.backend import Backend, Scratch, count_threads
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Equations, Splitting
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.forest.blocks import Recipe, TreeBlock, grow_block
from grf_pipeline.weightings.forest.covariates import SortedCovariates, count_bits, find_dummies
from grf_pipeline.weightings.forest.settings import (
    ForestSettings,
    block_edges,
    sampling_plan,
    sorts_on_demand,
)
from grf_pipeline.weightings.forest.weighting import ForestWeighting, is_large


def random_seeds(seed: int, stage: str, count: int) -> Uint64s:
    """Seed j is a hash of (seed, stage, j), whatever `count` is."""
    digest = hashlib.sha256(f"{seed}/{stage}".encode()).digest()
    return np.random.Philox(key=int.from_bytes(digest[:16])).random_raw(count)


@dataclass
class Grower:
    """Grows forests on one sample. They split on `columns`: by default, every covariate."""

    sample: Sample
    seed: int
    columns: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self._sorted: dict[bytes, SortedCovariates] = {}

    def on(self, sample: Sample) -> "Grower":
        """For other roles on the same covariates, which are then sorted only once."""
        other = replace(self, sample=sample)
        if sample.covariates is self.sample.covariates:
            other._sorted = self._sorted
        return other

    @cached_property
    def allowed(self) -> Counts:
        """The columns that fits may use."""
        return np.array(self.columns or range(len(self.sample.covariates.names)), np.int64)

    def _recipe(self, splitting: Splitting, settings: ForestSettings) -> Recipe:
        plan, weights = sampling_plan(settings, self.sample), self.sample.weights
        columns = len(self.allowed)
        mtry = min(settings.mtry or columns, columns)
        options = Options(
            candidate_cdf=scipy.special.pdtr(np.arange(1, columns), mtry),
            balanced=np.array(splitting.balanced if settings.stabilize_splits else (), np.int64),
            events=splitting.events,
            min_node_size=settings.min_node_size,
            min_child_fraction=settings.min_child_fraction,
            imbalance_penalty=settings.imbalance_penalty,
            on_demand=sorts_on_demand(columns, mtry),
            prune=settings.prune_leaves,
            weighted=plan.replace or bool(np.ptp(weights)),
            gradient=True,
        )
        equalize = settings.equalize_cluster_weights
        return Recipe(plan, options, weights, self.sample.cluster, equalize)

    def _covariates(self, recipe: Recipe, mtry: int | None, backend: Backend) -> SortedCovariates:
        """Filtering a forest-wide order costs a tree n steps; sorting, a few per bit and row."""
        covariates, share = self.sample.covariates, recipe.plan.per_tree * recipe.plan.growing_share
        share /= self.sample.units.max() + 1
        ordered = (count_bits(covariates, self.allowed) + 1) * share > 1.5
        ordered &= not recipe.options.on_demand
        ordered &= ~covariates.is_category[self.allowed]
        dummy = find_dummies(covariates, self.allowed, mtry or len(self.allowed))
        ordered &= ~dummy
        if (key := ordered.tobytes() + dummy.tobytes()) not in self._sorted:
            threads = min(backend.workers, count_threads(None))
            self._sorted[key] = SortedCovariates.of(
                covariates, self.allowed, ordered, dummy, threads
            )
        return self._sorted[key]

    def grow(
        self,
        equations: Equations,
        settings: ForestSettings,
        stage: str,
        context: Context,
        grown: Sequence[TreeBlock] = (),
    ) -> ForestWeighting:
        """`stage` names the forest: in the progress display, and to its random streams.

        Its first blocks may be `grown` already.
        """
        splitting, kept = equations.splitting(settings.criterion == "exact"), context.checkpoints
        recipe, large = self._recipe(splitting, settings), is_large(self.sample, settings)
        key = kept.key(self.sample.covariates, self.allowed, splitting, recipe, self.seed, stage)
        size, edges = recipe.plan.bag_size, block_edges(settings, self.sample, halve_last=True)
        seeds = random_seeds(self.seed, stage, edges[-1] * (1 + 2 * size)).reshape(edges[-1], -1)

        *starts, first = itertools.accumulate((len(block) // size for block in grown), initial=0)
        blocks, ungrown = dict(zip(starts, grown, strict=True)), list[tuple[int, int]]()
        for start, end in itertools.pairwise([first, *(edge for edge in edges if edge > first)]):
            # A smaller forest may have left a shorter block here.
            while start < end and (state := kept.get(f"{key}-{start}")):
                if (bags := len(state["roots"]) // size) > end - start:
                    break
                blocks[start], start = TreeBlock.restore(state, large), start + bags
            ungrown += [(start, end)] * (start < end)
        if ungrown:
            covariates = self._covariates(recipe, settings.mtry, context.backend)
            shared = covariates, splitting, recipe, Scratch(), large
            tasks = [seeds[start:end] for start, end in ungrown]
            new = context.map(grow_block, tasks, *shared, label=f"Growing the {stage} forest")
            for (start, _), block in zip(ungrown, new, strict=True):
                stored = TreeBlock.restore(kept.put(f"{key}-{start}", block.state()), large)
                block.__dict__.update(vars(stored))  # the cluster knows the block by its identity
                blocks[start] = block
        return ForestWeighting(self.sample, settings, [blocks[i] for i in sorted(blocks)], key)

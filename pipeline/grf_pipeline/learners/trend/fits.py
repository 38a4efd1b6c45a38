"""The fitted trend g(x): its draws without each fold of the clusters, and with them all."""

import functools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_kernels.learn.evaluate import Basis
from grf_kernels.learn.state import KNOTS, SIZE
from grf_pipeline.learners.base import Predictor
from grf_pipeline.learners.trend.draws import Draws
from grf_pipeline.learners.trend.terms import Terms, make_basis
from grf_pipeline.runtime.backend import Carried, Shared
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Solution
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.partitions import TREND, Arrays, Partition, PartitionedTable
from grf_pipeline.tables.sample import Sample, scrambled
from grf_pipeline.weightings.base import Queries

FOLDS = 5  # and the number of the fit with all rows
ROWS_PER_BLOCK, BLOCKS_PER_TASK = 2048, 4  # a block's sums stay in the processor's cache
PROBED_ROWS = 5000


@dataclass(frozen=True, eq=False)
class Chains(Shared):
    """For each outcome, a chain without each fold; and those that went on with all rows, if any."""

    terms: Terms
    knots: Floats
    held_out: list[list[Draws]]
    final: list[list[Draws]]
    present: Counts  # the covariates that clearly matter
    # In a partitioned table, each fold's fit is a `share` of its chains', plus boosted trees.
    boosted: list[Draws] = field(default_factory=list)
    share: float = 1.0

    def _of(self, fit: int) -> list[list[Draws]]:
        if fit < FOLDS:
            return [[chains[fit]] for chains in self.held_out]
        return self.final or self.held_out

    def each(self, change: Callable[[Draws], Draws]) -> "Chains":
        """With the fit to all rows changed, chain by chain."""
        final = [list(map(change, chains)) for chains in self._of(FOLDS)]
        return replace(self, final=final, boosted=list(map(change, self.boosted)))

    def means(self, basis: Basis, fits: Sequence[int]) -> Floats:
        """(fits, rows, parameters)"""
        wanted = {draws for fit in fits for chains in self._of(fit) for draws in chains}
        means = {draws: draws.mean(basis) for draws in wanted}

        def average(chains: list[Draws]) -> Floats:
            return sum((means[draws] for draws in chains[1:]), means[chains[0]]) / len(chains)

        curves = np.array([np.vstack(list(map(average, self._of(fit)))).T for fit in fits])
        if not self.boosted:
            return curves
        by_fold = [draws.mean(basis).T for draws in self.boosted]
        by_fold.append(sum(by_fold[1:], by_fold[0]) / FOLDS)
        return self.share * curves + np.array([by_fold[fit] for fit in fits])

    def mean_draw(self) -> Draws:
        """The mean of the fit to all rows, as a single draw."""
        widths = [len(chains[0].readout) for chains in self.held_out]
        every = np.eye(sum(widths))
        by_outcome = np.split(every, np.cumsum(widths)[:-1], axis=1)
        shares = [
            (draws, columns * self.share / len(chains))
            for chains, columns in zip(self._of(FOLDS), by_outcome, strict=True)
            for draws in chains
        ]
        shares += [(draws, every / FOLDS) for draws in self.boosted]
        return Draws.mixed(shares, len(self.knots))

    def posterior(self, basis: Basis) -> Floats:
        """The mean and the variance given all rows, (2, rows, parameters)."""
        moments = []
        for chains in self._of(FOLDS):
            draws, further = (
                np.vstack(own) for own in zip(*(c.at(basis) for c in chains), strict=True)
            )
            # Summed in order, so that a row's result does not depend on the others in its block.
            mean = sum(draws) / len(draws)
            moments.append(
                [mean, sum((draws - mean) ** 2) / len(draws) + sum(further) / len(chains)]
            )
        return np.concatenate(moments, axis=1).transpose(0, 2, 1)


def _evaluate(
    queries: Queries, chains: Chains, covariates: Covariates, fits: Sequence[int] | None
) -> Floats:
    """Those `fits`' means; or for None, the posterior."""
    blocks = []
    for start in range(0, max(len(queries), 1), ROWS_PER_BLOCK):
        inputs = chains.terms.inputs(queries[start : start + ROWS_PER_BLOCK], covariates)
        basis = make_basis(inputs, chains.knots)
        blocks.append(chains.posterior(basis) if fits is None else chains.means(basis, fits))
    return np.concatenate(blocks, axis=1)


def _all_fits(partition: Partition, trends: Carried) -> Arrays:
    fits = trends.value.means(Queries.training(partition.sample), Context())
    return {trends.value.name: fits.swapaxes(0, 1).copy()}


@dataclass(frozen=True, eq=False)
class Trends(Predictor):
    """Each parameter's trend is centred: the blend finds the level."""

    covariates: Covariates
    chains: Chains
    folds: Any  # (n): a fit that has not seen the row
    # What a held-out fit of E[y | x] leaves of each outcome. Only a new fit of effects has it.
    unexplained: Floats | None = None
    sampled_share: float = 0.0  # of the units beyond a table's core that are in a fold too
    name: str = field(default_factory=lambda: TREND + uuid.uuid4().hex)  # among a table's arrays
    _known: list[Floats] = field(default_factory=list, init=False)  # `means` at all training rows

    @classmethod
    def flat(cls, covariates: Covariates) -> "Trends":
        """One parameter's, which is 0 everywhere."""
        terms, folds = Terms.choose(covariates, []), np.zeros(covariates.ranks.shape[1], np.uint8)
        zero = Draws.of_curves(np.zeros((2, 0, SIZE)), np.zeros((0, 0, SIZE)), np.zeros((0, KNOTS)))
        chains = Chains(terms, np.zeros((0, KNOTS)), [[zero] * FOLDS], [], terms.columns)
        return cls(covariates, chains, folds)

    def _by_task(self, queries: Queries, context: Context, fits: Sequence[int] | None) -> Floats:
        step = ROWS_PER_BLOCK * BLOCKS_PER_TASK
        tasks = [queries[start : start + step] for start in range(0, max(len(queries), 1), step)]
        return np.concatenate(
            list(context.map(_evaluate, tasks, self.chains, self.covariates, fits)), 1
        )

    def means(
        self, queries: Queries, context: Context, fits: Sequence[int] = range(FOLDS + 1)
    ) -> Floats:
        """(fits, queries, parameters)"""
        if queries.links and self.name in queries.links.trends:
            return queries.links.trends[self.name][:, list(fits)].swapaxes(0, 1)
        if queries.rows is None or not (self._known or len(queries) == len(self.folds)):
            return self._by_task(queries, context, fits)
        if not self._known:
            everyone = Queries(rows=np.arange(len(self.folds)))
            self._known.append(self._by_task(everyone, context, range(FOLDS + 1)))
        return self._known[0][list(fits)][:, queries.span or queries.rows]

    def posterior(self, queries: Queries, context: Context) -> Floats:
        """The mean and the variance given all rows, (2, queries, parameters)."""
        if not self.chains.boosted:
            return self._by_task(queries, context, None)
        # The chains' draws describe the core alone. Each fit leaves out a fold, as in a jackknife.
        *by_fold, mean = self.means(queries, context)
        return np.array([mean, sum((own - mean) ** 2 for own in by_fold) * (FOLDS - 1) / FOLDS])

    def final(self, sample: Sample, context: Context | None = None) -> Floats:
        """The fit to all rows, at those of a sample: (rows, parameters)."""
        return self.means(Queries.training(sample), context or Context(), [FOLDS])[0]

    def layer_of(self, table: PartitionedTable, context: Context, label: str) -> list[Any]:
        """`means` in every partition. A table with this layer never evaluates them again."""
        return table.store(context, _all_fits, Carried(self), label=label)

    def folds_at(self, queries: Queries) -> Counts:
        """For each query, a fit that has not seen its unit."""
        if queries.rows is not None:
            return self.folds[queries.rows]
        if not (links := queries.links):
            return np.full(len(queries), FOLDS)
        drawn = (scrambled(links.keys) / 2**64 * FOLDS / (self.sampled_share or 1e-300)).clip(
            0, FOLDS
        )
        return np.where(links.anchors < 0, drawn.astype(np.int64), self.folds[links.anchors])

    def held_out(self, queries: Queries, context: Context) -> Floats:
        """(queries, parameters), each from such a fit."""
        fits, own = np.unique(np.append(self.folds_at(queries), FOLDS), return_inverse=True)
        return self.means(queries, context, fits.tolist())[own[:-1], np.arange(len(queries))]

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        solution = Solution.of(self.held_out(queries, context))
        solution.std_error = np.sqrt(self.posterior(queries, context)[1]) if errors else None
        return solution

    @cached_property
    def shares_by_covariate(self) -> Floats:
        """Of the trend's variance: its curves', and half of what shuffling it does to the rest."""
        chains, count = self.chains, self.covariates.ranks.shape[1]
        rows = np.arange(0, count, -(-count // PROBED_ROWS))
        basis = make_basis(chains.terms.inputs(Queries(rows=rows), self.covariates), chains.knots)
        joint = chains.each(functools.partial(Draws.only_joint, terms=len(chains.knots)))
        order = np.random.default_rng(0).permutation(len(rows))
        whole = joint.means(basis, [FOLDS])[0]
        spreads = np.zeros((len(self.covariates.names), whole.shape[1]))
        for column in chains.present:
            own = chains.terms.columns == column
            shuffled = Basis(basis.cells.copy(), basis.shares.copy())
            for values in shuffled:
                values[own] = values[own][:, order]
            curves = chains.each(functools.partial(Draws.only_curves, terms=np.flatnonzero(own)))
            spreads[column] = curves.means(basis, [FOLDS])[0].var(axis=0)
            spreads[column] += (joint.means(shuffled, [FOLDS])[0] - whole).var(axis=0) / 2
        shares = (spreads / (spreads.sum(axis=0) + 1e-300)).sum(axis=1)
        return shares / (shares.sum() or 1.0)

    def state(self) -> dict[str, Any]:
        chains = self.chains
        trees = [draws.state() for draws in chains.boosted]
        boosted = {"trees": trees, "share": chains.share, "sampled_share": self.sampled_share}
        return {
            "columns": chains.terms.columns,
            "codes": chains.terms.levels,
            "knots": chains.knots,
            "held_out": [[draws.state() for draws in own] for own in chains.held_out],
            "final": [[draws.state() for draws in own] for own in chains.final],
            "folds": self.folds,
            "present": chains.present,
        } | ({"boosted": boosted} if chains.boosted else {})

    @classmethod
    def restore(cls, covariates: Covariates, state: dict[str, Any]) -> "Trends":
        held_out, final = (
            [list(map(Draws.restore, own)) for own in state[key]] for key in ("held_out", "final")
        )
        terms = Terms(state["columns"], state["codes"])
        boosted = state.get("boosted", {"trees": [], "share": 1.0, "sampled_share": 0.0})
        added = list(map(Draws.restore, boosted["trees"])), boosted["share"]
        chains = Chains(terms, state["knots"], held_out, final, state["present"], *added)
        return cls(covariates, chains, state["folds"], sampled_share=boosted["sampled_share"])

"""Adjust for columns that are constant within clusters, such as the store or the stratum.

A centring fit never sees its row's cluster, so it cannot learn that store's own level. Such a
column's levels are therefore absorbed afterwards, as fixed effects.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.special

from grf_kernels.arrays import Counts, Flags, Floats
from grf_pipeline.tables.sample import Sample

MOSTLY = 0.9  # of the rows must lie in levels where the treatment varies, for numbers to be labels
FEW_CLUSTERS = 10  # in a level
SWEEPS = 20
UNSEEN_SHARE = 0.01


def _varies(levels: Counts, values: Floats | Counts, counted: Flags) -> Flags:
    """For each row, whether any column of `values` differs within its level."""
    first = np.zeros(levels.max() + 1, np.int64)
    first[levels[counted]] = np.flatnonzero(counted)
    differs = (values != values[first[levels]]).any(axis=1) & counted
    return np.bincount(levels, differs)[levels] > 0


@dataclass(frozen=True)
class Strata:
    """`levels` has each absorbed column's level in every row."""

    sample: Sample
    levels: list[Counts] = field(default_factory=list)
    small: list[int] = field(default_factory=list)  # the confounders whose levels have few clusters

    @classmethod
    def find(cls, sample: Sample, role: str) -> "Strata":
        """Categories are absorbed; and numbers too, if the `role` varies within their values."""
        if sample.cluster is None or (clusters := int(sample.cluster.max()) + 1) == len(sample):
            return cls(sample)
        table, counted, eligible = sample.confounders, sample.weights > 0, dict[int, Counts]()
        leaders = np.unique(sample.cluster, return_index=True)[1][sample.cluster]
        for column, (kind, ranks) in enumerate(zip(table.kinds, table.ranks, strict=True)):
            if not np.ptp(ranks) or (ranks != ranks[leaders]).any():
                continue
            levels = np.unique(ranks, return_inverse=True)[1]
            varies = _varies(levels, sample.roles[role].values, counted)
            if kind == "category" or varies[counted].mean() >= MOSTLY:
                eligible[column] = levels
        finest: list[Counts] = []  # a region adds nothing to the stores within it
        for levels in sorted(eligible.values(), key=lambda codes: -codes.max()):
            # Many crossed levels would leave too few clusters to compare. Forests take the rest.
            room = not finest or sum(codes.max() for codes in (*finest, levels)) <= clusters / 4
            if room and all(_varies(finer, levels[:, None], counted).any() for finer in finest):
                finest.append(levels)
        categories = (k for k in eligible if table.kinds[k] == "category")
        small = [k for k in categories if clusters < FEW_CLUSTERS * (eligible[k].max() + 1)]
        return cls(sample, finest, small)

    @property
    def need_unseen_clusters(self) -> bool:
        """For a table's core: whether small strata must be absorbed in clusters that it lacks."""
        sizes = np.bincount(self.sample.units)
        small = any(len(sizes) < FEW_CLUSTERS * (levels.max() + 1) for levels in self.levels)
        # Good and Turing: rows of unseen clusters are about as common as clusters seen once.
        return small and bool((sizes == 1).sum() > UNSEEN_SHARE * len(self.sample))

    def hidden(self) -> Sample:
        """The sample that centring fits may see: small strata are made constant in it.

        Within a pair, one cluster's treatment would give away that of the other.
        """
        tables, first = {}, 0
        for key in ("covariates", "controls") if self.small else ():
            if table := getattr(self.sample, key):
                ranks = table.ranks.copy()
                ranks[np.isin(first + np.arange(len(ranks)), self.small)] = 1
                tables[key], first = replace(table, ranks=ranks), first + len(ranks)
        return replace(self.sample, **tables)

    def _means(self, levels: Counts, values: Floats) -> Floats:
        weights = self.sample.weights
        sizes = np.bincount(levels, weights).clip(1e-300)
        means = [np.bincount(levels, weights * column) / sizes for column in values.T]
        return np.column_stack(means)[levels]

    def absorb(self, values: Floats, fitted: Floats) -> Floats:
        """`fitted`, shifted so that it has the mean of `values` in every level."""
        for levels in self.levels * (SWEEPS if len(self.levels) > 1 else 1):
            fitted = fitted + self._means(levels, values - fitted)
        return fitted

    def absorb_propensity(self, members: Floats, fitted: Floats) -> Floats:
        """The same on the scale of log odds. A level without a member gets a propensity of 0."""
        if not self.levels:
            return fitted

        def log_odds(share: Floats) -> Floats:
            return scipy.special.logit(share.clip(1e-9, 1 - 1e-9))

        shares = [self._means(levels, members) for levels in self.levels]
        index = log_odds(fitted.clip(1e-3, 1 - 1e-3))
        for levels, share in list(zip(self.levels, shares, strict=True)) * SWEEPS:
            index += log_odds(share) - log_odds(self._means(levels, scipy.special.expit(index)))
        fitted = scipy.special.expit(index)
        for share in shares:
            fitted = np.where((share < 1e-9) | (share > 1 - 1e-9), share.round(), fitted)
        return fitted

    def adjust(self, sample: Sample, roles: Iterable[str]) -> Sample:
        """The centred sample, with the levels absorbed into the nuisance fits of these roles."""
        fits = {}
        for role in roles if self.levels else ():
            absorb = self.absorb_propensity if sample.is_assignment(role) else self.absorb
            fits[role] = absorb(sample.roles[role].values, sample.nuisances[role])
        return replace(sample, nuisances=sample.nuisances | fits)

    def constant_rows(self, column: Floats) -> Flags:
        """The rows in a level where `column` has a single value."""
        constant, counted = np.zeros(len(column), bool), self.sample.weights > 0
        for levels in self.levels:
            constant |= ~_varies(levels, column[:, None], counted)
        return constant

    def inflation(self, residual: Floats) -> float:
        """Absorbing shrinks a clustered variance, so far as the treatment varies between clusters.

        With pairs of clusters it halves it. `residual` is the centred treatment.
        """
        if not self.levels:
            return 1.0
        units, weights = self.sample.units.astype(np.int64), self.sample.weights
        between = self._means(units, residual[:, None])[:, 0]
        share = (weights * between**2).sum() / ((weights * residual**2).sum() or 1.0)
        absorbed = sum(int(levels.max()) for levels in self.levels)
        return 1 / max(1 - share * absorbed / units.max(), 0.1)

"""Sets of labels whose levels are absorbed: least squares on their dummies, never stored dense."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse.linalg

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import Columns, to_codes
from grf_pipeline.tables.sample import Sample

ROLE = "fixed_effects"  # a sample has it only until they are absorbed
ABSORBING = ("causal", "instrumental", "linear")  # the moments in which they add to the outcome
CLUSTERED_LEVELS = 50  # a set with so many is the default cluster
TOLERANCE, MOST_STEPS, NOTHING_LEFT = 1e-12, 5000, 1e-12


def encode_levels(frame: pd.DataFrame) -> Columns:
    codes = [to_codes(frame[[name]], "fixed effect")[0] for name in frame]
    return Columns(list(frame), np.column_stack(codes).astype(float))


def with_default_cluster(sample: Sample) -> Sample:
    """Absorbing makes a level's rows depend on each other, so trees must draw them together."""
    if ROLE not in sample.roles or sample.cluster is not None:
        return sample
    finest = max(sample.roles[ROLE].values.T, key=np.max)
    many = finest.max() + 1 >= CLUSTERED_LEVELS
    return replace(sample, cluster=finest.astype(np.uint32)) if many else sample


@dataclass(frozen=True)
class FixedEffects:
    sample: Sample

    @cached_property
    def levels(self) -> Counts:
        """(sets, n)"""
        return self.sample.roles[ROLE].values.T.astype(np.int64)

    @property
    def share(self) -> float:
        """Levels per row."""
        return float((self.levels.max(axis=1) + 1).sum() / len(self.sample))

    @cached_property
    def _dummies(self) -> scipy.sparse.csr_array:
        """Each of unit length under the weights, which speeds the solver."""
        rows, sets = np.arange(len(self.sample)), []
        for own in self.levels:
            sizes = np.bincount(own, self.sample.weights)
            scales = np.where(sizes > 0, sizes, np.inf) ** -0.5
            sets.append(scipy.sparse.csr_array((scales[own], (rows, own))))
        return scipy.sparse.hstack(sets, format="csr")

    @cached_property
    def _weighted_dummies(self) -> scipy.sparse.csr_array:
        return self._dummies.multiply(np.sqrt(self.sample.weights)[:, None]).tocsr()

    def within(self, columns: Floats) -> Floats:
        """The residuals of columns (n, k)."""
        root, out = np.sqrt(self.sample.weights), columns - columns.mean(axis=0)
        design = self._weighted_dummies
        for column in out.T:
            found = scipy.sparse.linalg.lsmr(
                design, root * column, atol=TOLERANCE, btol=TOLERANCE, maxiter=MOST_STEPS
            )
            column -= self._dummies @ found[0]
        return out

    def _inflation(self) -> float:
        """The degrees of freedom that are lost. Clustering allows for levels within a cluster."""
        units, count, lost = self.sample.units, len(self.sample), 0
        for own in self.levels:
            first = np.unique(own, return_index=True)[1]
            lost += int(own.max()) * bool((units != units[first[own]]).any())
        return count / max(count - lost, 1)

    def absorbed(self) -> Sample:
        """The sample with only what varies within the levels, which must be something."""
        roles = {role: own for role, own in self.sample.roles.items() if role != ROLE}
        for role, own in roles.items():
            roles[role] = Columns(own.names, left := self.within(own.values))
            for column in np.flatnonzero(left.var(axis=0) <= NOTHING_LEFT * own.values.var(axis=0)):
                raise InputError(
                    f"The {role.removesuffix('s')} {own.names[column]!r} does not vary within the "
                    f"fixed effects {self.sample.names(ROLE)}, so they absorb it. Remove one."
                )
        return replace(self.sample, roles=roles, absorbed=self._inflation())

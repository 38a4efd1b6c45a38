"""A local instrumental solve that falls back to the pooled one where it has no first stage.

A ratio whose denominator may be near 0 has no bound, and one such row would swamp a blend.
"""

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.moments.base import variables
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Solution, Status
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE, LinearEquations, Variables
from grf_pipeline.solvers.local_fit import LocalMoments
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.weighting import ForestWeighting

NO_FIRST_STAGE = 2.0  # the local F up to which the pooled solution stands alone
PROBE_ROWS = 50


def trust_in(strength: Floats) -> Floats:
    """The weight, from 0 to 1, of a local solution whose first stage has this F."""
    return ((strength - NO_FIRST_STAGE) / (WEAK_FIRST_STAGE - NO_FIRST_STAGE)).clip(0, 1)


def neighbourhood_size(forest: ForestWeighting, context: Context) -> float:
    """The typical effective number of rows under α."""
    probes = Queries(rows=forest.sample.spaced_rows(PROBE_ROWS))
    squares = np.concatenate([own.power(2).sum(axis=1) for own in forest.weights(probes, context)])
    return float(np.median(1 / squares[squares > 0])) if squares.any() else 0.0


class FallbackEquations(LinearEquations):
    """For centred `outcomes` (n, k) with `pooled` solutions, in neighbourhoods of `size` rows."""

    def __init__(self, sample: Sample, outcomes: Floats, pooled: Floats, size: float) -> None:
        treatment, instrument = variables(sample, "treatment"), variables(sample, "instrument")
        super().__init__(Variables(outcomes), treatment, sample.weights, instruments=instrument)
        self._pooled, self._size = pooled, size

    def solve_from(self, moments: LocalMoments, errors: bool) -> Solution:
        found = super().solve_from(moments, errors)
        zw, zz, ww = (
            moments.covariance(*pair)[:, 0, 0]
            for pair in ((self.z, self.w), (self.z, self.z), (self.w, self.w))
        )
        strength = np.nan_to_num(self._size * zw**2 / np.maximum(zz * ww - zw**2, 1e-12 * zw**2))
        departure = trust_in(strength)[:, None] * np.nan_to_num(found.estimate - self._pooled)
        found.estimate = np.where(moments.mass[:, None] > 0, self._pooled + departure, np.nan)
        found.status[found.status == Status.SINGULAR] = Status.WEAK_INSTRUMENT
        return found

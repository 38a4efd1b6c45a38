"""The same weight on every row: the classical, whole-sample estimators."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from grf_kernels.arrays import Indices
from grf_pipeline.runtime.backend import Backend, Shared
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods, Products
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries, Weighting


@dataclass(frozen=True, eq=False)
class _Everyone(Shared):
    rows: Indices
    units: Indices
    small_sample: bool


def _find(queries: Queries, everyone: _Everyone) -> Iterator[Neighbourhoods]:
    count, size = len(queries), len(everyone.rows)
    rows = np.tile(everyone.rows, count)
    parts = (np.full(len(rows), 1 / size), rows, np.arange(count + 1) * size)
    alpha = scipy.sparse.csr_array(parts, shape=(count, len(everyone.units)))
    yield Neighbourhoods(np.empty((count, 0)), everyone.units, alpha, everyone.small_sample, True)


@dataclass(eq=False)
class UniformWeighting(Weighting):
    """Training rows are not left out: every query gets the one whole-sample fit."""

    constant = True
    sample: Sample
    small_sample: bool

    def finder(self, products: Products | None, queries: int, backend: Backend) -> tuple[Any, ...]:
        rows = np.flatnonzero(self.sample.weights).astype(np.uint32)
        return _find, _Everyone(rows, self.sample.units, self.small_sample)

    def entries_per_query(self) -> float:
        return len(self.sample)

    def state(self) -> dict[str, Any]:
        return {}

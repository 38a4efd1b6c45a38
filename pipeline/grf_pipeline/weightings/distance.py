"""Weights that fall with distance: a kernel of fixed width, or the k nearest neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import scipy.sparse
from scipy.spatial import KDTree

from grf_kernels.arrays import Counts, Floats, Indices
from grf_pipeline.runtime.backend import Backend, Shared
from grf_pipeline.runtime.buffers import Buffers
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods, Products, cut_by_entries
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries, Weighting

Kernel = Literal["epanechnikov", "tricube", "gaussian", "equal"]
ENTRIES_PER_BLOCK = 2_000_000  # of α, held at once by one task
GAUSSIAN_REACH = 7.0  # bandwidths; the weight there is 2 × 10⁻¹¹ of the peak


def _height(kernel: Kernel, distance: Floats) -> Floats:
    if kernel == "gaussian":
        return np.exp(-(distance**2) / 2)
    if kernel == "equal":
        return np.ones_like(distance)
    return np.maximum(1 - distance**2 if kernel == "epanechnikov" else (1 - distance**3) ** 3, 0)


@dataclass(frozen=True, eq=False)
class _Space(Shared):
    """The training rows that have weight, in units of `scale`."""

    points: Floats  # (n, p), in the user's units
    counted: Counts
    units: Indices
    scale: Floats  # (p)
    kernel: Kernel
    neighbors: int | None
    small_sample: bool

    def scaled(self, points: Floats) -> Floats:
        return (points - self.points[0]) / self.scale

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.scaled(self.points[self.counted]))

    @property
    def reach(self) -> float:
        return GAUSSIAN_REACH if self.kernel == "gaussian" else 1.0


def _within_reach(space: _Space, points: Floats, skip: Indices | None) -> tuple[Any, ...]:
    """(query, training row, distance) for every pair inside the kernel's support.

    `skip` has the unit that each query leaves out.
    """
    pairs = KDTree(points).sparse_distance_matrix(space.tree, space.reach, output_type="ndarray")
    query, rows = pairs["i"], space.counted[pairs["j"]]
    keep = slice(None) if skip is None else space.units[rows] != skip[query]
    return query[keep], rows[keep], pairs["v"][keep]


def _nearest(space: _Space, points: Floats, skip: Indices | None, asked: int) -> tuple[Any, ...]:
    """Likewise for the k nearest, with distances relative to the k-th, as in LOESS."""
    distance, nearest = (part.reshape(-1, asked) for part in space.tree.query(points, asked))
    rows = space.counted[nearest]
    keep = np.ones(rows.shape, bool) if skip is None else space.units[rows] != skip[:, None]
    keep &= keep.cumsum(axis=1) <= space.neighbors
    radius = np.where(keep, distance, 0).max(axis=1, keepdims=True, initial=0)
    relative = distance / np.where(radius > 0, radius, 1)
    return np.nonzero(keep)[0], rows[keep], relative[keep]


def _find(queries: Queries, space: _Space) -> Iterator[Neighbourhoods]:
    points = space.points[queries.rows] if queries.points is None else queries.points
    skip = None if queries.rows is None else space.units[queries.rows]
    scaled, asked, buffers = space.scaled(points), 0, Buffers()
    if space.neighbors is None:
        counts = space.tree.query_ball_point(scaled, space.reach, return_length=True)
    else:
        spare = 0 if skip is None else int(np.bincount(space.units).max())
        asked = min(space.neighbors + spare, len(space.counted))
        counts = np.full(len(points), asked)
    for span in cut_by_entries(counts, ENTRIES_PER_BLOCK):
        arguments = space, scaled[span], None if skip is None else skip[span]
        query, rows, distance = _nearest(*arguments, asked) if asked else _within_reach(*arguments)
        shape = (len(points[span]), len(space.units))
        alpha = _by_query(query, rows, _height(space.kernel, distance), shape)
        yield Neighbourhoods(points[span], space.units, alpha, space.small_sample, buffers=buffers)


def _by_query(query: Counts, rows: Counts, heights: Floats, shape: tuple[int, int]) -> Any:
    """Normalised CSR. Going through CSC orders each query's rows without a comparison sort."""
    by_row = scipy.sparse.coo_array((heights, (query, rows)), shape=shape)
    by_row.has_canonical_format = True  # no pair is repeated
    alpha = by_row.tocsc().tocsr()
    alpha.eliminate_zeros()
    alpha.data /= np.repeat(alpha.sum(axis=1), np.diff(alpha.indptr))
    return alpha


@dataclass(eq=False)
class DistanceWeighting(Weighting):
    """Distances are Euclidean after dividing each covariate by its `scale`.

    That is the bandwidth, unless there are `neighbors`. A training row's own cluster is left out.
    """

    sample: Sample
    kernel: Kernel
    scale: Floats
    neighbors: int | None
    small_sample: bool

    @cached_property
    def _space(self) -> _Space:
        points, counted = self.sample.covariates.values(), np.flatnonzero(self.sample.weights)
        options = self.scale, self.kernel, self.neighbors, self.small_sample
        return _Space(points, counted, self.sample.units, *options)

    def finder(self, products: Products | None, queries: int, backend: Backend) -> tuple[Any, ...]:
        return _find, self._space

    def entries_per_query(self) -> float:
        return self.neighbors or len(self.sample)

    def check(self, points: Floats) -> None:
        self.sample.covariates.require_complete(points)

    def describe(self) -> tuple[str, dict[str, Any]]:
        if self.neighbors:
            return "model", {"kernel": self.kernel, "n_neighbors": self.neighbors}
        return "model", {"kernel": self.kernel, "bandwidth": self.scale.tolist()}

    def state(self) -> dict[str, Any]:
        return {"kernel": self.kernel, "scale": self.scale, "neighbors": self.neighbors}

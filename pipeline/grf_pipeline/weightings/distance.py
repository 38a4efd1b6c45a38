"""Weights that fall with distance: a kernel of fixed width, or the k nearest neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse
from scipy.spatial import KDTree

from grf_kernels.alpha.assembly import Sparse
from grf_kernels.alpha.nearby import NO_UNIT, Index, Search, find_nearest, find_within
from grf_kernels.arrays import WIDTH, Counts, Floats, Indices
from grf_pipeline.runtime.backend import Backend, Shared
from grf_pipeline.runtime.buffers import Buffers
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Solution, Solvable
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods, Products
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries, Weighting

Kernel = Literal["epanechnikov", "tricube", "gaussian", "equal"]
ENTRIES_PER_BLOCK = 400_000  # of α at a time, which then stay in cache
MOST_ROWS_PER_TASK = 20_000
GAUSSIAN_REACH = 7.0  # bandwidths; the weight there is 2 × 10⁻¹¹ of the peak


def _height(kernel: Kernel, squares: Floats) -> Floats:
    """At these squared distances."""
    if kernel == "gaussian":
        return np.exp(-squares / 2)
    if kernel == "equal":
        return np.ones_like(squares)
    return 1 - squares if kernel == "epanechnikov" else (1 - squares * np.sqrt(squares)) ** 3


def _in_sixteens(corners: Floats) -> Floats:
    """From (parts, corners, p) to a level of an `Index`."""
    padded = np.pad(corners, [(0, -len(corners) % WIDTH), (0, 0), (0, 0)], constant_values=np.nan)
    return np.ascontiguousarray(np.moveaxis(padded.reshape(-1, WIDTH, *corners.shape[1:]), 1, 3))


def _boxes_around(level: Floats) -> Floats:
    ends = np.fmin.reduce(level[:, 0], axis=2), np.fmax.reduce(level[:, -1], axis=2)
    return _in_sixteens(np.stack(ends, axis=1))


@dataclass(frozen=True, eq=False)
class _Space(Shared):
    """The training rows that have weight, in units of `scale`."""

    points: Floats  # (n, p), in the user's units
    counted: Counts
    units: Indices
    scale: Floats  # (p)
    clustered: bool

    def points_of(self, queries: Queries) -> Floats:
        return self.points[queries.rows] if queries.points is None else queries.points

    def scaled(self, points: Floats) -> Floats:
        return (points - self.points[0]) / self.scale

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.scaled(self.points[self.counted]))

    @cached_property
    def index(self) -> Index:
        """The k-d tree's order keeps neighbours together."""
        rows = np.pad(self.counted[self.tree.indices], (0, WIDTH)).astype(np.uint32)
        leaves = _boxes_around(points := _in_sixteens(self.tree.data[self.tree.indices, None]))
        return Index(_boxes_around(leaves), leaves, points, rows, self.units[rows])

    def scratch(self, buffers: Buffers, entries: int) -> tuple[Indices, Floats]:
        size = entries + len(self.counted) + WIDTH
        return buffers.get("rows", np.uint32, size), buffers.get("distances", float, size)


class _Reach(NamedTuple):
    kernel: Kernel
    neighbors: int | None
    bandwidth: float  # in the units of the space


def _within_reach(space: _Space, reach: _Reach, search: Search, buffers: Buffers) -> Sparse:
    """For as many of the first queries as make a block: the squared distances in the support."""
    starts = np.zeros(len(search.points) + 1, np.int64)
    radius = reach.bandwidth * (GAUSSIAN_REACH if reach.kernel == "gaussian" else 1.0)
    out = Sparse(starts, *space.scratch(buffers, ENTRIES_PER_BLOCK))
    done = find_within(space.index, search, radius**2, ENTRIES_PER_BLOCK, out)
    entries = slice(starts[done])
    return Sparse(starts[: done + 1], out.rows[entries], out.weights[entries] / reach.bandwidth**2)


def _break_ties(space: _Space, points: Floats, skipped: Indices, count: int) -> tuple[Any, Any]:
    """The nearest rows and their squared distances, where the k-d tree must pick among equals."""
    spare = int(np.bincount(space.units).max()) if (skipped != NO_UNIT).any() else 0
    asked = min(count + spare, len(space.counted))
    distances, nearest = (part.reshape(-1, asked) for part in space.tree.query(points, asked))
    rows = space.counted[nearest]
    own = space.units[rows] == skipped[:, None]
    chosen = np.argsort(own, axis=1, kind="stable")[:, :count]
    squares = np.where(own, np.nan, distances**2)
    return np.take_along_axis(rows, chosen, 1), np.take_along_axis(squares, chosen, 1)


def _nearest(space: _Space, reach: _Reach, search: Search, buffers: Buffers) -> Sparse:
    """Likewise for the k nearest, with distances relative to the k-th, as in LOESS."""
    count = min(reach.neighbors or 0, len(space.counted))
    search = search._replace(points=search.points[: ENTRIES_PER_BLOCK // count + 1])
    shape = len(search.points), count
    rows, squares = np.empty(shape, np.uint32), np.full(shape, np.nan)
    find_nearest(space.index, search, space.scratch(buffers, 0), (rows, squares))
    if len(tied := np.flatnonzero(np.isnan(squares[:, 0]))):
        own = search.points[tied], search.skipped[tied]
        rows[tied], squares[tied] = _break_ties(space, *own, count)
    farthest = np.fmax.reduce(squares, axis=1, keepdims=True)
    squares /= np.where(farthest > 0, farthest, 1)
    return Sparse(np.arange(len(rows) + 1) * count, rows.ravel(), squares.ravel())


def _normalised(kernel: Kernel, found: Sparse, rows: int) -> scipy.sparse.csr_array:
    """A distance of NaN marks no row at all."""
    heights = np.where(np.isnan(found.weights), 0, _height(kernel, found.weights).clip(0))
    entries = heights, found.rows.astype(np.int32), found.starts.astype(np.int32)
    alpha = scipy.sparse.csr_array(entries, shape=(len(found.starts) - 1, rows))
    alpha.eliminate_zeros()
    alpha.data /= np.repeat(alpha.sum(axis=1), np.diff(alpha.indptr))
    return alpha


def _find(
    queries: Queries, space: _Space, reach: _Reach, small_sample: bool
) -> Iterator[Neighbourhoods]:
    points, skipped = space.points_of(queries), np.full(len(queries), NO_UNIT, np.uint32)
    if queries.rows is not None:
        skipped = space.units[queries.rows]
    scaled, buffers, done = np.ascontiguousarray(space.scaled(points)), Buffers(), 0
    listed = np.empty((2, len(space.index.points) + 2 * WIDTH), np.uint32)
    while True:
        search = Search(scaled[done:], skipped[done:], listed)
        found = (_nearest if reach.neighbors else _within_reach)(space, reach, search, buffers)
        alpha = _normalised(reach.kernel, found, len(space.units))
        own, done = points[done : done + alpha.shape[0]], done + alpha.shape[0]
        yield Neighbourhoods(
            own, space.units, alpha, small_sample, buffers=buffers, clustered=space.clustered
        )
        if done == len(points):
            return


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
        clustered = self.sample.cluster is not None
        return _Space(points, counted, self.sample.units, self.scale, clustered)

    def resized(self, neighbors: int | None, factor: float = 1.0) -> "DistanceWeighting":
        """With other neighbours, or a multiple of the bandwidth. It searches the same index."""
        other = replace(self, neighbors=neighbors, scale=self.scale * factor)
        other._space = self._space
        return other

    def finder(self, products: Products | None, queries: int, backend: Backend) -> tuple[Any, ...]:
        reach = _Reach(self.kernel, self.neighbors, float(self.scale[0] / self._space.scale[0]))
        return _find, self._space, reach, self.small_sample

    def solve(
        self,
        equations: Solvable,
        queries: Queries,
        context: Context,
        errors: bool = False,
        label: str = "",
    ) -> Solution:
        """Queries that are close go together, so that their neighbours stay in cache."""
        order = KDTree(self._space.scaled(self._space.points_of(queries)), 64).indices
        solution = super().solve(equations, queries[order], context, errors, label)
        return solution.take(np.argsort(order))

    def weights(self, queries: Queries, context: Context) -> Iterator[scipy.sparse.csr_array]:
        return (alpha.sorted_indices() for alpha in super().weights(queries, context))

    def rows_per_task(self) -> int:
        return MOST_ROWS_PER_TASK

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

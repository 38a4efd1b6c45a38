"""A block of queries under some weighting: their α, local means and variances."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse

from grf_kernels.alpha import entries
from grf_kernels.alpha.assembly import Sparse
from grf_kernels.alpha.entries import Form
from grf_kernels.alpha.factored import Statistics
from grf_kernels.alpha.tally import Tally
from grf_kernels.arrays import Counts, Floats, Indices
from grf_pipeline.runtime.backend import Shared, lazy_property
from grf_pipeline.runtime.buffers import Buffers

# An influence term of a linear moment: sᵢ times a sum of products of two linear forms.
Influence = list[tuple[Form, Form]]


@dataclass(frozen=True, eq=False)
class Products(Shared):
    """The statistics of a linear moment: sᵢ × columns[i, a] × columns[i, b] for chosen pairs."""

    columns: Floats  # (n, c)
    weights: Floats  # (n)
    pairs: Indices  # (s, 2)

    @classmethod
    def of(cls, columns: Floats, weights: Floats, *blocks: tuple[Any, Any]) -> "Products":
        """Each column's product with the leading constant, and all pairs across each block."""
        blocks = (([0], range(columns.shape[1])), *blocks)
        wanted = {tuple(sorted(pair)) for block in blocks for pair in itertools.product(*block)}
        return cls(np.ascontiguousarray(columns), weights, np.array(sorted(wanted), np.uint32))

    @cached_property
    def position(self) -> Counts:
        """(c, c): which statistic holds each pair. Other pairs point past the end."""
        position = np.full((self.columns.shape[1],) * 2, len(self.pairs))
        first, second = self.pairs.T
        position[first, second] = position[second, first] = np.arange(len(self.pairs))
        return position

    @property
    def statistics(self) -> Statistics:
        return Statistics(self.columns, self.weights, self.pairs)

    def tile(self) -> Floats:
        """Scratch for the kernels that take entries of α."""
        return np.zeros((self.columns.shape[1] + 1, entries.TILE))


@dataclass
class Neighbourhoods:
    """The general case, in which α is given and variances are sandwiches.

    An estimate's error is Σᵢ αᵢuᵢ to first order, where uᵢ is row i's influence. Influence
    arrays have one value for each stored entry of α.
    """

    points: Floats  # (q, p): the queries' covariates
    units: Indices  # (n): each training row's cluster, or its own number
    given: scipy.sparse.csr_array = None
    small_sample: bool = True
    whole_sample: bool = False
    buffers: Buffers = field(default_factory=Buffers)  # the next block may overwrite them
    clustered: bool = True  # if it is known that they are not, a sandwich needs no sums by unit

    def unmerged(self) -> Self:
        """For a solve that only sums over `sparse`: rows may repeat there, in any order."""
        return self

    def tally(self, size: int) -> Tally:
        return Tally(
            **self.buffers.fill(
                sums=(float, size),
                fine=(np.uint8, size),
                middle=(np.uint8, size // 16 + 1),
                coarse=(np.uint8, size // 256 + 1),
                listed=(np.uint32, 2, size // 16 + 1),
            )
        )

    @property
    def alpha(self) -> scipy.sparse.csr_array:
        return self.given

    @lazy_property
    def sparse(self) -> Sparse:
        alpha = self.alpha
        rows = alpha.indices.astype(np.uint32)
        return Sparse(alpha.indptr.astype(np.int64), rows, alpha.data)

    def means(self, products: Products) -> Floats:
        """α·statistics, (q, s); zeros for a query without neighbours."""
        out = np.zeros((len(self.points), len(products.pairs)))
        entries.average_products(self.sparse, products.statistics, products.tile(), out)
        return out

    def expand(self, products: Products, influences: list[Influence]) -> Floats:
        """Evaluate influence terms at every entry: (k, entries)."""
        out = np.zeros((len(influences), len(self.sparse.rows)))
        for values, influence in zip(out, influences, strict=True):
            for forms in influence:
                entries.add_product(
                    self.sparse, products.statistics, forms, products.tile(), values
                )
        return out

    def sandwich(self, influence: Floats) -> tuple[Floats, Floats]:
        """Σ_g (Σ_{i∈g} αᵢuᵢ)(…)′ over clusters g, (q, k, k), and the count of clusters, (q)."""
        size, queries = len(influence), len(self.points)
        out, counts = np.zeros((queries, size, size)), np.zeros(queries)
        if not self.clustered:
            entries.sandwich_by_row(self.sparse, influence, out)
            return out, np.diff(self.sparse.starts).astype(float)
        sums = self.buffers.get("sums by unit", float, len(self.units), size + 1)
        entries.sandwich(self.sparse, influence, self.units, sums, out, counts)
        return out, counts

    @lazy_property
    def _effective_rows(self) -> Floats:
        alpha = self.alpha  # its own `power` would first sort each query's rows
        squares = scipy.sparse.csr_array((alpha.data**2, alpha.indices, alpha.indptr), alpha.shape)
        return 1 / squares.sum(axis=1)

    def variance(self, influence: Floats, fitted: int) -> Floats:
        """The variance of Σ αᵢuᵢ for each of the k terms in `influence`: (q, k).

        The small-sample factor is G/(G − 1) × (m − 1)/(m − fitted), for G clusters, `fitted`
        coefficients and an effective m = 1/Σα² rows.
        """
        parts = [self.sandwich(term[None]) for term in influence]
        variance = np.column_stack([covariance[:, 0, 0] for covariance, _ in parts])
        rows = self._effective_rows
        clusters = np.minimum(parts[0][1], rows * (1 + 1e-12))
        factor = clusters / (clusters - 1) * (rows - 1) / (rows - fitted)
        enough = (clusters > 1.001) & (rows > fitted + 1e-6)
        return variance * np.where(enough, factor if self.small_sample else 1.0, np.nan)[:, None]

    def linear_variance(self, products: Products, influence: Influence, fitted: int) -> Floats:
        """`variance` for one linear influence term: (q)."""
        return self.variance(self.expand(products, [influence]), fitted)[:, 0]

    def linear_variances(
        self, products: Products, influences: list[Influence], fitted: int
    ) -> list[Floats]:
        """The same for the parameters of one outcome, whose first terms share their second form."""
        return [self.linear_variance(products, influence, fitted) for influence in influences]


def cut_by_entries(counts: Floats, most: int) -> list[slice]:
    """Cut queries, with these many entries of α each, into runs of about `most`."""
    block = (np.cumsum(counts) - counts) // most
    edges = [0, *(np.flatnonzero(np.diff(block)) + 1).tolist(), len(counts)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

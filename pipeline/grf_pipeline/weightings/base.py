"""The interface of a fitted weighting, and the tasks that apply one to blocks of queries."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import scipy.sparse

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.backend import Backend, lazy_property
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Solution, Solvable
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods, Products
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.sample import Links, Sample

WEIGHTS_PER_TASK = 8_000_000  # entries of α that one task returns
FEWEST_ROWS_PER_TASK = 64


@dataclass(frozen=True)
class Queries:
    """New points, or training rows whose own unit must be left out. Rows may bring their points."""

    points: Floats | None = None
    rows: Counts | None = None
    # Or the rows of a partition. With their links, each one's own unit is left out.
    coded: Covariates | None = None
    links: Links | None = None

    @classmethod
    def training(cls, sample: Sample) -> "Queries":
        """All the training rows."""
        if sample.links:
            return cls(coded=sample.covariates, links=sample.links)
        return cls(rows=np.arange(len(sample)))

    def __len__(self) -> int:
        if self.coded is not None:
            return int(self.coded.ranks.shape[1])
        return len(self.rows if self.points is None else self.points)  # type: ignore[arg-type]

    def values(self, training: Covariates) -> Floats:
        """The covariates, (queries, p), of queries that came without their points."""
        return training.values(self.rows) if self.coded is None else self.coded.values()

    @lazy_property
    def span(self) -> slice | None:
        """The training rows, if they are consecutive."""
        rows = self.rows
        if rows is None or not len(rows) or (np.diff(rows) != 1).any():
            return None
        return slice(int(rows[0]), int(rows[-1]) + 1)

    def __getitem__(self, span: Any) -> "Queries":
        points = None if self.points is None else self.points[span]
        if self.coded is not None:
            return Queries(
                points, None, self.coded.take(span), self.links and self.links.take(span)
            )
        return Queries(points, None if self.rows is None else self.rows[span])


Finder = Callable[..., Iterator[Neighbourhoods]]  # (queries, *shared) to consecutive blocks


class Weighting(ABC):
    """A weighting fitted to a sample."""

    constant: ClassVar[bool] = False  # whether α is the same at every query
    sample: Sample
    key = ""  # of its checkpoints, if it has any

    @abstractmethod
    def finder(self, products: Products | None, queries: int, backend: Backend) -> tuple[Any, ...]:
        """A `Finder`, then its shared arguments. Tasks will average any `products`."""

    @abstractmethod
    def entries_per_query(self) -> float:
        """Roughly how many training rows have weight at one query."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What fitting learnt, as plain values and arrays."""

    def describe(self) -> tuple[str, dict[str, Any]]:
        """The config section that sets this weighting, and the values that fitting settled on."""
        return "model", {}

    def rows_per_task(self) -> int:
        return max(1, int(8 * WEIGHTS_PER_TASK / self.entries_per_query()))

    def why_no_errors(self) -> str | None:
        """The reason, if this weighting can give no standard errors."""
        return None

    def check(self, points: Floats) -> None:  # noqa: B027
        """Refuse new points that this weighting cannot handle."""

    def _blocks(self, queries: Queries, limit: int, backend: Backend) -> list[Queries]:
        """Equal blocks, a whole number per worker. No row's result depends on its block."""
        rounds = -(-len(queries) // (limit * backend.workers))
        count = min(rounds * backend.workers, -(-len(queries) // min(limit, FEWEST_ROWS_PER_TASK)))
        edges = np.linspace(0, len(queries), max(count, 1) + 1).astype(int)
        return [queries[start:stop] for start, stop in itertools.pairwise(edges)]

    def solve(
        self,
        equations: Solvable,
        queries: Queries,
        context: Context,
        errors: bool = False,
        label: str = "",
    ) -> Solution:
        """The local solutions; with `errors`, their standard errors too, if there can be any."""
        backend = context.backend
        errors = errors and self.why_no_errors() is None
        finder = self.finder(equations.sufficient, len(queries), backend)
        distinct = queries[:1] if self.constant else queries
        if equations.uses_points and distinct.points is None:
            distinct = replace(distinct, points=distinct.values(self.sample.covariates))
        blocks = self._blocks(distinct, self.rows_per_task(), backend)
        parts = context.map(_solve_block, blocks, equations, errors, *finder, label=label)
        solution = Solution.concatenate(list(parts))
        return solution.take(np.zeros(len(queries), int)) if self.constant else solution

    def weights(self, queries: Queries, context: Context) -> Iterator[scipy.sparse.csr_array]:
        """α for consecutive blocks of queries."""
        limit = min(self.rows_per_task(), int(WEIGHTS_PER_TASK / self.entries_per_query()))
        blocks = self._blocks(queries, max(1, limit), context.backend)
        finder = self.finder(None, len(queries), context.backend)
        for parts in context.map(_weigh_block, blocks, *finder, label="Weights"):
            yield from parts


def _solve_block(
    queries: Queries, equations: Solvable, errors: bool, find: Finder, *shared: Any
) -> Solution:
    # Rows that cannot be solved pass through as NaN and leave with a status.
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        parts = [equations.solve(local, errors) for local in find(queries, *shared)]
    return Solution.concatenate(parts)


def _weigh_block(queries: Queries, find: Finder, *shared: Any) -> list[scipy.sparse.csr_array]:
    return [local.alpha for local in find(queries, *shared)]

"""The memory and disk that a forest run will take, erring high, before it starts."""

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from distributed.system import memory_limit

from grf_pipeline.publish.exports import ESTIMATES_PER_BLOCK
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.spill import LARGE
from grf_pipeline.solvers.base import Equations
from grf_pipeline.weightings.forest.routing import ENTRIES_PER_BLOCK, MEANS_PER_BLOCK
from grf_pipeline.weightings.forest.settings import ForestSettings, default_mtry, sorts_on_demand
from grf_pipeline.weightings.forest.weighting import (
    LEAVES_PER_TASK,
    MOST_FACTORED_STATISTICS,
    most_statistics,
)

INTERPRETER = 800e6  # with the compiler at work, and Prefect's temporary server
BYTES_PER_ROW = 330  # roles, nuisances, statistics and scores, for one parameter
BYTES_PER_ESTIMATE = 100  # with its error and interval, in pieces and then joined
BYTES_PER_EXPORTED = 300  # of a block of estimates, as a table on its way to Parquet
BYTES_PER_STORED = 60  # of an estimate, in a checkpoint and in Parquet
BYTES_PER_SPLIT = 20
BYTES_PER_LEAF_MEANS = 50


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else "under 0.1 GB"


def require_memory(count: float, what: str, remedy: str) -> None:
    if count > (limit := memory_limit()):
        raise InputError(
            f"{what} needs about {size(count)} of memory, and this machine has {size(limit)}. "
            f"{remedy}"
        )


class _Width(NamedTuple):
    """How many numbers a moment handles for each query."""

    parameters: int
    statistics: int = 0  # that a linear moment averages
    influences: int = 1  # held at once for each entry of α

    @classmethod
    def of(cls, settings: ForestSettings, equations: Equations | None) -> "_Width":
        if equations is None:  # only what the settings list is known
            quantiles = np.size(getattr(settings, "quantiles", 0))
            return cls(max(quantiles, np.size(getattr(settings, "times", 0))), 0, quantiles)
        return cls(len(equations.parameters), *equations.working_width())

    def solving(self, rows: int, queries: int, trees: int) -> float:
        """One thread's bytes: the leaves of a task's queries, and the work on a block of them."""
        routed = min(queries, LEAVES_PER_TASK // trees)
        factored = 0 < self.statistics <= MOST_FACTORED_STATISTICS
        by_alpha = 0 if factored else ENTRIES_PER_BLOCK // trees + 1
        block = min(routed, max(by_alpha, self.statistics and MEANS_PER_BLOCK // self.statistics))
        entries = ENTRIES_PER_BLOCK + rows  # a block ends with the query that fills it
        per_query = 64 * (self.parameters + self.statistics) + 128 * self.influences
        return 4 * (routed + block) * trees + block * per_query + 8 * entries * self.influences


@dataclass(frozen=True)
class Needs:
    """Bytes. Mapped files count as disk, since the system can page them out."""

    client: float
    per_thread: float  # of each worker: for growing or for solving, whichever takes more
    output: float  # the model, most of which starts as checkpoints
    temporary: float

    @classmethod
    def of(
        cls,
        shape: tuple[int, int],
        settings: ForestSettings,
        stabilised: bool,
        equations: Equations | None = None,
        queries: int = 0,
    ) -> "Needs":
        """Upper bounds for a run on a table of this `shape`, which scores `queries` at a time.

        Stabilised splits make leaves larger. The `equations` know how many classes, arms or
        outcomes there are.
        """
        (rows, columns), trees = shape, settings.n_estimators
        width, queries = _Width.of(settings, equations), max(rows, queries)
        parameters, statistics, _ = width
        default_fraction = 1 if settings.sampling == "bootstrap" else 0.5
        drawn = rows * (settings.sample_fraction or default_fraction)
        growing = drawn * (settings.honesty_fraction if settings.honesty else 1)
        members = drawn - growing if settings.honesty else drawn
        leaves = growing / max(1.0, settings.min_node_size * (3 if stabilised else 0.75))
        forest = trees * (4 * members + rows / 8 + BYTES_PER_SPLIT * leaves)
        cells, mtry = rows * columns, settings.mtry or default_mtry(columns)
        if sorts_on_demand(columns, mtry):
            sorting = 16 * growing * mtry
        else:
            sorting = 4 * cells + 8 * growing * columns
        per_leaf = max(BYTES_PER_LEAF_MEANS, 8 * min(statistics, most_statistics(members / leaves)))
        leaf_means, spilled = trees * leaves * per_leaf, rows * trees > LARGE
        further = queries * parameters - rows  # estimates, past one for each training row
        grower = sorting + (176 + 24 * parameters) * growing + 8 * rows
        return cls(
            client=INTERPRETER
            + BYTES_PER_ROW * rows
            + cells * (12 if cells > LARGE else 28)
            + BYTES_PER_ESTIMATE * further
            + BYTES_PER_EXPORTED * min(queries * parameters, ESTIMATES_PER_BLOCK)
            + (0 if spilled else leaf_means),
            per_thread=max(grower, width.solving(rows, queries, trees)),
            output=1.1 * forest + 12 * cells + 100 * rows + BYTES_PER_STORED * further,
            temporary=spilled * leaf_means + (cells > LARGE) * 16 * cells,
        )

    def beyond(self, rows: int, columns: int, local: bool) -> "Needs":
        """With so many more rows in partitions, which are on this machine if it is `local`."""
        partitions = local * rows * (12 * columns + BYTES_PER_ROW)
        output = self.output + BYTES_PER_STORED * rows
        return replace(self, output=output, temporary=self.temporary + partitions)

    def __str__(self) -> str:
        return (
            f"Memory needed: {size(self.client)}, plus {size(self.per_thread)} per worker thread. "
            f"Disk: {size(self.output)} beside the output and {size(self.temporary)} in TMPDIR."
        )

    def check(self, local_threads: int, kept: Path) -> None:
        """`kept` holds an earlier attempt's checkpoints, whose room counts as free."""
        remedy = "Use fewer threads (forest.n_jobs), rows or covariates, or a cluster."
        require_memory(self.client + local_threads * self.per_thread, "This run", remedy)
        output, temporary = kept.parent, Path(tempfile.gettempdir())
        held = sum(file.stat().st_size for file in kept.rglob("*"))
        shared = output.stat().st_dev == temporary.stat().st_dev
        wanted = {output: self.output - held + shared * self.temporary, temporary: self.temporary}
        for folder, count in wanted.items():
            if count > (free := shutil.disk_usage(folder).free):
                raise InputError(
                    f"This run needs about {size(count)} of disk at {folder}, which has "
                    f"{size(free)} free. Free some, point output.path or TMPDIR elsewhere, or use "
                    "fewer trees."
                )

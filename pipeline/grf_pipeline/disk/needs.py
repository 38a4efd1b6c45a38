"""The memory and disk that a forest run will take, roughly and before it starts."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from distributed.system import memory_limit

from grf_pipeline.disk.spill import LARGE
from grf_pipeline.errors import InputError
from grf_pipeline.forest.settings import ForestSettings, default_mtry, sorts_on_demand
from grf_pipeline.forest.weighting import LEAVES_PER_TASK

INTERPRETER = 500e6
BYTES_PER_ROW = 330  # roles, nuisances, statistics and scores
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


@dataclass(frozen=True)
class Needs:
    """Bytes. Mapped files count as disk, since the system can page them out."""

    client: float
    per_thread: float  # of each worker: for growing or for routing, whichever takes more
    output: float  # the model, most of which starts as checkpoints
    temporary: float

    @classmethod
    def of(cls, shape: tuple[int, int], settings: ForestSettings, stabilised: bool) -> "Needs":
        (rows, columns), trees = shape, settings.n_estimators
        drawn = rows * (
            settings.sample_fraction or (1 if settings.sampling == "bootstrap" else 0.5)
        )
        growing = drawn * (settings.honesty_fraction if settings.honesty else 1)
        members = drawn - growing if settings.honesty else drawn
        leaves = growing / max(1.0, settings.min_node_size * (3 if stabilised else 0.75))
        forest = trees * (4 * members + rows / 8 + BYTES_PER_SPLIT * leaves)
        cells, mtry = rows * columns, settings.mtry or default_mtry(columns)
        lines = (
            16 * growing * mtry
            if sorts_on_demand(columns, mtry)
            else 4 * cells + 8 * growing * columns
        )
        spilled = (rows * trees > LARGE) * trees * leaves * BYTES_PER_LEAF_MEANS
        return cls(
            client=INTERPRETER + BYTES_PER_ROW * rows + cells * (12 if cells > LARGE else 28),
            per_thread=max(
                lines + 200 * growing + 8 * rows, 4 * min(rows * trees, LEAVES_PER_TASK)
            ),
            output=1.1 * forest + 12 * cells + 100 * rows,
            temporary=spilled + (cells > LARGE) * 16 * cells,
        )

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

"""A job is a few stages that fill an output folder. Prefect or a plain loop may drive them."""

import datetime
import importlib.metadata
import json
import platform
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

from grf_flows.cluster import dask_client
from grf_pipeline.feedback import collecting
from grf_pipeline.publish import check_replaceable, publishing

Stage = Callable[[], None]
PACKAGES = (
    "grf-pipeline",
    "numba",
    "numpy",
    "scipy",
    "pandas",
    "pyarrow",
    "distributed",
    "prefect",
)


class Job(ABC):
    """Building one checks its settings. Stages hand tables to each other through attributes."""

    kind: ClassVar[str]
    folder: Path  # where stages write; it becomes `output` at the end

    def __init__(self, output: Path, address: str | None, n_jobs: int | None = None) -> None:
        check_replaceable(output, self.kind)
        self.output, self._cluster = output, (address, n_jobs)
        self.manifest: dict[str, Any] = {"kind": self.kind}
        self.warnings: list[str] = []

    @abstractmethod
    def stages(self) -> list[Stage]:
        """Methods, in order. Their names are the stages' names."""

    @abstractmethod
    def summary(self) -> list[str]:
        """A few lines on the finished job."""

    def published(self) -> None:  # noqa: B027
        """Called once the output is in place."""

    def report(self) -> list[str]:
        """What the command prints at the end."""
        seconds = sum(self.manifest["seconds"].values())
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        return [*self.summary(), *warnings, f"Done in {seconds:.1f} s. Output: {self.output}"]

    def connect(self, processes: bool = False) -> Any:
        """Open the Dask client, which closes when the job ends."""
        return self._resources.enter_context(dask_client(*self._cluster, processes))

    def execute(self, drive: Callable[[Stage], None] = lambda stage: stage()) -> None:
        started, seconds = datetime.datetime.now(datetime.UTC), {}
        with (
            publishing(self.output, self.kind) as self.folder,
            collecting(self.warnings),
            ExitStack() as self._resources,
        ):
            for stage in self.stages():
                clock = time.perf_counter()
                drive(stage)
                seconds[stage.__name__] = round(time.perf_counter() - clock, 3)
            versions = {name: importlib.metadata.version(name) for name in PACKAGES}
            self.manifest |= {
                "started": started.isoformat(timespec="seconds"),
                "seconds": seconds,
                "versions": versions | {"python": platform.python_version()},
                "warnings": self.warnings,
            }
            text = json.dumps(self.manifest, indent=2, ensure_ascii=False, default=str)
            (self.folder / "manifest.json").write_text(text + "\n", encoding="utf-8")
        self.published()

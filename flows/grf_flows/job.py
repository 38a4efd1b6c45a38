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
from grf_flows.config import DaskSection
from grf_flows.secrecy import note_options, redacted
from grf_pipeline.disk.inventory import MANIFEST, check_replaceable
from grf_pipeline.disk.publish import publishing
from grf_pipeline.disk.redaction import escape_controls, redact
from grf_pipeline.feedback import collecting
from grf_pipeline.version import code_version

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
    kept: Path  # for checkpoints, which outlive a failed attempt
    resources: ExitStack  # closed when the job ends

    def __init__(self, output: str, dask: DaskSection, dated: bool = False) -> None:
        self.started = datetime.datetime.now(datetime.UTC)
        if dated:
            output += (
                f"/run={self.started:%Y-%m-%dT%H-%M-%S}.{self.started.microsecond // 1000:03}Z"
            )
        note_options(dask.options)
        check_replaceable(output, self.kind)
        self.output, self.dask, self._dated = output, dask, dated
        self.manifest: dict[str, Any] = {"kind": self.kind}
        self.warnings: list[str] = []

    @abstractmethod
    def stages(self) -> list[Stage]:
        """Methods, in order. Their names are the stages' names."""

    @abstractmethod
    def summary(self) -> list[str]:
        """A few lines on the finished job."""

    def report(self) -> list[str]:
        """What the command prints at the end."""
        seconds = sum(self.manifest["seconds"].values())
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        lines = [*self.summary(), *warnings, f"Done in {seconds:.1f} s. Output: {self.output}"]
        return [escape_controls(redact(line)) for line in lines]

    def connect(self, n_jobs: int | None = None, processes: bool = False) -> Any:
        """Open the Dask client, which closes when the job ends."""
        return self.resources.enter_context(dask_client(self.dask, n_jobs, processes))

    def execute(self, drive: Callable[[Stage], None] = lambda stage: stage()) -> None:
        seconds = {}
        with (
            publishing(self.output, self.kind, self._dated) as (self.folder, self.kept),
            collecting(self.warnings),
            ExitStack() as self.resources,
        ):
            for stage in self.stages():
                clock = time.perf_counter()
                drive(stage)
                seconds[stage.__name__] = round(time.perf_counter() - clock, 3)
            # A cluster's options may be credentials, so only their names are listed.
            self.manifest["config"]["dask"] = vars(self.dask) | {
                "options": sorted(self.dask.options)
            }
            versions = {name: importlib.metadata.version(name) for name in PACKAGES}
            self.manifest |= {
                "started": self.started.isoformat(timespec="seconds"),
                "seconds": seconds,
                "versions": versions
                | {"python": platform.python_version(), "code": code_version()},
                "warnings": self.warnings,
            }
            text = json.dumps(redacted(self.manifest), indent=2, ensure_ascii=False, default=str)
            (self.folder / MANIFEST).write_text(escape_controls(text) + "\n", encoding="utf-8")

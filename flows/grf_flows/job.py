"""What the stages of one job share while it runs, and how its output is published.

A stage is a function of the job, settings and paths, and returns the path that it wrote.
"""

import datetime
import importlib.metadata
import json
import platform
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from grf_flows.config import Config
from grf_flows.secrecy import redacted
from grf_pipeline.runtime.backend import Backend
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.cluster import choose_backend
from grf_pipeline.runtime.context import Context, Listener
from grf_pipeline.runtime.folders.inventory import MANIFEST, check_replaceable
from grf_pipeline.runtime.folders.publishing import publishing
from grf_pipeline.runtime.redaction import escape_controls, redact
from grf_pipeline.runtime.version import code_version

Result = TypeVar("Result")
Stage = Callable[..., Any]
PACKAGES = "grf-pipeline numba numpy scipy pandas pyarrow distributed prefect"


class Outcome(list[str]):
    """A finished job's lines for people, with its `record` for programs."""

    record: dict[str, Any]


class Job:
    """One attempt at an output. `stages(job, config)` calls each stage through `Job.call`."""

    folder: Path  # becomes the output at the end
    work: Path  # for files that only later stages read; never published
    kept: Path  # for checkpoints, which outlive a failed attempt
    context: Context  # for work in this process

    def __init__(self, kind: str, config: Config, stages: Stage) -> None:
        self.kind, self._config, self._stages = kind, config, stages
        self._started = now = datetime.datetime.now(datetime.UTC)
        partition = f"/run={now:%Y-%m-%dT%H-%M-%S}.{now.microsecond // 1000:03}Z"
        self.output = config.output.path + partition * config.output.dated
        check_replaceable(self.output, kind)
        self.manifest: dict[str, Any] = {"kind": kind}
        self.headline: list[str] = []
        self.summary = pd.DataFrame()
        self.warnings: list[Caution] = []
        self.resources = ExitStack()  # closed when the job ends
        self.cache: dict[Path | str, Any] = {}  # what a path holds, while it is still in memory
        self.writing: list[Future[None]] = []  # files being written in the background
        self._backend: Backend | None = None
        self._seconds: dict[str, float] = {}

    def on_cluster(self, n_jobs: int | None = None, processes: bool = False) -> Context:
        """`context`, with tasks on Dask. The first call connects, and sizes any local cluster."""
        if self._backend is None:
            settings, client = self._config.dask, None
            if self._local_dask or processes or not settings.local:
                from grf_flows.cluster import dask_client

                client = self.resources.enter_context(dask_client(settings, n_jobs, processes))
            self._backend = choose_backend(n_jobs, client, settings.timeout)
        return replace(self.context, backend=self._backend)

    def recall(self, path: Path | str, read: Callable[[], Result]) -> Result:
        """What `path` holds: from the cache, or else from `read`."""
        if path not in self.cache:
            self.cache[path] = read()
        return self.cache[path]

    def call(self, stage: Callable[..., Result], *arguments: Any) -> Result:
        """Run a stage, and note its seconds."""
        clock = time.perf_counter()
        result = self._wrap(stage)(self, *arguments)
        self._seconds[stage.__name__] = round(time.perf_counter() - clock, 3)
        return result

    def execute(
        self,
        progress: Listener | None = None,
        wrap: Callable[[Stage], Stage] = lambda stage: stage,
        local_dask: bool = True,
    ) -> Outcome:
        """Run every stage as `wrap` makes it, publish `folder`, and return the lines to print.

        Without `local_dask`, tasks for this machine run on plain threads, which start sooner.
        """
        self._wrap, self._local_dask, clock = wrap, local_dask, time.perf_counter()
        self.context = Context(warnings=self.warnings, listener=progress)
        dated = self._config.output.dated
        with publishing(self.output, self.kind, dated) as folders, self.resources:
            self.folder, self.kept = folders
            self.work = Path(f"{self.folder}-work")  # `publishing` removes a folder so named
            self.work.mkdir()
            self._stages(self, self._config)
            for write in self.writing:
                write.result()
            self._write_manifest()
        done = f"Done in {time.perf_counter() - clock:.1f} s. Output: {self.output}"
        lines = [*self.headline, *(f"Warning: {warning}" for warning in self.warnings), done]
        outcome = Outcome(escape_controls(redact(line)) for line in lines)
        outcome.record = redacted(self._record())
        return outcome

    def _record(self) -> dict[str, Any]:
        """JSON has no blanks and no infinities, so both become null."""
        table = self.summary.replace([np.inf, -np.inf], np.nan)
        verdict = {"verdict": self.manifest["verdict"]} if "verdict" in self.manifest else {}
        return {
            "output": self.output,
            "summary": table.astype(object).where(table.notna(), None).to_dict("records"),
            "warnings": [{"code": own.code, "message": str(own)} for own in self.warnings],
            **verdict,
        }

    def _write_manifest(self) -> None:
        dask = self._config.dask  # its options may be credentials, so only their names are listed
        self.manifest["config"]["dask"] = vars(dask) | {"options": sorted(dask.options)}
        versions = {name: importlib.metadata.version(name) for name in PACKAGES.split()}
        self.manifest |= {
            "started": self._started.isoformat(timespec="seconds"),
            "seconds": self._seconds,
            "versions": versions | {"python": platform.python_version(), "code": code_version()},
            "warnings": self.warnings,
            "warning_codes": [caution.code for caution in self.warnings],
        }
        text = json.dumps(redacted(self.manifest), indent=2, ensure_ascii=False, default=str)
        (self.folder / MANIFEST).write_text(escape_controls(text) + "\n", encoding="utf-8")

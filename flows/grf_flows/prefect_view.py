"""What a flow shows on a Prefect server: log lines, progress and links. All of it is scrubbed."""

import logging
import textwrap
from pathlib import Path
from typing import Any

from prefect import artifacts
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from grf_flows.job import Job, Outcome
from grf_flows.secrecy import scrub
from grf_pipeline.runtime.locations import is_url

# The terminal has these lines already, so they go to the server alone.
_logger = logging.getLogger("grf_flows")
_logger.addHandler(APILogHandler())
_logger.setLevel(logging.INFO)
_logger.propagate = False


class PrefectView:
    """It does nothing under the temporary server, which has no UI."""

    def __init__(self) -> None:
        self._shown, self._run = bool(get_current_settings().api.url), flow_run.id
        self._label, self._bar = "", None

    def log(self, line: str, level: int = logging.INFO) -> None:
        if self._shown:
            _logger.log(level, "%s", scrub(line), extra={"flow_run_id": self._run})

    def step(self, label: str, done: int, total: int) -> None:
        """A listener that logs the start of each step."""
        if label != self._label:
            self._label = label
            self.log(label)

    def progress(self, percent: float) -> None:
        if self._shown:
            self._bar = self._bar or artifacts.create_progress_artifact(0.0, description="Stages")  # type: ignore[assignment]
            bar: Any = self._bar
            artifacts.update_progress_artifact(bar, percent)

    def finish(self, job: Job, outcome: Outcome) -> None:
        if not self._shown:
            return
        for line in [*job.headline, outcome[-1]]:
            self.log(line)
        for caution in job.warnings:
            self.log(f"{caution.code}: {caution}", logging.WARNING)
        code_block = textwrap.indent("\n".join(outcome), "    ")
        artifacts.create_markdown_artifact(code_block, key=f"grf-{job.kind}", description="Summary")
        report = f"{job.output}/report.html"
        link = scrub(report if is_url(report) else Path(report).as_uri())
        link = link.translate({ord(mark): f"%{ord(mark):X}" for mark in " ()<>[]"})  # for Markdown
        artifacts.create_link_artifact(link, "The report", key=f"grf-{job.kind}-report")
        self.progress(100.0)

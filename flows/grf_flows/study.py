"""The job behind `grf study`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from grf_flows.config import dask_section, read_toml, section_with_path
from grf_flows.job import Job, Stage
from grf_pipeline.backends.cluster import Cluster
from grf_pipeline.disk.locations import is_url
from grf_pipeline.errors import InputError, blaming
from grf_pipeline.report import study as report
from grf_pipeline.studies.study import Study


@dataclass(kw_only=True)
class StudyOutput:
    path: str
    points: bool = False  # also write every test point's estimate and truth


def _warm_up() -> None:
    """Unpickling this imports the library, on all workers at once."""


class StudyJob(Job):
    kind = "study"

    def __init__(self, config: str, overrides: Sequence[str] = ()) -> None:
        settings, folder = read_toml(Path(config), overrides), Path(config).resolve().parent
        with blaming(config):
            output = section_with_path(StudyOutput, settings.pop("output", {}), "output", folder)
            dask = dask_section(settings.pop("dask", {}))
            if is_url(output.path):
                raise InputError("A study resumes from its output, so output.path must be local.")
            self.study = Study(settings, folder, Path(output.path), output.points)
        super().__init__(output.path, dask)
        self.manifest["config"] = settings | {"output": vars(output)}
        self.manifest["fits_computed"] = self.study.to_compute

    def stages(self) -> list[Stage]:
        return [self.start_workers, self.replicate, self.summarise]

    def start_workers(self) -> None:
        if self.study.to_compute:
            # Small replications are mostly Python, which threads would have to take turns at.
            client = self.connect(processes=True)
            client.run(_warm_up)
            self.backend = Cluster(client)

    def replicate(self) -> None:
        if self.study.to_compute:
            self.study.compute(self.backend)

    def summarise(self) -> None:
        self.study.write(self.folder)
        self.manifest["failures"] = int(self.study.results["failure"].count())
        report.write_report(self.study, self.warnings, self.folder / "report.html")

    def summary(self) -> list[str]:
        return [report.headline(self.study), f"Computed {self.study.to_compute:,} new fits."]

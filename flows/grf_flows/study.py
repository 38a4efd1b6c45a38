"""The stages of `grf study`: config → folder of finished replications → tables and report."""

from collections.abc import Sequence
from pathlib import Path

from grf_flows.config import StudyConfig, read_study_config
from grf_flows.job import Job
from grf_pipeline.runtime.cluster import Cluster
from grf_pipeline.runtime.errors import blaming
from grf_pipeline.runtime.folders.publishing import kept_folder
from grf_pipeline.studies import report


def prepare(config: str, overrides: Sequence[str] = ()) -> Job:
    """Check a study's config, and return the job that it describes."""
    settings = read_study_config(Path(config), overrides)
    with blaming(config):
        study = settings.open()
    job = Job("study", settings, stages)
    job.cache[kept_folder(Path(job.output))] = study
    job.manifest["config"] = settings.plan | {"output": vars(settings.output)}
    job.manifest["fits_computed"] = study.to_compute
    return job


def stages(job: Job, config: StudyConfig) -> None:
    job.call(start_workers, config)
    replications = job.call(replicate, config)
    job.call(summarise, config, replications)


def _warm_up() -> None:
    """Unpickling this imports the library, on all workers at once."""


def start_workers(job: Job, config: StudyConfig) -> None:
    """Start processes: small replications are mostly Python, at which threads must take turns."""
    if job.recall(job.kept, config.open).to_compute:
        cluster = job.on_cluster(processes=True).backend
        assert isinstance(cluster, Cluster)
        cluster.client.run(_warm_up)


def replicate(job: Job, config: StudyConfig) -> Path:
    """Compute the replications that are lacking, and return the folder that holds them."""
    if (study := job.recall(job.kept, config.open)).to_compute:
        study.compute(job.on_cluster(processes=True))
    return job.kept


def summarise(job: Job, config: StudyConfig, replications: Path) -> Path:
    """Write the tables and the report, and return the report's path."""
    study = job.recall(replications, config.open)
    study.write(job.folder, job.context.warn)
    job.manifest["failures"] = int(study.results["failure"].count())
    report.write_report(study, job.warnings, page := job.folder / "report.html")
    job.summary = study.performance
    job.headline = [report.headline(study), f"Computed {study.to_compute:,} new fits."]
    return page

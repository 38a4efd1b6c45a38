"""`grf export`: a small model for scoring, from a saved one."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from grf_flows import scoring
from grf_flows.config import ExportConfig, read_export_config
from grf_flows.job import Job
from grf_flows.stored_run import StoredRun
from grf_pipeline.model.folder import model_folder
from grf_pipeline.scoring.export import EXPORT, write_export


def prepare(model: str, out: str, overrides: Sequence[str] = ()) -> Job:
    """Check the settings, and return the job that they describe."""
    config = read_export_config(model, out, overrides)
    job = Job(EXPORT, config, stages)
    job.manifest["config"] = asdict(config)
    return job


def stages(job: Job, config: ExportConfig) -> None:
    job.call(export, config)


def export(job: Job, config: ExportConfig) -> Path:
    """Write the export, and return its folder."""
    model = job.resources.enter_context(model_folder(config.model))
    job.headline = [export_to(job.folder, job, model)]
    return job.folder


def export_to(folder: Path, job: Job, model: Path) -> str:
    """Gives a sentence on the result."""
    folder.mkdir(exist_ok=True)
    job.manifest["export_error"] = error = write_export(scoring.open_scorer(job, model), folder)
    replace(StoredRun.read(model), dropped=[]).write(folder)
    size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    return f"The export has {size:.1f} MB, and errs by {error:.3%} of the estimates' variance."

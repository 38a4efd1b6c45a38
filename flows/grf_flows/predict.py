"""The stages of `grf predict`: model folder → estimates file → report."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from grf_flows import scoring
from grf_flows.config import PredictConfig, read_predict_config
from grf_flows.job import Job
from grf_flows.queries import QueryFile
from grf_pipeline.model.folder import model_folder
from grf_pipeline.runtime.errors import InputError


def prepare(
    model: str, data: str, out: str, moment: str | None = None, overrides: Sequence[str] = ()
) -> Job:
    """Check the settings, and return the job that they describe."""
    config = read_predict_config(model, data, out, moment, overrides)
    job = Job("prediction", config, stages)
    job.manifest["config"] = {k: v for k, v in asdict(config).items() if k != "moment"}
    return job


def stages(job: Job, config: PredictConfig) -> None:
    model = job.call(read, config)
    estimates = job.call(estimate, config, model)
    job.call(summarise, config, model, estimates)


def read(job: Job, config: PredictConfig) -> Path:
    """Fetch and check the model, and return its folder on this machine."""
    model = job.resources.enter_context(model_folder(config.model))
    scoring.open_answers(job, model, config.custom_moment)
    return model


def estimate(job: Job, config: PredictConfig, model: Path) -> Path:
    """Score the data, and return the file of estimates."""
    data, answers = config.data, scoring.open_answers(job, model, config.custom_moment)
    id_name = data.id or scoring.read_run_file(model)["id"]
    queries = QueryFile(data, answers.sample.covariates, id_name, job.context.warn)
    if data.id and next(queries.batches())[2].ids is None:
        raise InputError(f"{data.path}: there is no id column {data.id!r}.")
    count, wanted = answers.model.rows, config.output.weights
    alpha_columns = scoring.training_rows(model, count) if wanted else None
    return scoring.write_estimates(job, answers, queries, alpha_columns)


def summarise(job: Job, config: PredictConfig, model: Path, estimates: Path) -> Path:
    """Write the report, and return its path."""
    analysis = scoring.open_analysis(job, model, config.custom_moment, estimates)
    return scoring.write_report(job, analysis, config.data.path, new_rows=True)

"""The stages of `grf predict`: model folder → estimates file → report."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from grf_flows import scoring
from grf_flows.config import PredictConfig, read_predict_config
from grf_flows.delivery import Delivery
from grf_flows.job import Job
from grf_flows.queries import QueryFile
from grf_flows.stored_run import StoredRun
from grf_pipeline.model.folder import model_folder
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import column_names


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
    scorer = scoring.open_scorer(job, model, config.custom_moment)
    _delivery(config, model).check(job, scorer)
    return model


def _delivery(config: PredictConfig, model: Path) -> Delivery:
    """The id, the kept columns and the costs are the run's, unless --set gives others."""
    run, data, decisions = StoredRun.read(model), config.data, config.analysis
    if decisions.cost is None:
        decisions = replace(decisions, cost=run.cost)
    keep = column_names(run.data.get("keep") if data.keep is None else data.keep)
    return Delivery(data, config.output, decisions, data.id or run.id, keep, data.keep is None)


def estimate(job: Job, config: PredictConfig, model: Path) -> Path:
    """Score the data, and return the file of estimates."""
    data, scorer = config.data, scoring.open_scorer(job, model, config.custom_moment)
    run, output = StoredRun.read(model), config.output
    queries = QueryFile(data, scorer.covariates, data.id or run.id, job.context.warn)
    if data.id and next(queries.batches())[2].ids is None:
        raise InputError(f"{data.path}: there is no id column {data.id!r}.")
    alpha_columns = run.training_rows(scorer.answers.model.rows) if output.weights else None
    return scoring.write_estimates(job, scorer, queries, alpha_columns, output.explain)


def summarise(job: Job, config: PredictConfig, model: Path, estimates: Path) -> Path:
    """Choose any actions, write the report, and return its path."""
    analysis = scoring.open_analysis(job, model, config.custom_moment, estimates)
    (delivery := _delivery(config, model)).allocate(job, analysis, estimates)
    if "actions" in analysis.results:
        analysis.summary().to_parquet(job.folder / "summary.parquet", index=False)
        analysis.write_tables(job.folder)
    delivery.reshape(job, analysis.scorer.facts.parameters)
    return scoring.write_report(job, analysis, config.data.path, new_rows=True)

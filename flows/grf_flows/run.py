"""The stages of `grf run`: data → training folder → model folder → estimates file → report.

The training folder is private work. It holds the encoded sample, and beside it the columns that no
model stores: the ids, and those that the analyses name.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from grf_flows import scoring
from grf_flows.config import RunConfig, read_run_config
from grf_flows.delivery import Delivery
from grf_flows.export import export_to
from grf_flows.job import Job
from grf_flows.large import LargeTable, identities_of, numbers_in, read_table
from grf_flows.previous import compare_with_previous
from grf_flows.queries import QueryFile, read_ids
from grf_flows.stored_run import StoredRun
from grf_flows.training import (
    attrition_rows,
    choose_covariates,
    drop_blank_rows,
    fit_arguments,
    read_observations,
    study_attrition,
    training_source,
)
from grf_kernels.arrays import Counts
from grf_pipeline.estimators.forest import Forest
from grf_pipeline.inference.results import Estimates
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.answers_of import answers_of
from grf_pipeline.model.effect_answers import EffectAnswers
from grf_pipeline.model.schema import model_state, restore_sample, sample_state
from grf_pipeline.publish.exports import Identities
from grf_pipeline.publish.needs import Needs
from grf_pipeline.runtime import storage
from grf_pipeline.runtime.backend import count_threads
from grf_pipeline.runtime.cautions import Warn
from grf_pipeline.runtime.checkpoints import Checkpoints
from grf_pipeline.runtime.errors import InputError, blaming
from grf_pipeline.runtime.locations import is_url
from grf_pipeline.scoring.export import require_exportable
from grf_pipeline.scoring.scorer import WholeScorer
from grf_pipeline.tables.columns import select
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.partitions import renumbering
from grf_pipeline.tables.reading.files import Source
from grf_pipeline.tables.restatement import refuse_restatements
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.forest.settings import USUAL_TREES

# In the training folder.
IDS, ANALYSED, ATTRITION = "ids.arrow", "analysed.arrow", "attrition.arrow"
PARTITIONS = "partitions"  # in the job's cache: a partitioned table, which no path holds


def prepare(config: str, overrides: Sequence[str] = ()) -> Job:
    """Check a config, and return the job that it describes."""
    settings = read_run_config(Path(config), overrides)
    job = Job("run", settings, stages)
    job.manifest["config"] = asdict(settings)
    return job


def stages(job: Job, config: RunConfig) -> None:
    earlier = None if is_url(job.output) else Path(job.output, "model")
    threads = count_threads(config.estimator.n_jobs)
    job.context = replace(job.context, checkpoints=Checkpoints(job.kept, earlier), threads=threads)
    training = job.call(read, config)
    model = job.call(fit, config, training)
    estimates = job.call(estimate, config, training, model)
    job.call(summarise, config, training, model, estimates)


def _note_data(job: Job, sample: Sample, sheet: str | None, **facts: Any) -> None:
    """For the manifest. `facts` has the covariates' names."""
    job.manifest["config"]["data"] |= {"covariates": facts.pop("covariates"), "sheet": sheet}
    kinds = dict(zip(sample.covariates.names, sample.covariates.kinds, strict=True))
    job.manifest["data"] = facts | {"kinds": kinds}


def _check_sample(
    job: Job, config: RunConfig, sample: Sample, shape: tuple[int, int], rows: int
) -> None:
    if config.data.covariates is None:
        with blaming(config.data.where):
            refuse_restatements(sample, unchosen=True)
    queries = _query_file(job, config, sample.covariates)
    _check_needs(job, config, shape, sample, queries.check() if queries else 0, rows)


def _keep_large(job: Job, config: RunConfig, large: LargeTable) -> None:
    """Its partitions stay where the tasks run, for as long as the job does."""
    (sample, frame), warn = (large.core.sample, large.core.frame), job.context.warn
    with blaming(config.data.where):
        config.analysis.columns(select(frame, config.analysed_columns), warn)
        select(frame, config.data.names("id"))
    if config.output.weights and not config.predict:
        raise InputError(
            f"output.weights would pair each of {len(large.table):,} rows with most of the others. "
            "Name the rows whose weights you want in [predict], or raise forest.max_growing_rows."
        )
    _check_sample(job, config, sample, (len(sample), len(large.covariates)), len(large.table))
    facts = {
        "rows": len(large.table),
        "dropped_rows": large.read.dropped,
        "left_out": large.left_out,
    }
    facts |= {"sha256": large.read.fingerprint, "covariates": large.covariates}
    _note_data(job, sample, config.data.sheet or frame.attrs["sheet"], **facts)
    job.manifest["data"] |= {"core_rows": len(sample), "partitions": len(large.table.edges) - 1}
    job.cache[PARTITIONS] = large.table


def _keep_attrition(table: pd.DataFrame, config: RunConfig, training: Path, warn: Warn) -> None:
    if (found := study_attrition(table, config, warn)) is not None:
        found.to_feather(training / ATTRITION)


def read(job: Job, config: RunConfig) -> Path:
    """Check and encode the data before any tree grows, and return the training folder."""
    source = training_source(config, job.context.warn)
    Delivery.of(config).columns(job)
    if not config.data.frequency:
        return _encode(job, config, source, None)
    expanded, rows = read_observations(source, config.data.frequency)
    with renumbering(rows):
        return _encode(job, config, source, expanded)


def _encode(job: Job, config: RunConfig, source: Source, expanded: pd.DataFrame | None) -> Path:
    data, warn = config.data, job.context.warn
    table = read_table(job, config, source, expanded)
    (training := job.work / "training").mkdir()
    if isinstance(table, LargeTable):
        _keep_large(job, config, table)
        if (blank := table.read.dropped) and config.specification.moment.name == "causal":
            whole = (
                attrition_rows(config, len(table.table) + blank, warn)
                if expanded is None
                else expanded
            )
            _keep_attrition(whole, config, training, warn)
        return training
    config.specification.warn_if_whole(len(table), job.context)
    with blaming(data.where):
        covariates, left_out = choose_covariates(table, config, warn)  # before dropping leaves gaps
        _keep_attrition(table, config, training, warn)
        table, dropped = drop_blank_rows(table, data, warn)
        X, given = fit_arguments(table, covariates, data, config.analysis.names("along"))
        config.analysis.columns(analysed := select(table, config.analysed_columns), warn)
        analysed.to_feather(training / ANALYSED)
        if data.id:
            read_ids(table, data.id).to_frame().to_feather(training / IDS)
    sheet, shape = data.sheet or table.attrs["sheet"], X.shape
    del table, analysed  # before encoding needs the memory
    _check_needs(job, config, shape, sample=None, queries=0, rows=shape[0])
    with blaming(data.where):
        sample = config.specification.sample(X, given, job.context)
    del X, given
    _check_sample(job, config, sample, shape, len(sample))
    state = {"sample": sample_state(sample), "large": sample.covariates.large, "dropped": dropped}
    storage.write_state(training, state)
    facts = {"rows": len(sample), "dropped_rows": len(dropped), "left_out": left_out}
    _note_data(job, sample, sheet, **facts, sha256=source.fingerprint(), covariates=covariates)
    return training


def _training_sample(job: Job, training: Path) -> tuple[Sample, list[int]]:
    """With the rows that were dropped, which the model of a partitioned table does not list."""
    if table := job.cache.get(PARTITIONS):
        return table.coding.core, []
    # Read as a checkpoint, the sample's file is linked into the model and not written again.
    stored = storage.read_state(training, verify=False, checkpoint=True)
    sample = restore_sample(stored["sample"])
    sample.covariates.spill(stored["large"])
    return sample, stored["dropped"]


def fit(job: Job, config: RunConfig, training: Path) -> Path:
    """Fit the model, and return the folder to which it is being saved."""
    (sample, dropped), table = _training_sample(job, training), job.cache.get(PARTITIONS)
    context = job.on_cluster(config.estimator.n_jobs)
    if needs := job.manifest.get("needs"):
        context.report(str(Needs(**needs)))
    with blaming(config.data.where):
        answers = answers_of(fitted := config.specification.fit(sample, context, table), context)
        answers.warn_of(answers.design_checks)
        if isinstance(answers, EffectAnswers):
            answers.require_overlap()
    (model := job.folder / "model").mkdir()
    StoredRun.of(config, dropped).write(model)
    # A partitioned table's checkpoints include whole nuisance forests, which no model needs.
    state = model_state(fitted) | {"checkpoints": {} if table else dict(context.checkpoints.in_use)}
    # In the background, or a cluster would stand idle while the client writes.
    background = job.resources.enter_context(ThreadPoolExecutor(1))
    job.writing.append(background.submit(storage.write_state, model, state, link=True))
    job.cache[model] = scorer = WholeScorer(answers)
    Delivery.of(config).check(job, scorer)
    if config.output.export:
        require_exportable(scorer)

    resolved = job.manifest["config"]
    resolved["model"] = {"weighting": "forest"} | resolved["model"] | fitted.moment.options()
    if fitted.baseline is not None:
        resolved["model"]["baseline"] = fitted.baseline
    section, chosen = fitted.weighting.describe()
    resolved[section] |= chosen
    return model


def estimate(job: Job, config: RunConfig, training: Path, model: Path) -> Path:
    """Score the file in [predict], or else the training rows. Returns the file of estimates."""
    scorer = scoring.open_scorer(job, model, config.custom_moment)
    answers = scorer.answers
    queries = _query_file(job, config, answers.sample.covariates)
    rows = queries or _training_rows(job, config, training, model, answers)
    numbers = _row_numbers(job, config, training, model, answers) if config.output.weights else None
    return scoring.write_estimates(job, scorer, rows, numbers, config.output.explain)


def summarise(job: Job, config: RunConfig, training: Path, model: Path, estimates: Path) -> Path:
    """Make the analyses, write their tables and the report, and return the report's path."""
    analysis = scoring.open_analysis(job, model, config.custom_moment, estimates)
    columns, confounders = config.analysis.by_name(), analysis.answers.sample.confounders
    if not analysis.answers.model.table:
        categorical = [confounders.names[column] for column in confounders.categorical]
        analysed = pd.read_feather(training / ANALYSED)
        columns = config.analysis.columns(analysed, job.context.warn, categorical)
    analysis.run(config.analysis, columns, out_of_bag=not config.predict)
    if (training / ATTRITION).exists():
        analysis.results["attrition"] = Estimates(pd.read_feather(training / ATTRITION))
    (delivery := Delivery.of(config)).allocate(job, analysis, estimates)
    if config.output.dated:
        compare_with_previous(job, config.output.path, analysis)
    analysis.write(job.folder, _training_rows(job, config, training, model, analysis.answers))
    delivery.reshape(job, analysis.scorer.facts.parameters, also=("scores",) * (not config.predict))
    delivery.store(job, analysis, model)
    if config.output.export:
        export_to(job.folder / "export", job, model)
    checkpoints = job.context.checkpoints
    job.manifest["checkpoints"] = {"reused": checkpoints.reused, "computed": checkpoints.computed}
    return scoring.write_report(job, analysis, config.data.path, new_rows=bool(config.predict))


def _training_rows(
    job: Job, config: RunConfig, training: Path, model: Path, answers: Answers
) -> Identities | list[Any]:
    """Their numbers and ids. For a partitioned table, those are a layer of it."""
    name = config.data.id
    if table := answers.model.table:
        return job.recall(IDS, lambda: identities_of(table, name, job.context))
    ids = pd.read_feather(training / IDS)[name] if name else None
    return Identities(StoredRun.read(model).training_rows(len(answers.sample)), ids)


def _row_numbers(
    job: Job, config: RunConfig, training: Path, model: Path, answers: Answers
) -> Counts:
    rows = _training_rows(job, config, training, model, answers)
    if isinstance(rows, Identities):
        return rows.rows
    return np.concatenate(list(answers.context.map(numbers_in, [[own] for own in rows])))


def _query_file(job: Job, config: RunConfig, covariates: Covariates) -> QueryFile | None:
    if config.predict is None:
        return None
    return QueryFile(config.estimated, covariates, config.data.id, job.context.warn)


def _check_needs(
    job: Job,
    config: RunConfig,
    shape: tuple[int, int],
    sample: Sample | None,
    queries: int,
    rows: int,
) -> None:
    """Refuse a forest that memory or disk cannot hold. The sample makes the estimate closer.

    A partitioned table has more `rows` than the `shape` of its core.
    """
    if isinstance(forest := config.estimator, Forest):
        forest = replace(forest, n_estimators=forest.n_estimators or USUAL_TREES)
        moment = config.specification.moment
        equations = None if sample is None else moment.equations(sample)
        needs = Needs.of(shape, forest, moment.stabilize, equations, queries)
        needs = needs.beyond(rows - shape[0], shape[1], config.dask.local)
        needs.check(job.context.threads * config.dask.local, job.kept)
        job.manifest["needs"] = {key: int(count) for key, count in asdict(needs).items()}

"""What `grf run` and `grf predict` both do with a model: open it, estimate, and report."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from grf_flows.job import Job
from grf_flows.queries import IdsAreText, QueryFile
from grf_kernels.arrays import Counts
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.answers_of import answers_of
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.folder import open_model
from grf_pipeline.model.partitioned_answers import PartitionedAnswers
from grf_pipeline.publish import report
from grf_pipeline.publish.analysis import Analysis
from grf_pipeline.publish.exports import EstimateWriter, Identities, Overview
from grf_pipeline.publish.partitioned_exports import write_out_of_bag
from grf_pipeline.report.page import number
from grf_pipeline.runtime.errors import blaming

RUN_FILE = "run.json"  # in the model's folder: the id column, and the training rows dropped


def open_answers(job: Job, model: Path, custom_moment: Any) -> Answers:
    """Those of the model in a folder. While they are cached, a cluster keeps the trees it has."""

    def read() -> Answers:
        fitted = open_model(str(model), custom_moment)
        return answers_of(fitted, job.on_cluster(fitted.options["n_jobs"]))

    return job.recall(model, read)


def read_run_file(model: Path) -> dict[str, Any]:
    """A model that was saved from Python has none."""
    file = model / RUN_FILE
    return json.loads(file.read_bytes()) if file.exists() else {"id": None, "dropped": []}


def training_rows(model: Path, count: int) -> Counts:
    """The numbers of a model's training rows in their file."""
    dropped = np.array(read_run_file(model)["dropped"], int)
    return np.delete(np.arange(count + len(dropped)), dropped)


def _kind_of_estimates(model: Model, new_rows: bool) -> str:
    kind = "new rows" if new_rows else "out of bag"
    return "whole sample" if model.weighting.constant else kind


def write_estimates(
    job: Job,
    answers: Answers,
    rows: QueryFile | Identities | list[Any],
    alpha_columns: Counts | None,
) -> Path:
    """Score a file, or the training rows out of bag. α is written if its columns are numbered.

    The training `rows` of a partitioned table are identified by a layer of it.
    """

    def write(integer_ids: bool) -> EstimateWriter:
        with EstimateWriter(answers, job.folder, alpha_columns) as writer:
            if isinstance(rows, list):
                assert isinstance(answers, PartitionedAnswers)
                writer.add_counts(*write_out_of_bag(answers, rows, job.folder))
                return writer
            if isinstance(rows, Identities):
                writer.write_out_of_bag(rows)
                return writer
            for where, frame, identities in rows.batches(integer_ids):
                with blaming(where):
                    writer.write_new_rows(frame, identities)
        return writer

    try:
        writer = write(integer_ids=True)
    except IdsAreText:
        writer = write(integer_ids=False)
    writer.warn()
    estimates = job.folder / "estimates.parquet"
    job.cache[estimates] = overview = writer.overview
    job.manifest["estimates"] = {
        "kind": _kind_of_estimates(answers.model, isinstance(rows, QueryFile)),
        "rows": overview.rows,
        "parameters": answers.model.parameters,
        "status": dict(overview.status),
    }
    if isinstance(rows, QueryFile):
        job.manifest["queries"] = {
            "path": rows.source.path,
            "rows": overview.rows,
            "sha256": rows.source.fingerprint(),
            "outside_range": writer.outside,
            "unseen_levels": writer.oddities.unseen_levels,
        }
    return estimates


def open_analysis(job: Job, model: Path, custom_moment: Any, estimates: Path) -> Analysis:
    """An analysis that has no results yet, of a model and its file of estimates."""
    answers = open_answers(job, model, custom_moment)
    overview = job.recall(estimates, lambda: Overview.read(estimates, answers.model.parameters))
    return Analysis(answers, overview)


def write_report(job: Job, analysis: Analysis, data: str, new_rows: bool) -> Path:
    """Write the report on the file `data`, and give the job its headline."""
    model, name = analysis.answers.model, Path(data).name.partition("?")[0]
    sample, weighting = model.sample, model.weighting.describe()[1]
    refinement = job.manifest["refinement"] = model.predictor.describe()
    facts = {
        "data": name,
        "training rows": f"{model.rows:,}",
        **{role: ", ".join(columns.names) for role, columns in sample.roles.items()},
        "covariates": ", ".join(sample.covariates.names),
        "estimates": (kind := _kind_of_estimates(model, new_rows)),
        "seed": model.seed,
        **{key: value for key, value in weighting.items() if value is not None},
        **{
            f"refinement: {key}": number(value) if isinstance(value, float) else value
            for key, value in refinement.items()
        },
    }
    title = f"{model.estimator} ({model.moment.name}) on {name}"
    report.write_report(analysis, title, job.warnings, facts, page := job.folder / "report.html")
    count = f"Estimated {analysis.overview.rows:,} rows ({kind})."
    job.headline = [*report.headline(analysis), count]
    return page

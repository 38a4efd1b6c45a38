"""What `grf run` and `grf predict` both do with a model: open it, estimate, and report."""

from pathlib import Path
from typing import Any

import pandas as pd

from grf_flows.job import Job
from grf_flows.queries import IdsAreText, QueryFile
from grf_kernels.arrays import Counts
from grf_pipeline.inference.results import Table
from grf_pipeline.model.answers_of import answers_of
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.folder import model_from, read_stored
from grf_pipeline.model.partitioned_answers import PartitionedAnswers
from grf_pipeline.publish import report
from grf_pipeline.publish.analysis import Analysis
from grf_pipeline.publish.estimate_writer import EstimateWriter
from grf_pipeline.publish.exports import Identities, Overview, RowTables
from grf_pipeline.publish.partitioned_exports import write_out_of_bag
from grf_pipeline.report.page import number
from grf_pipeline.runtime.errors import blaming
from grf_pipeline.scoring.drift import drift_caution
from grf_pipeline.scoring.export import EXPORT, ExportScorer
from grf_pipeline.scoring.scorer import Scorer, WholeScorer

DRIFT = "tables/drift.parquet"


def open_scorer(job: Job, model: Path, custom_moment: Any = None) -> Scorer:
    """That of the model in a folder. While it is cached, a cluster keeps the trees it has."""

    def read() -> Scorer:
        if EXPORT in (state := read_stored(str(model))):
            return ExportScorer(state[EXPORT], job.on_cluster())
        fitted = model_from(state, custom_moment, str(model))
        return WholeScorer(answers_of(fitted, job.on_cluster(fitted.options["n_jobs"])))

    return job.recall(model, read)


def file_name(path: str) -> str:
    """Without a URL's query, which may be a secret."""
    return Path(path).name.partition("?")[0]


def _kind_of_estimates(scorer: Scorer, new_rows: bool) -> str:
    kind = "new rows" if new_rows else "out of bag"
    return "whole sample" if scorer.is_constant else kind


def write_estimates(
    job: Job,
    scorer: Scorer,
    rows: QueryFile | Identities | list[Any],
    alpha_columns: Counts | None,
    explain: bool,
) -> Path:
    """Score a file, or the training rows out of bag. α is written if its columns are numbered.

    The training `rows` of a partitioned table are identified by a layer of it.
    """

    def write(integer_ids: bool) -> EstimateWriter:
        with EstimateWriter(scorer, job.folder, alpha_columns, explain) as writer:
            if isinstance(rows, list):
                answers, tables = scorer.answers, RowTables.for_model(scorer.facts)
                assert isinstance(answers, PartitionedAnswers)
                writer.add_counts(*write_out_of_bag(answers, rows, tables, job.folder))
                return writer
            if isinstance(rows, Identities):
                writer.write_out_of_bag(rows)
                return writer
            for where, frame, identities in rows.batches(integer_ids):
                with blaming(where):
                    writer.write_new_rows(frame, identities)
        return writer

    if explain:
        scorer.require_explainable()
    try:
        writer = write(integer_ids=True)
    except IdsAreText:
        writer = write(integer_ids=False)
    writer.warn()
    estimates = job.folder / "estimates.parquet"
    job.cache[estimates] = overview = writer.overview
    job.manifest["estimates"] = {
        "kind": _kind_of_estimates(scorer, isinstance(rows, QueryFile)),
        "rows": overview.rows,
        "parameters": scorer.facts.parameters,
        "status": dict(overview.status),
    }
    if isinstance(rows, QueryFile):
        _note_queries(job, rows, writer)
    return estimates


def _note_queries(job: Job, file: QueryFile, writer: EstimateWriter) -> None:
    job.manifest["queries"] = {
        "path": file.source.path,
        "rows": writer.overview.rows,
        "sha256": file.source.fingerprint(),
        "outside_range": writer.outside,
        "unseen_levels": writer.oddities.unseen_levels,
    }
    if (table := writer.drift()) is not None:
        (job.folder / DRIFT).parent.mkdir()
        table.to_parquet(job.folder / DRIFT, index=False)
        if caution := drift_caution(table, "training"):
            job.context.warn(caution)


def open_analysis(job: Job, model: Path, custom_moment: Any, estimates: Path) -> Analysis:
    """An analysis of a model and its file of estimates, with no results yet but any drift."""
    scorer = open_scorer(job, model, custom_moment)
    overview = job.recall(estimates, lambda: Overview.read(estimates, scorer.facts.parameters))
    analysis = Analysis(scorer, overview)
    if (job.folder / DRIFT).exists():
        analysis.results["drift"] = Table(pd.read_parquet(job.folder / DRIFT))
    return analysis


def _settings_of(job: Job, model: Model) -> dict[str, Any]:
    refinement = job.manifest["refinement"] = model.predictor.describe()
    return {
        "seed": model.seed,
        **{key: value for key, value in model.weighting.describe()[1].items() if value is not None},
        **{
            f"refinement: {key}": number(value) if isinstance(value, float) else value
            for key, value in refinement.items()
        },
    }


def write_report(job: Job, analysis: Analysis, data: str, new_rows: bool) -> Path:
    """Write the report on the file `data`, and give the job its headline and its summary."""
    scorer, name = analysis.scorer, file_name(data)
    shown = {
        "data": name,
        "training rows": f"{scorer.facts.rows:,}",
        **{role: ", ".join(names) for role, names in scorer.facts.roles.items()},
        "covariates": ", ".join(scorer.covariates.names),
        "estimates": (kind := _kind_of_estimates(scorer, new_rows)),
        **(_settings_of(job, scorer.model) if isinstance(scorer, WholeScorer) else {}),
    }
    title = f"{scorer.facts.estimator} ({scorer.facts.moment}) on {name}"
    report.write_report(analysis, title, job.warnings, shown, page := job.folder / "report.html")
    count = f"Estimated {analysis.overview.rows:,} rows ({kind})."
    job.headline, job.summary = [*report.headline(analysis), count], analysis.summary()
    return page

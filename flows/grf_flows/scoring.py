"""The job behind `grf predict`, and the estimating stage that `grf run` shares with it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from grf_flows.config import PredictSection, read_predict_config
from grf_flows.job import Job, Stage
from grf_kernels.arrays import Counts
from grf_pipeline.disk.locations import anchor
from grf_pipeline.errors import InputError, blaming
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.estimators.build import load, model_folder
from grf_pipeline.feedback import collecting, report_progress, reporting_to, warn
from grf_pipeline.outputs.analysis import Analysis
from grf_pipeline.outputs.exports import (
    EstimateWriter,
    Identities,
    RowFiles,
    are_integers,
    check_id_name,
)
from grf_pipeline.report import run as report
from grf_pipeline.report.page import number
from grf_pipeline.tables.columns import select, spelling
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.files import Source
from grf_pipeline.tables.words import TEXT
from grf_pipeline.user_code import load_reference

RUN_FILE = "run.json"  # in the model's folder: the id column, and the training rows dropped


class _IdsAreText(Exception):
    """A later batch has ids that are not integers, as the first batch's were."""


def read_ids(table: pd.DataFrame, name: str, integers: bool = True) -> pd.Series:
    """A table's id column, as the outputs will hold it.

    Parameters
    ----------
    table : A frame from a `Source`.
    name : The column.
    integers : Whether a text file's ids may become integers, if that loses nothing.

    Examples
    --------
    >>> read_ids(Source("data/tutoring.csv", []).read(), "pupil").dtype  # doctest: +SKIP
    dtype('int64')
    """
    ids = select(table, [name])[name]
    if isinstance(ids.dtype, pd.CategoricalDtype):  # whose type would differ from batch to batch
        ids = pd.Series(np.asarray(ids), ids.index, name=name)
    if integers and table.attrs["text"] and ids.dtype == TEXT and are_integers(ids):
        return ids.astype("int64")
    return ids


@dataclass(frozen=True)
class QueryFile:
    """A file without the id column is scored all the same, and identified by `row` alone."""

    source: Source
    id_name: str | None
    integer_ids: bool = True  # whether ids read as text may become integers

    @classmethod
    def of(cls, file: PredictSection, covariates: Covariates, id_name: str | None) -> "QueryFile":
        """The file of a config's section, of which only the covariates and the id are read."""
        check_id_name(id_name)
        ids = [id_name] if id_name else []
        labels = ids + [covariates.names[column] for column in covariates.categorical]
        names = covariates.names + ids
        source = Source(file.path, names, labels, file.decimal, only_named=True, sheet=file.sheet)
        return cls(source, id_name)

    def _ids(self, table: pd.DataFrame, integers: bool) -> pd.Series | None:
        if self.id_name and spelling(self.id_name) in map(spelling, table.columns):
            return read_ids(table, self.id_name, integers)
        if self.id_name:
            name = Path(self.source.path).name
            warn(f"{name} has no id column {self.id_name!r}, so only `row` identifies its rows.")
        return None

    def batches(self, covariates: Covariates) -> Iterator[tuple[str, pd.DataFrame, Identities]]:
        """Where each batch is, for messages; its covariates; and who its rows are."""
        first, integers = 0, self.integer_ids
        # One reader for all batches, so that a whole file has one order of day and month.
        date_readers = {
            name: covariates.date_reader(column)
            for column, name in enumerate(covariates.names)
            if covariates.kinds[column] == "date"
        }
        for table in self.source.batches():
            where = f"{self.source.path}" + f", counting from after row {first:,}" * (first > 0)
            with blaming(where):
                frame, ids = select(table, covariates.names), self._ids(table, integers)
                for name, reader in date_readers.items():
                    frame[name] = reader.read(frame[name])
            if ids is not None and table.attrs["text"] and integers:
                integers = ids.dtype != TEXT
                if first and not integers:
                    raise _IdsAreText
            yield where, frame, Identities(first + np.arange(len(table)), ids)
            first += len(table)


class ScoringJob(Job):
    estimator: Estimator
    analysis: Analysis
    training: Identities
    queries: QueryFile | None = None  # None for the training rows, out of bag
    weights = False

    def _write_estimates(self) -> EstimateWriter:
        estimator, numbers = self.estimator, self.training.rows if self.weights else None
        with RowFiles(self.folder) as files:
            writer = EstimateWriter(estimator, files, numbers)
            if self.queries is None:
                writer.write(None, self.training)
                return writer
            for where, frame, who in self.queries.batches(estimator.sample_.covariates):
                with blaming(where), collecting([]):
                    queries = estimator.queries(frame)
                if first := who.rows[0]:
                    report_progress("Rows scored", first, 0)
                with reporting_to(None) if first else nullcontext():
                    writer.write(queries, who)
        return writer

    def estimate(self) -> None:
        try:
            overview = self._write_estimates().overview
        except _IdsAreText:
            assert self.queries is not None
            self.queries = replace(self.queries, integer_ids=False)
            overview = self._write_estimates().overview
        overview.warn()
        self.estimator.warn_of_errors()
        self.analysis = Analysis(self.estimator, overview)
        kind = "new rows" if self.queries else "out of bag"
        self.manifest["estimates"] = {
            "kind": "whole sample" if self.estimator.weighting_.constant else kind,
            "rows": overview.rows,
            "parameters": self.estimator.parameters_,
            "status": dict(overview.status),
        }
        if self.queries:
            self.manifest["queries"] = {
                "path": self.queries.source.path,
                "rows": overview.rows,
                "sha256": self.queries.source.fingerprint(),
                "outside_range": overview.outside,
                "unseen_levels": overview.oddities.unseen_levels,
            }

    def write_report(self, source: str) -> None:
        sample, weighting = self.estimator.sample_, self.estimator.weighting_.describe()[1]
        chosen = self.manifest["refinement"] = getattr(self.estimator, "refinement_", {})
        facts = {
            "data": (name := Path(source).name.partition("?")[0]),
            "training rows": f"{len(sample):,}",
            **{role: ", ".join(columns.names) for role, columns in sample.roles.items()},
            "covariates": ", ".join(sample.covariates.names),
            "estimates": self.manifest["estimates"]["kind"],
            "seed": self.estimator.random_state_,
            **{key: value for key, value in weighting.items() if value is not None},
            **{
                f"refinement: {key}": number(value) if isinstance(value, float) else value
                for key, value in chosen.items()
            },
        }
        title = f"{type(self.estimator).__name__} ({self.estimator.moment_.name}) on {name}"
        report.write_report(self.analysis, title, self.warnings, facts, self.folder / "report.html")

    def summary(self) -> list[str]:
        found = self.manifest["estimates"]
        return [
            *report.headline(self.analysis),
            f"Estimated {found['rows']:,} rows ({found['kind']}).",
        ]


def kept_rows(count: int, dropped: Sequence[int]) -> Counts:
    """The numbers in their file of the `count` rows that were not dropped."""
    return np.delete(np.arange(count + len(dropped)), np.array(dropped, int))


class Prediction(ScoringJob):
    kind = "prediction"

    def __init__(
        self,
        model: str,
        data: str,
        out: str,
        moment: str | None = None,
        overrides: Sequence[str] = (),
    ) -> None:
        self.config = read_predict_config(data, out, overrides)
        super().__init__(self.config.output.path, self.config.dask, self.config.output.dated)
        self.model, self.moment = anchor(model, Path()), moment
        self.weights = self.config.output.weights
        self.manifest["config"] = {"model": self.model, **asdict(self.config)}

    def stages(self) -> list[Stage]:
        return [self.read, self.estimate, self.summarise]

    def read(self) -> None:
        data = self.config.data
        with model_folder(self.model) as folder:
            self.estimator = load(folder, self.moment and load_reference(self.moment))
            run = (
                json.loads((folder / RUN_FILE).read_bytes()) if (folder / RUN_FILE).exists() else {}
            )
        sample = self.estimator.sample_
        self.training = Identities(kept_rows(len(sample), run.get("dropped", [])))
        self.queries = QueryFile.of(data, sample.covariates, data.id or run.get("id"))
        if data.id and next(self.queries.batches(sample.covariates))[2].ids is None:
            raise InputError(f"{data.path}: there is no id column {data.id!r}.")
        self.estimator.client = self.connect()

    def summarise(self) -> None:
        self.write_report(self.config.data.path)

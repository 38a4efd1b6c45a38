"""The job behind `grf predict`, and the estimating stage that `grf run` shares with it."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from grf_flows.config import read_predict_config
from grf_flows.job import Job, Stage
from grf_pipeline import exports
from grf_pipeline.analysis import Analysis
from grf_pipeline.errors import InputError, blaming
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.estimators.build import load, model_folder
from grf_pipeline.feedback import warn
from grf_pipeline.inference.diagnostics import outside_range
from grf_pipeline.report import run as report
from grf_pipeline.tables.columns import as_numbers, select, spelling
from grf_pipeline.tables.files import fingerprint, read_table
from grf_pipeline.user_code import load_reference

ID_FILE = "id_column.txt"  # in the model's folder, so that scoring carries the same id


class ScoringJob(Job):
    estimator: Estimator
    analysis: Analysis
    queries: pd.DataFrame | None = None  # None for the training rows, out of bag
    ids: pd.Series | None = None
    weights = False

    def read_queries(
        self, path: Path, covariates: list[str], id_name: str | None, decimal: str | None
    ) -> None:
        """A file without the id column is scored all the same, and identified by `row` alone."""
        labels = [id_name] if id_name else []
        table = read_table(path, covariates + labels, labels, decimal)
        self.ids = None
        with blaming(path):
            self.queries = as_numbers(select(table, covariates))
            if id_name and spelling(id_name) in map(spelling, table.columns):
                self.ids = exports.identifiers(select(table, labels)[id_name])
            elif id_name:
                warn(
                    f"{path.name} has no id column {id_name!r}, so only `row` identifies its rows."
                )
        self.manifest["queries"] = {"path": path, "rows": len(table), "sha256": fingerprint(path)}

    def estimate(self) -> None:
        self.estimates = exports.write_estimates(
            self.estimator, self.queries, self.ids, self.folder
        )
        if self.weights:
            exports.write_weights(self.estimator, self.queries, self.folder / "weights.parquet")
        kind = "new rows" if self.queries is not None else "out of bag"
        self.manifest["estimates"] = {
            "kind": "whole sample" if self.estimator.weighting_.constant else kind,
            "rows": int(self.estimates["row"].iloc[-1]) + 1,
            "parameters": self.estimator.parameters_,
            "status": self.estimates["status"].value_counts().to_dict(),
        }

    def write_report(self, source: Path) -> None:
        sample, weighting = self.estimator.sample_, self.estimator.weighting_.describe()[1]
        facts = {
            "data": source.name,
            "training rows": f"{len(sample):,}",
            **{role: ", ".join(columns.names) for role, columns in sample.roles.items()},
            "covariates": ", ".join(sample.covariates.names),
            "estimates": self.manifest["estimates"]["kind"],
            "seed": self.estimator.random_state,
            **weighting,
        }
        title = f"{type(self.estimator).__name__} ({self.estimator.moment_.name}) on {source.name}"
        report.write_report(self.analysis, title, self.warnings, facts, self.folder / "report.html")

    def summary(self) -> list[str]:
        found = self.manifest["estimates"]
        return [
            *report.headline(self.analysis),
            f"Estimated {found['rows']:,} rows ({found['kind']}).",
        ]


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
        super().__init__(self.config.output.path, self.config.dask.address)
        self.model, self.moment = Path(model).expanduser().resolve(), moment
        self.weights = self.config.output.weights
        self.manifest["config"] = {"model": self.model, **asdict(self.config)}

    def stages(self) -> list[Stage]:
        return [self.read, self.estimate, self.summarise]

    def read(self) -> None:
        data = self.config.data
        self.estimator = load(self.model, self.moment and load_reference(self.moment))
        stored = model_folder(self.model) / ID_FILE
        id_name = data.id or (stored.read_text(encoding="utf-8") if stored.is_file() else None)
        self.read_queries(data.path, self.estimator.sample_.covariates.names, id_name, data.decimal)
        if data.id and self.ids is None:
            raise InputError(f"{data.path}: there is no id column {data.id!r}.")
        self.estimator.client = self.connect()

    def summarise(self) -> None:
        self.analysis = Analysis(self.estimator, self.estimates)
        if concern := outside_range(self.estimator.outside_range(self.queries)).concern:
            warn(concern)
        self.write_report(self.config.data.path)

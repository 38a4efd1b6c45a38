"""The job behind `grf run`: read, fit, estimate and publish."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from grf_flows.config import DataSection, read_run_config
from grf_flows.job import Stage
from grf_flows.scoring import ID_FILE, ScoringJob
from grf_pipeline import exports
from grf_pipeline.analysis import Analysis
from grf_pipeline.errors import InputError, blaming
from grf_pipeline.estimators.build import from_sections
from grf_pipeline.tables.columns import select, spelling
from grf_pipeline.tables.files import fingerprint, read_table
from grf_pipeline.tables.sample import ROLES

FIT_KEYS = (
    *ROLES,
    "controls",
    "cluster",
    "sample_weight",
    "outcome_hat",
    "treatment_hat",
    "instrument_hat",
)


def _columns(value: Any) -> list[str]:
    """The column names in a config value, which may also be absent or a number."""
    return [
        name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)
    ]


def _covariates(data: DataSection, table: pd.DataFrame, text: list[str]) -> list[str]:
    """By default, the columns without a role, other than groups that are `text`."""
    roles = {
        spelling(name): key for key in (*FIT_KEYS, "id") for name in _columns(getattr(data, key))
    }
    if data.covariates is None:
        unused = (name for name in table.columns if spelling(name) not in roles)
        return [
            name
            for name in unused
            if name not in table.attrs["index"] and spelling(name) not in map(spelling, text)
        ]
    return _columns(data.covariates)


def _check_overlap(data: DataSection) -> None:
    """An outcome or treatment that explains itself would ruin the fit unnoticed."""
    for role in ("outcome", "treatment", "instrument"):
        own = set(map(spelling, _columns(getattr(data, role))))
        for key in ("covariates", "controls", *(ROLES[1:] if role == "outcome" else ())):
            if shared := own & set(map(spelling, _columns(getattr(data, key)))):
                raise InputError(f"{shared.pop()!r} is both data.{role} and data.{key}.")


class Run(ScoringJob):
    kind = "run"
    training_ids: pd.Series | None = None

    def __init__(self, config: str, overrides: Sequence[str] = ()) -> None:
        self.config = settings = read_run_config(Path(config), overrides)
        with blaming(config):
            self.estimator = from_sections(
                settings.model, settings.forest, settings.seed, settings.folder
            )
            _check_overlap(settings.data)
            settings.analysis.check(self.estimator)
        super().__init__(settings.output.path, settings.dask.address, self.estimator.n_jobs)
        self.weights = settings.output.weights

    def stages(self) -> list[Stage]:
        return [self.read, self.fit, self.estimate, self.summarise]

    def read(self) -> None:
        data, predict = self.config.data, self.config.predict
        named = {key: _columns(getattr(data, key)) for key in (*FIT_KEYS, "id", "covariates")}
        wanted, labels = (
            [n for names in named.values() for n in names],
            named["id"] + named["cluster"],
        )
        table = read_table(data.path, wanted, labels, data.decimal)
        with blaming(data.path):
            self.arguments = {
                key: select(table, named[key]) if named[key] else getattr(data, key)
                for key in FIT_KEYS
                if key == "outcome" or getattr(data, key) != []
            }
            self.columns = self.config.analysis.columns(table)
            text = list(self.columns["by"].select_dtypes(exclude="number"))
            data.covariates = _covariates(data, table, text)
            self.covariates = select(table, data.covariates)
            select(self.covariates, self.config.analysis.names("along"))
            if data.id:
                self.ids = self.training_ids = exports.identifiers(
                    select(table, [data.id])[data.id]
                )
        self.manifest["data"] = {"rows": len(table), "sha256": fingerprint(data.path)}
        if predict:
            needed = (
                [] if getattr(self.estimator, "weighting", "") == "uniform" else data.covariates
            )
            self.read_queries(predict.path, needed, data.id, predict.decimal or data.decimal)

    def fit(self) -> None:
        self.estimator.client = self.connect()
        with blaming(self.config.data.path):
            self.estimator.fit(self.covariates, self.arguments.pop("outcome"), **self.arguments)
        del self.covariates, self.arguments
        (self.folder / "model").mkdir()
        self.estimator.write(self.folder / "model")
        if self.config.data.id:
            (self.folder / "model" / ID_FILE).write_text(self.config.data.id, encoding="utf-8")
        resolved = asdict(self.config)
        resolved["model"] = (
            {"weighting": "forest"} | resolved["model"] | self.estimator.moment_.options()
        )
        section, chosen = self.estimator.weighting_.describe()
        resolved[section] |= chosen
        self.manifest["config"] = resolved

    def summarise(self) -> None:
        self.analysis = Analysis(self.estimator, self.estimates)
        self.analysis.run(self.config.analysis, self.columns, self.queries)
        self.analysis.write(self.folder, self.training_ids)
        self.write_report(self.config.data.path)

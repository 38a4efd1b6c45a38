"""The job behind `grf run`: read, fit, estimate and publish."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from grf_flows.config import DataSection, read_run_config
from grf_flows.job import Stage
from grf_flows.scoring import RUN_FILE, QueryFile, ScoringJob, kept_rows, read_ids
from grf_pipeline.backends.base import count_threads
from grf_pipeline.disk import storage
from grf_pipeline.disk.checkpoints import resuming
from grf_pipeline.disk.locations import is_url
from grf_pipeline.disk.needs import Needs, require_memory
from grf_pipeline.errors import InputError, blaming, suggest
from grf_pipeline.estimators.build import from_sections
from grf_pipeline.estimators.effect_forest import EffectForest
from grf_pipeline.estimators.forest import Forest
from grf_pipeline.feedback import announce, warn
from grf_pipeline.outputs.analysis import COLUMN_KEYS
from grf_pipeline.outputs.exports import Identities, check_id_name
from grf_pipeline.tables.columns import (
    blank_labels,
    column_names,
    find_column,
    finite_columns,
    select,
    spelling,
)
from grf_pipeline.tables.files import Source
from grf_pipeline.tables.identifiers import default_covariates
from grf_pipeline.tables.restatement import refuse_restatements
from grf_pipeline.tables.sample import ROLES, Sample
from grf_pipeline.tables.words import to_text

FIT_KEYS = (
    *ROLES,
    "controls",
    "cluster",
    "sample_weight",
    "outcome_hat",
    "treatment_hat",
    "instrument_hat",
)


def _argument(table: pd.DataFrame, key: str, value: Any) -> Any:
    """A key of [data] as `fit` takes it: with columns in place of their names."""
    if isinstance(value, dict):
        chances = finite_columns(select(table, list(dict.fromkeys(column_names(value)))), key)
        columns = pd.DataFrame(chances.values, table.index, chances.names)
        return {arm: columns[own] if isinstance(own, str) else own for arm, own in value.items()}
    return select(table, names) if (names := column_names(value)) else value


def _check_overlap(data: DataSection) -> None:
    """An outcome or treatment that explains itself would ruin the fit unnoticed."""
    for role in ("outcome", "treatment", "instrument"):
        own = set(map(spelling, column_names(getattr(data, role))))
        for key in ("covariates", "controls", *(ROLES[1:] if role == "outcome" else ())):
            if shared := own & set(map(spelling, column_names(getattr(data, key)))):
                raise InputError(f"{shared.pop()!r} is both data.{role} and data.{key}.")


def _blank_rows(table: pd.DataFrame, named: dict[str, list[str]]) -> list[int]:
    """Those that lack a role, a weight or a cluster."""
    names = dict.fromkeys(name for key in (*ROLES, "sample_weight") for name in named[key])
    blank = [
        column.isna() if column.dtype.kind in "biufmM" else to_text(column).isna()
        for _, column in select(table, list(names)).items()
    ]
    blank += [blank_labels(column) for _, column in select(table, named["cluster"]).items()]
    return np.flatnonzero(np.any(blank, axis=0)).tolist()


class Run(ScoringJob):
    kind = "run"

    def __init__(self, config: str, overrides: Sequence[str] = ()) -> None:
        self.config = settings = read_run_config(Path(config), overrides)
        with blaming(config):
            self.estimator = from_sections(
                settings.model, settings.forest, settings.seed, settings.folder
            )
            _check_overlap(settings.data)
            check_id_name(settings.data.id)
            settings.analysis.check(self.estimator)
        super().__init__(settings.output.path, settings.dask, settings.output.dated)
        self.weights = settings.output.weights

    def stages(self) -> list[Stage]:
        return [self.read, self.fit, self.estimate, self.summarise]

    def _source(self, named: dict[str, list[str]]) -> Source:
        data = self.config.data
        wanted = [name for names in named.values() for name in names]
        wanted += [name for key in COLUMN_KEYS for name in self.config.analysis.names(key)]
        labels = named["id"] + named["cluster"] + named["categorical"]
        source = Source(data.path, wanted, labels, data.decimal, bool(data.covariates), data.sheet)
        if not data.covariates:
            remedy = "Fit on a sample, and score the rest with grf predict."
            require_memory(source.stored_bytes(), f"Reading {data.path}", remedy)
        return source

    def _choose_covariates(
        self, table: pd.DataFrame, named: dict[str, list[str]]
    ) -> dict[str, str]:
        """Settle data.covariates, and return the columns that the default leaves out, with why."""
        data = self.config.data
        self.unchosen = data.covariates is None
        if not self.unchosen:
            data.covariates = named["covariates"]
            return {}
        roles = [find_column(table, name) for key in (*FIT_KEYS, "id") for name in named[key]]
        meant = set(map(spelling, named["categorical"] + self.config.analysis.names("along")))
        keep = [name for name in table if spelling(name) in meant] if meant else []
        data.covariates, left_out = default_covariates(table, roles, keep)
        if left_out:
            listed = ", ".join(f"{name!r} ({reason})" for name, reason in left_out.items())
            message = f"Left out of the covariates: {listed}. To choose, set data.covariates."
            if not data.covariates and isinstance(self.estimator, Forest):
                raise InputError(f"No covariate remains. {message}")
            warn(message)
        return left_out

    def read(self) -> None:
        data = self.config.data
        keys = (*FIT_KEYS, "id", "covariates", "categorical")
        named = {key: column_names(getattr(data, key)) for key in keys}
        source = self._source(named)
        table = source.read()
        with blaming(data.path):
            left_out = self._choose_covariates(table, named)  # before a dropped row leaves a gap
            self.dropped = _blank_rows(table, named) if data.drop_blank else []
            if self.dropped:
                warn(
                    f"Dropped {len(self.dropped):,} row(s) with a blank outcome, other role, "
                    "cluster or weight."
                )
                table = table.drop(index=self.dropped).reset_index(drop=True)
            self.arguments = {
                key: _argument(table, key, getattr(data, key))
                for key in FIT_KEYS
                if key == "outcome" or getattr(data, key) != []
            }
            self.columns = self.config.analysis.columns(table)
            self.covariates = select(table, column_names(data.covariates))
            select(self.covariates, self.config.analysis.names("along"))
            self._mark_categories(named["categorical"])
            ids = read_ids(table, data.id) if data.id else None
        data.sheet = data.sheet or table.attrs["sheet"]
        self.training = Identities(kept_rows(len(table), self.dropped), ids)
        self.manifest["data"] = {
            "rows": len(table),
            "dropped_rows": len(self.dropped),
            "left_out": left_out,
            "sha256": source.fingerprint(),
        }

    def _mark_categories(self, names: list[str]) -> None:
        frames = [self.covariates, self.arguments.get("controls")]
        owners = {spelling(name): (own, name) for own in frames if own is not None for name in own}
        for name in names:
            if spelling(name) not in owners:
                raise InputError(
                    f"data.categorical: {name!r} is no covariate. {suggest(name, owners)}"
                )
            frame, own = owners[spelling(name)]
            frame[own] = frame[own].astype("category")

    def _check_queries(self, sample: Sample) -> int:
        """Read them through once, so that a bad cell is found before any tree grows.

        Returns the rows of the largest batch.
        """
        largest = 0
        if predict := self.config.predict:
            predict = replace(predict, decimal=predict.decimal or self.config.data.decimal)
            self.queries = QueryFile.of(predict, sample.covariates, self.config.data.id)
            for where, frame, _ in replace(self.queries, integer_ids=False).batches(
                sample.covariates
            ):
                largest = max(largest, len(frame))
                with blaming(where):
                    sample.covariates.match(frame)
        return largest

    def _check_needs(
        self, shape: tuple[int, int], sample: Sample | None = None, queries: int = 0
    ) -> None:
        if isinstance(forest := self.estimator, Forest):
            moment = forest.make_moment()
            equations = None if sample is None else moment.equations(sample)
            needs = Needs.of(shape, forest, moment.stabilize, equations, queries)
            needs.check(count_threads(forest.n_jobs) * self.dask.local, self.kept)
            self.manifest["needs"] = {key: int(count) for key, count in asdict(needs).items()}

    def fit(self) -> None:
        estimator, path = self.estimator, self.config.data.path
        self._check_needs(shape := self.covariates.shape)
        with blaming(path):
            sample = estimator.arrange(self.covariates, self.arguments)
            if self.unchosen:
                refuse_restatements(sample, unchosen=True)
        del self.covariates, self.arguments
        self._check_needs(shape, sample, self._check_queries(sample))
        estimator.client = self.connect(estimator.n_jobs)
        earlier = None if is_url(self.output) else Path(self.output, "model")
        self.checkpoints = self.resources.enter_context(resuming(self.kept, earlier))
        if needs := self.manifest.get("needs"):
            announce(str(Needs(**needs)))
        with blaming(path):
            estimator.fit_sample(sample)
            if isinstance(estimator, EffectForest):
                estimator.require_overlap()
        self._start_saving()
        covariates = sample.covariates
        self.manifest["data"]["kinds"] = dict(zip(covariates.names, covariates.kinds, strict=True))
        resolved = asdict(self.config)
        resolved["model"] = (
            {"weighting": "forest"} | resolved["model"] | estimator.moment_.options()
        )
        if estimator.baseline_ is not None:
            resolved["model"]["baseline"] = estimator.baseline_
        section, chosen = estimator.weighting_.describe()
        resolved[section] |= chosen
        self.manifest["config"] = resolved

    def _start_saving(self) -> None:
        """In the background, or a cluster would stand idle while the client writes."""
        (folder := self.folder / "model").mkdir()
        run = {"id": self.config.data.id, "dropped": self.dropped}
        (folder / RUN_FILE).write_text(json.dumps(run), encoding="utf-8")
        state = self.estimator.state() | {"checkpoints": dict(self.checkpoints.in_use)}
        pool = self.resources.enter_context(ThreadPoolExecutor(1))
        self._saving = pool.submit(storage.write_state, folder, state, link=True)

    def summarise(self) -> None:
        self.analysis.run(self.config.analysis, self.columns, self.queries is None)
        self.analysis.write(self.folder, self.training)
        self.write_report(self.config.data.path)
        self._saving.result()
        self.manifest["checkpoints"] = {
            "reused": self.checkpoints.reused,
            "computed": self.checkpoints.computed,
        }

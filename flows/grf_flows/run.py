"""The job behind `grf run`: read, fit, estimate and publish."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd

from grf_flows.config import DataSection, read_run_config
from grf_flows.job import Stage
from grf_flows.scoring import RUN_FILE, QueryFile, ScoringJob, kept_rows
from grf_pipeline.backends.base import count_threads
from grf_pipeline.disk import storage
from grf_pipeline.disk.checkpoints import resuming
from grf_pipeline.disk.locations import is_url
from grf_pipeline.disk.needs import Needs, require_memory
from grf_pipeline.errors import InputError, blaming, suggest
from grf_pipeline.estimators.build import from_sections
from grf_pipeline.estimators.forest import Forest
from grf_pipeline.feedback import announce, warn
from grf_pipeline.outputs.analysis import COLUMN_KEYS
from grf_pipeline.outputs.exports import Identities, are_integers, check_id_name
from grf_pipeline.tables.columns import column_names, find_column, select, spelling
from grf_pipeline.tables.files import Source, fingerprint, stored_bytes
from grf_pipeline.tables.kinds import to_text
from grf_pipeline.tables.sample import ROLES, Sample

FIT_KEYS = (
    *ROLES,
    "controls",
    "cluster",
    "sample_weight",
    "outcome_hat",
    "treatment_hat",
    "instrument_hat",
)


def _covariates(data: DataSection, table: pd.DataFrame) -> list[str]:
    """By default, the columns without a role."""
    if data.covariates is not None:
        return column_names(data.covariates)
    named = (name for key in (*FIT_KEYS, "id") for name in column_names(getattr(data, key)))
    used = {*(find_column(table, name) for name in named), *table.attrs["index"]}
    return [name for name in table if name not in used]


def _check_overlap(data: DataSection) -> None:
    """An outcome or treatment that explains itself would ruin the fit unnoticed."""
    for role in ("outcome", "treatment", "instrument"):
        own = set(map(spelling, column_names(getattr(data, role))))
        for key in ("covariates", "controls", *(ROLES[1:] if role == "outcome" else ())):
            if shared := own & set(map(spelling, column_names(getattr(data, key)))):
                raise InputError(f"{shared.pop()!r} is both data.{role} and data.{key}.")


def _blank_rows(table: pd.DataFrame, names: list[str]) -> list[int]:
    blank = [
        column.isna() if column.dtype.kind in "biuf" else to_text(column).isna()
        for _, column in select(table, names).items()
    ]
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

    def _read_table(self, named: dict[str, list[str]]) -> pd.DataFrame:
        data = self.config.data
        remedy = "Fit on a sample, and score the rest with grf predict."
        if not data.covariates:
            require_memory(stored_bytes(data.path), f"Reading {data.path}", remedy)
        wanted = [name for names in named.values() for name in names]
        wanted += [name for key in COLUMN_KEYS for name in self.config.analysis.names(key)]
        labels = named["id"] + named["cluster"] + named["categorical"]
        table = Source(data.path, wanted, labels, data.decimal, bool(data.covariates)).read()
        self.dropped: list[int] = []
        if data.drop_blank:
            with blaming(data.path):
                self.dropped = _blank_rows(table, [name for key in ROLES for name in named[key]])
        if self.dropped:
            warn(f"Dropped {len(self.dropped):,} row(s) with a blank outcome or other role.")
            table = table.drop(index=self.dropped).reset_index(drop=True)
        return table

    def read(self) -> None:
        data = self.config.data
        keys = (*FIT_KEYS, "id", "covariates", "categorical")
        named = {key: column_names(getattr(data, key)) for key in keys}
        table = self._read_table(named)
        with blaming(data.path):
            self.arguments = {
                key: select(table, named[key]) if named[key] else getattr(data, key)
                for key in FIT_KEYS
                if key == "outcome" or getattr(data, key) != []
            }
            self.columns = self.config.analysis.columns(table)
            data.covariates = _covariates(data, table)
            self.covariates = select(table, data.covariates)
            select(self.covariates, self.config.analysis.names("along"))
            self._mark_categories(named["categorical"])
            ids = select(table, [data.id])[data.id] if data.id else None
        if ids is not None and table.attrs["text"] and are_integers(ids):
            ids = ids.astype("int64")
        self.training = Identities(kept_rows(len(table), self.dropped), ids)
        self.manifest["data"] = {
            "rows": len(table),
            "dropped_rows": len(self.dropped),
            "sha256": fingerprint(data.path),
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

    def _check_queries(self, sample: Sample) -> None:
        """Read them through once, so that a bad cell is found before any tree grows."""
        if predict := self.config.predict:
            decimal = predict.decimal or self.config.data.decimal
            self.queries = QueryFile.of(
                predict.path, sample.covariates, self.config.data.id, decimal
            )
            for where, frame, _ in replace(self.queries, integer_ids=False).batches(
                sample.covariates
            ):
                with blaming(where):
                    sample.covariates.match(frame)

    def _check_needs(self) -> None:
        if isinstance(forest := self.estimator, Forest):
            needs = Needs.of(self.covariates.shape, forest, forest.make_moment().stabilize)
            needs.check(count_threads(forest.n_jobs) * self.dask.local, self.kept)
            self.manifest["needs"] = {key: int(count) for key, count in asdict(needs).items()}

    def fit(self) -> None:
        estimator, path = self.estimator, self.config.data.path
        self._check_needs()
        with blaming(path):
            sample = estimator.arrange(self.covariates, self.arguments)
        del self.covariates, self.arguments
        self._check_queries(sample)
        estimator.client = self.connect(estimator.n_jobs)
        earlier = None if is_url(self.output) else Path(self.output, "model")
        self.checkpoints = self.resources.enter_context(resuming(self.kept, earlier))
        if needs := self.manifest.get("needs"):
            announce(str(Needs(**needs)))
        with blaming(path):
            estimator.fit_sample(sample)
        self._start_saving()
        covariates = sample.covariates
        self.manifest["data"]["kinds"] = dict(zip(covariates.names, covariates.kinds, strict=True))
        resolved = asdict(self.config)
        resolved["model"] = (
            {"weighting": "forest"} | resolved["model"] | estimator.moment_.options()
        )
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

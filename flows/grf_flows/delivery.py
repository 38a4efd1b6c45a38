"""From a finished file of estimates to what the warehouse gets: actions, kept columns and shape."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from grf_flows.config import OutputSection, PredictSection, RunConfig
from grf_flows.job import Job
from grf_flows.queries import as_written
from grf_flows.stored_run import StoredRun
from grf_kernels.arrays import Counts, Floats
from grf_pipeline.inference.policy import Policy
from grf_pipeline.inference.results import Estimates, Table
from grf_pipeline.inference.training_rows import by_arm
from grf_pipeline.publish import reshaping
from grf_pipeline.publish.analysis import Analysis, Decisions
from grf_pipeline.publish.exports import RESERVED
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.errors import InputError, blaming
from grf_pipeline.scoring import allocation
from grf_pipeline.scoring.scorer import Scorer
from grf_pipeline.tables.columns import column_names, finite_columns, normalised_name, select

BY_ROW = "estimates", "actions", "contributions", "diagnostics", "labels"  # files' names


def costs_in(table: pd.DataFrame, cost: Any, arms: list[str]) -> Floats:
    """(rows, arms), from a config's `cost`."""
    return allocation.read_costs(
        [
            select(table, [own])
            if isinstance(own, str)
            else pd.DataFrame({"cost": own}, table.index)
            for own in by_arm(cost, arms)
        ]
    )


def _write_policy(policy: Policy, folder: Path, warn: Warn) -> None:
    text = json.dumps(policy.to_dict(), indent=2, ensure_ascii=False)
    (folder / "policy.json").write_text(text + "\n", encoding="utf-8")
    try:
        (folder / "policy.sql").write_text(policy.to_sql() + "\n", encoding="utf-8")
    except InputError as error:
        warn(Caution("analysis_left_out", f"Left out: policy.sql. {error}"))


@dataclass(frozen=True)
class Delivery:
    """Of the estimates for the rows of a `file`."""

    file: PredictSection
    output: OutputSection
    decisions: Decisions
    id: str | None
    keep: list[str]
    inherited: bool = False  # whether `keep` is the run's, and so may be absent from this file

    @classmethod
    def of(cls, config: RunConfig) -> "Delivery":
        data = config.data
        return cls(config.estimated, config.output, config.analysis, data.id, data.names("keep"))

    @property
    def _copied(self) -> list[str]:
        names = {normalised_name(name): name for name in [*self.keep, *self.output.partition_names]}
        names.pop(normalised_name(self.id or ""), None)
        return list(names.values())

    @property
    def _cost_names(self) -> list[str]:
        return [] if self.decisions.budget is None else column_names(self.decisions.cost)

    def _read(self, warn: Warn) -> pd.DataFrame:
        if not (names := list(dict.fromkeys(self._copied + self._cost_names))):
            return pd.DataFrame()
        table = self.file.source(names, warn=warn).read()
        if self.inherited:
            needed = map(normalised_name, [*table, *self._cost_names, *self.output.partition_names])
            present = set(needed)
            for name in [name for name in names if normalised_name(name) not in present]:
                warn(Caution("missing_column", f"There is no column {name!r} to keep."))
                names.remove(name)
        with blaming(self.file.where):
            columns = select(table, names)
            finite_columns(columns[list(dict.fromkeys(self._cost_names))], "cost")
            for name in self.output.partition_names:
                reshaping.require_few_values(select(table, [name])[name])
        columns = columns.apply(as_written) if table.attrs["text"] and names else columns
        columns.attrs = table.attrs
        return columns

    def columns(self, job: Job) -> pd.DataFrame:
        """Those that are copied or give costs, checked. The first call reads them."""
        for name in self.output.partition_names:
            if name in RESERVED or normalised_name(name) == normalised_name(self.id or ""):
                raise InputError(f"output.partition_by = {name!r} is a column that outputs use.")
        if self.decisions.budget is not None and self.id in ("action", "effect", "cost"):
            raise InputError(f"The id column may not be called {self.id!r}, which actions use.")
        return job.recall("delivered columns", lambda: self._read(job.context.warn))

    def check(self, job: Job, scorer: Scorer) -> None:
        """Refuse what would fail only after all the rows were scored."""
        columns = self.columns(job)
        if sheet := columns.attrs.get("sheet"):  # the one of several that has these columns
            rows = self.file.source(scorer.covariates.names, warn=job.context.warn).read()
            if rows.attrs["sheet"] != sheet:
                raise InputError(
                    f"{self.file.path}: the covariates are on the sheet {rows.attrs['sheet']!r}, "
                    f"but {list(columns)} on {sheet!r}. Put them on one sheet."
                )
        if self.decisions.budget is not None:
            self._costs(columns, scorer)

    def _costs(self, columns: pd.DataFrame, scorer: Scorer) -> Floats:
        cost, arms = self.decisions.cost, scorer.arms
        with blaming(self.file.where):
            return costs_in(columns, 1.0 if cost is None else cost, arms)

    def _effects(self, path: Path, scorer: Scorer) -> tuple[pd.DataFrame, Floats]:
        """The rows' numbers and ids, and their usable effects."""
        width, identities, effects = len(scorer.facts.parameters), [], []
        for table in reshaping.row_groups(path):
            lines = table.to_pandas()
            identities.append(lines.iloc[::width, : lines.columns.get_loc("parameter")])
            usable = lines["estimate"].where(lines["status"] != "no_overlap").to_numpy()
            effects.append(usable.reshape(-1, width)[:, scorer.facts.effects])
        return pd.concat(identities, ignore_index=True), np.vstack(effects)

    def allocate(self, job: Job, analysis: Analysis, estimates: Path) -> None:
        """If there is a budget, write the actions, and add their results to the analysis."""
        scorer, budget = analysis.scorer, self.decisions.budget
        if budget is None:
            return
        identities, effects = self._effects(estimates, scorer)
        columns = self.columns(job).reindex(identities["row"]).reset_index(drop=True)
        costs = self._costs(columns, scorer)
        chosen, names = (
            allocation.choose_actions(effects, costs, budget),
            scorer.facts.actions or [],
        )
        actions = allocation.actions_table(effects, costs, chosen, names)
        pd.concat([identities, actions], axis=1).to_parquet(
            job.folder / "actions.parquet", index=False
        )
        totals = actions.assign(rows=1).groupby("action")[["rows", "cost", "effect"]].sum()
        totals = totals.reindex(names, fill_value=0).rename(columns={"effect": "sum_of_estimates"})
        analysis.results["actions"] = Table(totals.reset_index())
        analysis.attempt("expected gain", _expected_gain, scorer, effects, chosen)

    def store(self, job: Job, analysis: Analysis, model: Path) -> None:
        """A run's policy and budget: for the warehouse, and for `grf evaluate`."""
        run, budget = StoredRun.read(model), self.decisions.budget
        if policy := analysis.results.get("policy"):
            _write_policy(policy, job.folder, job.context.warn)
            run.policy = policy.to_dict()
        run.budget_per_row = None if budget is None else budget / analysis.overview.rows
        run.write(model)

    def reshape(self, job: Job, parameters: list[str], also: tuple[str, ...] = ()) -> None:
        """The last step. `also` names further files about the same rows."""
        columns = self.columns(job)
        if copied := [name for name in self._copied if name in columns]:
            add = reshaping.with_columns(columns[copied])
            for path in (job.folder / f"{name}.parquet" for name in (*BY_ROW, *also)):
                if path.exists():
                    reshaping.rewrite(path, add)
        estimates = job.folder / "estimates.parquet"
        if self.output.wide:
            reshaping.rewrite(estimates, reshaping.widened(parameters))
        for name in self.output.partition_names:
            try:
                reshaping.partition(estimates, name)
            except pa.ArrowException as error:
                raise InputError(f"output.partition_by = {name!r}: {error}") from error


def _expected_gain(scorer: Scorer, effects: Floats, chosen: Counts) -> Estimates:
    gain = allocation.expected_gain(scorer.gain_curves, effects, chosen)
    return Estimates.of([gain.row("expected_gain", "all actions")])

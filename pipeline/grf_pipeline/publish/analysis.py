"""The analyses of one run: which to make, and their results."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from grf_pipeline.inference.quantile_effects import QUARTILES
from grf_pipeline.inference.results import COLUMNS, GROUP_COLUMNS, Estimates, Table
from grf_pipeline.inference.sensitivity import USUAL_SHARE
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.effect_answers import EffectAnswers
from grf_pipeline.model.forest_answers import ForestAnswers
from grf_pipeline.model.forest_specification import ForestSpecification
from grf_pipeline.model.further_analyses import (
    find_dose_response,
    find_quantile_effects,
    find_sensitivity,
)
from grf_pipeline.model.partitioned_effect_answers import PartitionedEffectAnswers
from grf_pipeline.model.specification import Specification
from grf_pipeline.publish.exports import Identities, Overview, RowFiles, scores_table
from grf_pipeline.publish.manuscript import write_tables
from grf_pipeline.publish.partitioned_exports import write_scores
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.errors import InputError, field_names
from grf_pipeline.scoring.drivers import find_drivers
from grf_pipeline.scoring.scorer import Scorer, WholeScorer
from grf_pipeline.strategies.scores.intervals import Estimate, SummaryRow
from grf_pipeline.tables.columns import (
    as_numbers,
    column_names,
    finite_columns,
    normalised_name,
    select,
)
from grf_pipeline.tables.features import as_terms
from grf_pipeline.weightings.base import Queries

TABLES = (
    "importance",
    "refit importance",
    "along",
    "gain",
    "balance",
    "checks",
    "tuning",
    "event study",
    "binned outcome",
    "dose response",
    "drivers",
    "actions",
    "previous run",
    "previous drift",
)
COLUMN_KEYS = ("by", "projection", "priority", "cost")


Cost = Annotated[float, Field(allow_inf_nan=False)] | str  # or a column
Share = Annotated[float, Field(gt=0, lt=1)]


@dataclass(kw_only=True)
class SensitivitySettings:
    outcome_share: Share = USUAL_SHARE
    treatment_share: Share = USUAL_SHARE
    yardsticks: str | list[str] | None = None


@dataclass(kw_only=True)
class Decisions:
    cost: Cost | Annotated[dict[str, Cost], Field(min_length=1)] | None = None  # or by arm
    budget: Annotated[float, Field(ge=0)] | None = None  # for all the rows that are estimated


@dataclass(kw_only=True)
class AnalysisSettings(Decisions):
    """Names are columns of the training data."""

    averages: bool = True  # false spares a run that only scores new rows its out-of-bag pass
    by: str | list[str] | None = None
    projection: str | list[str] | None = None
    priority: str | Annotated[list[str], Field(min_length=1, max_length=2)] | None = None
    along: str | None = None  # by default, the most important covariate
    heterogeneity: bool = False
    groups: Annotated[int, Field(ge=2, le=100)] = 4
    policy_depth: Literal[1, 2] | None = None
    explain: bool = True
    refit_importance: bool = False
    quantile_effects: bool | Annotated[list[Share], Field(min_length=1)] = False
    dose_response: bool | Annotated[list[float], Field(min_length=1)] = False
    sensitivity: bool | SensitivitySettings = False

    def names(self, key: str) -> list[str]:
        """A budget alone needs its costs only for the rows that are estimated."""
        if (
            key == "cost"
            and self.budget is not None
            and not (self.heterogeneity or self.policy_depth)
        ):
            return []
        return list(dict.fromkeys(column_names(getattr(self, key))))

    def costs(self, columns: Any) -> Any:
        """`cost`, with any of these `columns` in place of their names."""

        def own(cost: Any) -> Any:
            return columns[[cost]] if isinstance(cost, str) and hasattr(columns, "loc") else cost

        if isinstance(self.cost, dict):
            return {arm: own(cost) for arm, cost in self.cost.items()}
        return own(self.cost)

    def check(self, specification: Specification) -> None:
        """Refuse analyses that such a model cannot give."""
        forest = isinstance(specification, ForestSpecification)
        for key in field_names(AnalysisSettings):
            if key in ("averages", "along", "explain") or getattr(self, key) == getattr(
                AnalysisSettings, key
            ):
                continue
            if key == "refit_importance" and not forest:
                raise InputError(f"analysis.{key} needs a forest. Remove it.")
            if key != "refit_importance" and not (forest and specification.moment.strategy):
                kind = "a causal, multi-arm or instrumental forest"
                raise InputError(f"analysis.{key} needs {kind}. Remove it.")

    def by_name(self) -> dict[str, Any]:
        """`columns` for a partitioned table, which finds them itself."""
        return {key: self.names(key) for key in COLUMN_KEYS} | {
            "by": {name: name for name in self.names("by")}
        }

    def columns(
        self, table: pd.DataFrame, warn: Warn, categorical: Collection[str] = ()
    ) -> dict[str, pd.DataFrame]:
        """The columns that the analyses name, checked. Some covariates are `categorical`."""
        columns = {key: select(table, self.names(key)) for key in COLUMN_KEYS}
        finite_columns(columns["cost"], "cost")
        for name in columns["by"]:
            try:
                columns["by"][name] = as_numbers(columns["by"][[name]])[name]
            except InputError:
                columns["by"][name] = columns["by"][name].replace("", None)
        as_terms(terms := columns["projection"], warn)
        labels = set(map(normalised_name, categorical))
        terms = terms.astype(
            {name: "category" for name in terms if normalised_name(name) in labels}
        )
        return columns | {"projection": terms, "priority": as_numbers(columns["priority"])}


@dataclass
class Analysis:
    """Results by name. One that these data cannot support is left out, with a warning."""

    scorer: Scorer
    overview: Overview
    results: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # of each headline, in words

    @property
    def answers(self) -> Answers:
        return self.scorer.answers

    @property
    def estimates(self) -> pd.DataFrame:
        """Rows of estimates.parquet: all of them, or an even sample if there are very many."""
        return self.overview.sample

    def attempt(self, name: str, make: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            self.results[name] = make(*args, **kwargs)
        except InputError as error:
            self.scorer.context.warn(Caution("analysis_left_out", f"Left out: {name}. {error}"))

    def run(
        self, settings: AnalysisSettings, columns: dict[str, pd.DataFrame], out_of_bag: bool
    ) -> None:
        answers, along = self.answers, settings.along
        names = answers.sample.covariates.names
        if answers.model.weighting.constant:
            self.results["coefficients"] = self._coefficients()
        if isinstance(answers, EffectAnswers):
            self._of_effects(answers, settings, columns)
        if isinstance(answers, ForestAnswers):
            if settings.averages and answers.has_averages:
                self.attempt("parameter averages", answers.average_parameters)
            is_mean = answers.model.moment.name == "mean"
            if is_mean and not answers.predictor.saw_every_outcome and out_of_bag:
                self.attempt("calibration", answers.calibration_test)
            self.results["importance"] = importance = answers.importance()
            along = along or names[importance.table["importance"].argmax()]
            if answers.predictor.trials:
                self.results["tuning"] = Table(pd.DataFrame(answers.predictor.trials))
            if settings.refit_importance:
                self.attempt("refit importance", answers.importance, "refit")
        if along or len(names) == 1:
            self.attempt("along", answers.along, along or names[0])
        self.attempt("checks", answers.diagnose)

    def _of_effects(
        self, forest: EffectAnswers, settings: AnalysisSettings, columns: dict[str, pd.DataFrame]
    ) -> None:
        if settings.averages:
            self.attempt("averages", _averages, forest)
        if "averages" in self.results:
            self.left_out = forest.left_out()
            self.results |= forest.own_results()
            if forest.without_estimates.contrasts[0].arms:
                if forest.strategy.has_levels:
                    self.attempt("levels", forest.outcome_levels, None)
                self.attempt("balance", lambda: forest.balance)
            cheap = settings.heterogeneity or not forest.predictor.saw_every_outcome
            if forest.strategy.calibrates and cheap:
                self.attempt("calibration", forest.calibration_test)
        for name in columns["by"]:
            self.attempt(f"by {name}", forest.average_effect, by=columns["by"][name])
        if settings.projection:
            project, terms = forest.summaries.best_linear_projection, columns["projection"]
            self.attempt("projection", project, terms, "all", None)
        if settings.priority:
            self.attempt("priority", forest.rank_average_effect, columns["priority"])
        assert isinstance(self.scorer, WholeScorer)
        if settings.explain and (drivers := find_drivers(self.scorer)):
            self.results["drivers"] = drivers
        cost = settings.costs(columns["cost"]) if settings.names("cost") else settings.cost
        if settings.heterogeneity:
            self.attempt("heterogeneity", forest.rank_average_effect)
            self.attempt("groups", forest.effect_groups, settings.groups)
            self.attempt("gain", forest.gain_curve, cost if settings.cost else 1.0)
        if settings.policy_depth:
            cost = cost if settings.cost else 0.0
            self.attempt("policy", forest.policy_tree, settings.policy_depth, cost)
        self._with_own_nuisances(forest, settings)

    def _with_own_nuisances(self, forest: EffectAnswers, settings: AnalysisSettings) -> None:
        """Each key is true for its defaults."""
        if levels := settings.quantile_effects:
            quantiles = QUARTILES if levels is True else levels
            self.attempt("quantile effects", find_quantile_effects, forest, quantiles)
        if doses := settings.dose_response:
            self.attempt(
                "dose response", find_dose_response, forest, None if doses is True else doses
            )
        if asked := settings.sensitivity:
            asked = SensitivitySettings() if asked is True else asked
            shares = asked.outcome_share, asked.treatment_share
            self.attempt("sensitivity", find_sensitivity, forest, shares, asked.yardsticks)

    def _coefficients(self) -> Estimates:
        rows = []
        for first in self.estimates[self.estimates["row"] == 0].itertuples():
            wald = Estimate(first.estimate, first.std_error).row("coefficient", first.parameter)
            p_value = np.nan if first.status == "weak_instrument" else wald.p_value
            rows.append(wald._replace(ci_low=first.ci_low, ci_high=first.ci_high, p_value=p_value))
        anywhere = Queries(rows=np.zeros(1, np.int64))
        tests = self.answers.model.solve(anywhere, self.answers.context, errors=True).diagnostics
        for name, p in (("first_stage_f", [np.nan]), ("j_statistic", tests.get("j_p_value"))):
            if name in tests and p is not None:
                rows.append(SummaryRow(name, "", tests[name][0], np.nan, np.nan, np.nan, p[0]))
        return Estimates.of(rows)

    def summary(self) -> pd.DataFrame:
        """Every result that is a list of estimates, and the mean of the local ones."""
        tables = [result.table for result in self.results.values() if isinstance(result, Estimates)]
        if "coefficients" not in self.results:
            quantity = "mean_estimate" + "_trimmed" * bool(self.overview.status["no_overlap"])
            rows = (
                Estimate(mean, np.nan).row(quantity, name)
                for name, mean in self.overview.means.items()
            )
            tables.append(Estimates.of(rows).table)
        summary = pd.concat(tables, ignore_index=True)
        summary = summary[[*COLUMNS, *summary.filter(regex=GROUP_COLUMNS)]]
        return Estimates(summary).against(self.scorer.facts.baseline).table

    def _write_scores(self, forest: EffectAnswers, folder: Path, training: Any) -> None:
        if isinstance(forest, PartitionedEffectAnswers):
            write_scores(forest, training, folder)
            return
        scores = forest.scores()
        with RowFiles(folder) as files:
            for span, block in training.blocks(scores.shape[1]):
                files.append("scores", scores_table(scores[span], block))

    def write(self, folder: Path, training: Identities | list[Any]) -> None:
        """A partitioned table's `training` rows are identified by a layer of it."""
        self.summary().to_parquet(folder / "summary.parquet", index=False)
        if isinstance(self.answers, EffectAnswers) and "averages" in self.results:
            self._write_scores(self.answers, folder, training)
        self.write_tables(folder)
        write_tables(self.results, folder / "tables")

    def write_tables(self, folder: Path) -> None:
        tables = {name: self.results[name] for name in TABLES if name in self.results}
        rankings = [name for name in ("heterogeneity", "priority") if name in self.results]
        tables |= {f"{name} toc": self.results[name].toc for name in rankings}
        (folder / "tables").mkdir(exist_ok=True)
        for name, result in tables.items():
            path = folder / "tables" / f"{name.replace(' ', '_')}.parquet"
            result.table.to_parquet(path, index=False)


def _averages(forest: EffectAnswers) -> Estimates:
    """The headline, then the others that the data identify, then the plain comparison."""
    tables, arms = [forest.average_effect().table], forest.without_estimates.contrasts[0].arms
    for target in (*("treated", "control", "trimmed") * bool(arms), "overlap"):
        with suppress(InputError):
            tables.append(forest.average_effect(target).table)
    tables.append(forest.unadjusted_effect().table)
    return Estimates(pd.concat(tables).drop_duplicates(["quantity", "term"], ignore_index=True))

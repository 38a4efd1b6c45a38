"""The analyses of one run: which to make, and their results."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from grf_pipeline.errors import InputError, field_names
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.estimators.effect_forest import EffectForest
from grf_pipeline.estimators.forest import Forest
from grf_pipeline.estimators.forests import RegressionForest
from grf_pipeline.feedback import warn
from grf_pipeline.inference.columns import as_terms
from grf_pipeline.inference.contrast import Complied
from grf_pipeline.inference.results import COLUMNS, Estimates, Table, row
from grf_pipeline.outputs import estimates
from grf_pipeline.outputs.exports import Identities, Overview, RowFiles
from grf_pipeline.tables.columns import as_numbers, column_names, finite_columns, select, spelling

COLUMN_KEYS = ("by", "projection", "priority", "cost")


@dataclass(kw_only=True)
class AnalysisSettings:
    """Names are columns of the training data."""

    averages: bool = True  # false spares a run that only scores new rows its out-of-bag pass
    by: str | list[str] | None = None
    projection: str | list[str] | None = None
    priority: str | Annotated[list[str], Field(min_length=1, max_length=2)] | None = None
    along: str | None = None  # by default, the most important covariate
    heterogeneity: bool = False
    groups: Annotated[int, Field(ge=2, le=100)] = 4
    policy_depth: Literal[1, 2] | None = None
    cost: Annotated[float, Field(allow_inf_nan=False)] | str | None = None
    refit_importance: bool = False

    def names(self, key: str) -> list[str]:
        return column_names(getattr(self, key))

    def check(self, estimator: Estimator) -> None:
        for key in field_names(AnalysisSettings):
            needed = {"averages": Estimator, "along": Estimator, "refit_importance": Forest}.get(
                key, EffectForest
            )
            if getattr(self, key) != getattr(AnalysisSettings, key) and not isinstance(
                estimator, needed
            ):
                kind = (
                    "a forest" if needed is Forest else "a causal, multi-arm or instrumental forest"
                )
                raise InputError(f"analysis.{key} needs {kind}. Remove it.")

    def columns(self, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """The columns that the analyses name, checked before anything is fitted."""
        found = {key: select(table, self.names(key)) for key in COLUMN_KEYS}
        finite_columns(found["cost"], "cost")
        for name in found["by"]:
            try:
                found["by"][name] = as_numbers(found["by"][[name]])[name]
            except InputError:
                found["by"][name] = found["by"][name].replace("", None)
        as_terms(found["projection"])
        return found | {"priority": as_numbers(found["priority"])}


@dataclass
class Analysis:
    """Results by name. One that these data cannot support is left out, with a warning."""

    estimator: Estimator
    overview: Overview
    found: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # of each headline, in words

    @property
    def estimates(self) -> pd.DataFrame:
        """Rows of estimates.parquet: all of them, or an even sample if there are very many."""
        return self.overview.sample

    def _attempt(
        self, name: str, make: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> None:
        try:
            self.found[name] = make(*arguments, **keywords)
        except InputError as error:
            warn(f"Left out: {name}. {error}")

    def run(
        self, settings: AnalysisSettings, columns: dict[str, pd.DataFrame], out_of_bag: bool
    ) -> None:
        estimator = self.estimator
        if estimator.weighting_.constant:
            self.found["coefficients"] = self._coefficients()
        elif isinstance(estimator, EffectForest) and settings.averages:
            self._attempt("averages", _averages, estimator)
        elif isinstance(estimator, RegressionForest) and out_of_bag and not estimator.refined:
            self._attempt("calibration", estimator.calibration_test)
        if isinstance(estimator, EffectForest):
            self._of_effects(estimator, settings, columns)
        along = settings.along
        if isinstance(estimator, Forest):
            self.found["importance"] = estimator.importance()
            along = (
                along or estimator.sample_.covariates.names[estimator.feature_importances_.argmax()]
            )
            if len(trials := estimator.tuning_):
                self.found["tuning"] = Table(trials)
            if settings.refit_importance:
                self._attempt("refit importance", estimator.importance, "refit")
        if along or len(estimator.sample_.covariates.names) == 1:
            self._attempt("along", estimator.along, along or estimator.sample_.covariates.names[0])
        self._attempt("checks", estimator.diagnose)

    def _of_effects(
        self, forest: EffectForest, settings: AnalysisSettings, columns: dict[str, pd.DataFrame]
    ) -> None:
        if "averages" in self.found:
            effects = forest.effects()
            self.left_out = effects.left_out(effects.population)
            first = effects.contrasts[0]
            if first.arms:
                self._attempt("levels", forest.outcome_levels)
                self._attempt("balance", forest.balance)
            if not isinstance(first, Complied) and (settings.heterogeneity or not forest.refined):
                self._attempt("calibration", forest.calibration_test)
        for name in columns["by"]:
            self._attempt(f"by {name}", forest.average_effect, by=columns["by"][name])
        if settings.projection:
            known = forest.sample_.confounders
            labels = {spelling(known.names[column]) for column in known.categorical}
            kinds = {name: "category" for name in columns["projection"] if spelling(name) in labels}
            terms = columns["projection"].astype(kinds)
            self._attempt("projection", forest.best_linear_projection, terms)
        if settings.priority:
            self._attempt("priority", forest.rank_average_effect, columns["priority"])
        cost = columns["cost"] if isinstance(settings.cost, str) else settings.cost
        if settings.heterogeneity:
            self._attempt("heterogeneity", forest.rank_average_effect)
            self._attempt("groups", forest.effect_groups, settings.groups)
            self._attempt("gain", forest.gain_curve, cost if settings.cost else 1.0)
        if settings.policy_depth:
            self._attempt(
                "policy", forest.policy_tree, settings.policy_depth, cost if settings.cost else 0.0
            )

    def _coefficients(self) -> Estimates:
        first = self.estimates[self.estimates["row"] == 0]
        rows = [
            (
                *(own := row("coefficient", r.parameter, r.estimate, r.std_error))[:4],
                r.ci_low,
                r.ci_high,
                np.nan if r.status == "weak_instrument" else own[6],
            )
            for r in first.itertuples()
        ]
        tests = self.estimator.solution().diagnostics
        for name, p_value in (("first_stage_f", [np.nan]), ("j_statistic", tests.get("j_p_value"))):
            if name in tests and p_value is not None:
                rows.append((name, "", tests[name][0], np.nan, np.nan, np.nan, p_value[0]))
        return Estimates.of(rows)

    def summary(self) -> pd.DataFrame:
        """Every result that is a list of estimates, and the mean of the local ones."""
        tables = [result.table for result in self.found.values() if isinstance(result, Estimates)]
        if "coefficients" not in self.found:
            means = self.overview.means
            quantity = "mean_estimate" + "_trimmed" * bool(self.overview.status["no_overlap"])
            tables.append(
                Estimates.of(
                    row(quantity, name, mean, np.nan) for name, mean in means.items()
                ).table
            )
        summary = Estimates(pd.concat(tables, ignore_index=True)[COLUMNS])
        return summary.against(self.estimator.baseline_).table

    def write(self, folder: Path, training: Identities) -> None:
        self.summary().to_parquet(folder / "summary.parquet", index=False)
        if isinstance(self.estimator, EffectForest) and "averages" in self.found:
            scores = self.estimator.scores()
            with RowFiles(folder) as files:
                for span, who in training.blocks(scores.shape[1]):
                    table = estimates.by_parameter(len(who.rows), list(scores))
                    files.append("scores", who.label(table.assign(score=np.ravel(scores[span]))))
        tables = {
            name: self.found.get(name)
            for name in (
                "importance",
                "refit importance",
                "along",
                "gain",
                "balance",
                "checks",
                "tuning",
            )
        }
        tables |= {
            f"{name} toc": self.found[name].toc
            for name in ("heterogeneity", "priority")
            if name in self.found
        }
        (folder / "tables").mkdir()
        for name, result in tables.items():
            if result is not None:
                result.table.to_parquet(
                    folder / "tables" / f"{name.replace(' ', '_')}.parquet", index=False
                )


def _averages(forest: EffectForest) -> Estimates:
    """The headline, then the others that the data identify, then the plain comparison."""
    tables, arms = [forest.average_effect().table], forest.effects().contrasts[0].arms
    for target in (*("treated", "control", "trimmed") * bool(arms), "overlap"):
        with suppress(InputError):
            tables.append(forest.average_effect(target).table)
    tables.append(forest.unadjusted_effect().table)
    return Estimates(pd.concat(tables).drop_duplicates(["quantity", "term"], ignore_index=True))

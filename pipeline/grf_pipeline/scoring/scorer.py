"""What new rows need of a model, whether it is whole or was exported without its training rows."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.inference.training_rows import TrainingRows, by_arm
from grf_pipeline.model import estimates
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.effect_answers import EffectAnswers
from grf_pipeline.model.fitted import Model
from grf_pipeline.runtime.backend import lazy_property
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.scoring import allocation
from grf_pipeline.scoring.allocation import GainCurve
from grf_pipeline.scoring.compact import CompactModel, why_not_compact
from grf_pipeline.scoring.drift import moments_of, profile_of
from grf_pipeline.scoring.shapley import PARTS, Explainer, Function
from grf_pipeline.solvers.base import Solution
from grf_pipeline.tables.columns import as_frame, select
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.oddities import warn_of_oddities
from grf_pipeline.tables.row_labels import collected, label_rows, labels_of
from grf_pipeline.weightings.base import Queries

PROBED_ROWS = 2000
SHUFFLES = 64  # among which the reference rows are chosen
MOST_REFERENCES, MOST_EXPLAINED_COVARIATES = 200, 500
BASELINE = "baseline"


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Plain values that describe a model."""

    estimator: str
    moment: str
    moment_options: dict[str, Any]
    roles: dict[str, list[str]]  # the names of each one's columns, or of its arms
    parameters: list[str]
    baseline: str | None
    effects: list[int]  # which of the parameters are effects; none, unless it is a forest of them
    actions: list[str] | None  # the baseline's, then each effect's; if there is a choice
    has_classes: bool  # whether the parameters are their chances
    clustered: bool
    rows: int


def distinct_from(names: list[str], taken: list[str]) -> list[str]:
    """Covariates' names, as columns beside some that are `taken`."""
    return [f"{name} (covariate)" if name in taken else name for name in names]


class Scorer(ABC):
    covariates: Covariates
    context: Context

    @property
    @abstractmethod
    def facts(self) -> Facts: ...

    @property
    def answers(self) -> Answers:
        raise InputError("This needs the training rows, which an export lacks. Use the full model.")

    @abstractmethod
    def points(self, X: Any) -> Floats:
        """New rows' covariates, checked and encoded."""

    @abstractmethod
    def solve(self, points: Floats, context: Context, errors: bool = False) -> Solution: ...

    @abstractmethod
    def warn_of_errors(self) -> None:
        """If there can be no standard errors."""

    @property
    @abstractmethod
    def profile(self) -> State:
        """Of the training rows' "covariates" and "estimates"."""

    @property
    @abstractmethod
    def gain_curves(self) -> list[GainCurve]: ...

    @property
    @abstractmethod
    def explainer(self) -> Explainer: ...

    def checked_points(self, X: Any) -> Floats:
        """`points`, with a warning of whatever they hold that the training rows did not."""
        warn_of_oddities(self.covariates, points := self.points(X), self.context.warn)
        return points

    @property
    def is_constant(self) -> bool:
        """Whether the estimate is the same for every row, as under uniform weights."""
        return False

    def solution(self, X: Any) -> Solution:
        """Without standard errors, but with the warnings."""
        solution = self.solve(self.checked_points(X), self.context)
        estimates.warn_of_status(estimates.count_status(solution), self.context.warn)
        return solution

    def contributions(self, points: Floats, context: Context, references: Any = None) -> Floats:
        """A line for each row and parameter; a column for each covariate, then the baseline."""
        count, explainer = points.shape[1], self.explainer
        if references is not None:
            explainer = Explainer(explainer.estimate, explainer.compact, self.points(references))
        if not 1 <= len(explainer.references) <= MOST_REFERENCES:
            raise InputError(f"reference must have 1 to {MOST_REFERENCES} rows. Take a sample.")
        found = explainer.in_tasks(points, context) if len(points) else np.zeros(0)
        return found.reshape(-1, count + 1)

    def require_explainable(self) -> None:
        if not 1 <= (count := len(self.covariates.names)) <= MOST_EXPLAINED_COVARIATES:
            most = MOST_EXPLAINED_COVARIATES
            raise InputError(f"explain takes a model of 1 to {most} covariates, not {count:,}.")

    def explain(self, X: Any, reference: Any) -> pd.DataFrame:
        self.require_explainable()
        if (X := collected(X)) is None:
            raise InputError("explain needs X. Pass the training rows to explain those.")
        points, parameters = self.checked_points(X), self.facts.parameters
        index = pd.RangeIndex(len(points)) if labels_of(X) is None else X.index
        columns = [*distinct_from(self.covariates.names, [BASELINE]), BASELINE]
        values = self.contributions(points, self.context, reference)
        table = pd.DataFrame(values, index.repeat(len(parameters)), columns)
        if len(parameters) > 1:
            named = pd.Index(parameters * len(points), name="parameter")
            table = table.set_index(named, append=True)
        return table

    @property
    def arms(self) -> list[str]:
        """The effects' names, if there are actions to choose among."""
        if not self.facts.actions:
            raise InputError(
                "Actions need a forest of effects on one outcome, and a treatment that is 0 or 1, "
                "or arms."
            )
        return [self.facts.parameters[column] for column in self.facts.effects]

    def _solution_and_costs(self, X: Any, costs: list[Any]) -> tuple[Solution, list[pd.DataFrame]]:
        solution = self.solution(X)
        rows = TrainingRows(len(solution.status), labels_of(X), owner="X")
        return solution, [
            select(as_frame(X, "x"), [own]) if isinstance(own, str) else rows.frame(own, "cost")
            for own in costs
        ]

    def _labels(self, X: Any) -> pd.Index | None:
        return labels_of(X)

    def allocate(self, X: Any, cost: Any, budget: float) -> pd.DataFrame:
        given, X = by_arm(cost, self.arms), collected(X)
        solution, frames = self._solution_and_costs(X, given)
        effects = allocation.usable_effects(solution, np.array(self.facts.effects))
        chosen = allocation.choose_actions(effects, costs := allocation.read_costs(frames), budget)
        table = allocation.actions_table(effects, costs, chosen, self.facts.actions or [])
        return label_rows(table, self._labels(X))


def _estimates(model: Model, points: Floats) -> Floats:
    return model.solve(Queries(points), Context(), errors=False).estimate


def compact_estimates(compact: CompactModel, points: Floats) -> Floats:
    return compact.solve(points).estimate


def _spread_out(covariates: Covariates, column: int) -> Floats:
    """Evenly spaced quantiles of a column, blanks included."""
    ranks = covariates.ranks[column]
    rows = np.argsort(ranks, kind="stable")[
        ((np.arange(PARTS) + 0.5) * len(ranks) // PARTS).astype(int)
    ]
    return covariates.column(column, rows)


class WholeScorer(Scorer):
    def __init__(self, answers: Answers) -> None:
        self._answers, self.context = answers, answers.context
        self.model, self.covariates = answers.model, answers.sample.covariates

    @lazy_property
    def facts(self) -> Facts:
        model, answers = self.model, self._answers
        return Facts(
            estimator=model.estimator,
            moment=model.moment.name,
            moment_options=model.moment.options(),
            roles={role: columns.names for role, columns in model.sample.roles.items()},
            parameters=model.parameters,
            baseline=model.baseline,
            effects=model.effect_columns.ravel().tolist() * isinstance(answers, EffectAnswers),
            actions=answers.choices if isinstance(answers, EffectAnswers) else None,
            has_classes=bool(model.sample.roles["outcome"].labels),
            clustered=model.sample.cluster is not None,
            rows=model.rows,
        )

    @property
    def answers(self) -> Answers:
        return self._answers

    @property
    def is_constant(self) -> bool:
        return self.model.weighting.constant

    def points(self, X: Any) -> Floats:
        return self._answers.points(X)

    def solve(self, points: Floats, context: Context, errors: bool = False) -> Solution:
        return self.model.solve(Queries(points), context, errors)

    def warn_of_errors(self) -> None:
        self._answers.warn_of_errors()

    def _solution_and_costs(self, X: Any, costs: list[Any]) -> tuple[Solution, list[pd.DataFrame]]:
        if X is not None:
            return super()._solution_and_costs(X, costs)
        answers = self._answers
        assert isinstance(answers, EffectAnswers)
        return answers.solution(None, errors=False), list(map(answers.cost_frame, costs))

    def _labels(self, X: Any) -> pd.Index | None:
        return self.model.index if X is None else labels_of(X)

    @lazy_property
    def _estimate_moments(self) -> list[list[float]]:
        """At some training rows, taken as if they were new."""
        points = self.covariates.values(self.model.sample.spaced_rows(PROBED_ROWS))
        return moments_of(self.solve(points, self.context.silent()).estimate)

    @lazy_property
    def profile(self) -> State:
        return {"covariates": profile_of(self.covariates), "estimates": self._estimate_moments}

    @lazy_property
    def gain_curves(self) -> list[GainCurve]:
        assert isinstance(self._answers, EffectAnswers)
        return GainCurve.each(self._answers.core.effects)

    def _references(self, estimate: Function) -> Floats:
        """Made-up rows with the training rows' quantiles, shuffled to match their estimates too."""
        count, random = len(self.covariates.names), np.random.default_rng(self.model.seed)
        quantiles = np.column_stack([_spread_out(self.covariates, j) for j in range(count)])
        shuffles = random.permuted(np.tile(quantiles, (SHUFFLES, 1, 1)), axis=1)
        found = estimate(shuffles.reshape(-1, count)).reshape(SHUFFLES, PARTS, -1)
        _, means, spreads = np.transpose(self._estimate_moments)
        misses = 10 * (found.mean(axis=1) - means) ** 2 + (found.std(axis=1) - spreads) ** 2
        return shuffles[np.nan_to_num(misses.sum(axis=1), nan=np.inf).argmin()]

    @lazy_property
    def explainer(self) -> Explainer:
        return self.explainer_of(None)

    def explainer_of(self, trees: int | None) -> Explainer:
        """With about so many of the trees, if the model has a compact form; or with all."""
        compact, estimate = None, functools.partial(_estimates, self.model)
        if not why_not_compact(self.model):
            compact = CompactModel.of(self.model, self.context, trees)
            estimate = functools.partial(compact_estimates, compact)
        return Explainer(estimate, compact, self._references(estimate))

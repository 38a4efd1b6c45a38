"""What every forest does: centre, grow, and show its trees and what they rely on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.adaptive.fit import Fitted, check_refinements, fit_forest, why_not_adaptive
from grf_pipeline.adaptive.outliers import tame
from grf_pipeline.adaptive.stack import Stack
from grf_pipeline.errors import InputError, checked, field_names, fields_of, suggest
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.forest import trees
from grf_pipeline.forest.censoring import uncensor
from grf_pipeline.forest.centring import centre
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.guards import Guards
from grf_pipeline.forest.settings import ForestSettings, nuisance_settings, resolve
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.inference import diagnostics, importance
from grf_pipeline.inference.held_out import predict_in_sequence
from grf_pipeline.inference.refits import drop_and_refit
from grf_pipeline.inference.results import Importance
from grf_pipeline.moments import MOMENTS, make_moment
from grf_pipeline.moments.base import Moment
from grf_pipeline.moments.causal_survival import CausalSurvival
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries


@dataclass(kw_only=True, eq=False, repr=False)
class Forest(ForestSettings, Estimator):
    moment_name: ClassVar[str]
    nuisance_model: Any = None  # a scikit-learn model, or one per role, in place of forests

    def make_moment(self) -> Moment:
        return make_moment(self.moment_name, fields_of(self, MOMENTS[self.moment_name]))

    def _nuisance_models(self, moment: Moment) -> Mapping[str, Any]:
        models = self.nuisance_model
        if models is not None and not isinstance(models, Mapping):
            models = dict.fromkeys(moment.centred or ["outcome"], models)
        for role, model in (models or {}).items():
            if role not in moment.centred:
                raise InputError(
                    f"nuisance_model: the {moment.name} moment does not centre {role!r}. "
                    f"{suggest(role, moment.centred)}"
                )
            if not hasattr(model, "get_params") or isinstance(model, type):
                raise InputError(f"nuisance_model = {model!r} is not a scikit-learn estimator.")
        return models or {}

    def _check(self, moment: Moment, sample: Sample) -> ForestSettings:
        self._nuisance_models(moment)
        settings = checked(ForestSettings, fields_of(self, ForestSettings))
        check_refinements(settings, moment, sample)
        return resolve(settings, sample, moment.stabilize)

    def _fit_weighting(self, moment: Moment, sample: Sample) -> tuple[ForestWeighting, Equations]:
        settings = self._check(moment, sample)
        moment.equations(sample)  # refuses bad options before any tree grows
        seed, backend = self.random_state_, self._backend()
        small = nuisance_settings(settings, moment.nuisance_trees(settings.n_estimators))
        if isinstance(moment, CausalSurvival):
            sample = uncensor(moment, sample, small, seed, backend)
        if not why_not_adaptive(settings, sample):
            sample = tame(sample)
        grower, self._guards = centre(
            Grower(sample, seed, backend), moment, small, self._nuisance_models(moment)
        )
        self._fitted = fit_forest(grower, moment, settings, "main")
        return self._fitted.forest, self._fitted.equations

    def _restore(
        self, moment: Moment, equations: Equations, sample: Sample, state: dict[str, Any]
    ) -> ForestWeighting:
        self._fitted = Fitted(ForestWeighting.restore(sample, state["weighting"]), equations)
        self._fitted.restore(moment, state)
        self._guards = state["guards"] and Guards(sample, state["guards"])
        return self._fitted.forest

    def state(self) -> dict[str, Any]:
        return (
            super().state()
            | self._fitted.state()
            | {"guards": self._guards and self._guards.learnt}
        )

    def _solve(self, queries: Queries, errors: bool) -> Solution:
        found = self._fitted.solve(queries, errors, backend := self._backend(), "Estimating")
        if not self._guards:
            return found
        effects = self.moment_.effect_columns(self.sample_, len(self.parameters_))
        return self._guards.apply(found, queries, effects, backend)

    def _why_no_errors(self) -> str | None:
        refinement = self._fitted.refinement
        return super()._why_no_errors() or (refinement.why_no_errors if refinement else None)

    @property
    def refinement_(self) -> dict[str, Any]:
        """How the estimates depart from the paper's: a `method`, and what the data chose for it."""
        if refinement := self._forest and self._fitted.refinement:
            return {"method": refinement.name} | refinement.describe()
        reason = why_not_adaptive(self._forest.settings, self.sample_)
        return {"method": "none", "reason": reason or "the data give too little to choose by"}

    @property
    def refined(self) -> bool:
        """Whether anything in the fit was chosen by looking at all the rows' outcomes."""
        return bool(self._forest and (self._fitted.refinement or self._fitted.trials))

    @property
    def tuning_(self) -> pd.DataFrame:
        """A row for each trial of `tune`."""
        return pd.DataFrame(self._forest and self._fitted.trials)

    def trend(self, X: Any) -> Floats:
        """The smooth trend g(x) of an adaptive fit."""
        queries = self.queries(X)
        if not isinstance(self._fitted.refinement, Stack):
            raise InputError("Only an adaptive fit has a trend.")
        return self._fitted.refinement.trend(queries, self._backend())[:, -1]

    def _in_sequence(self) -> tuple[Counts, Floats]:
        """Each row's fold, and its estimate from the folds before."""

        def refit() -> tuple[Counts, Floats]:
            asked = {key: self._fitted_with[key] for key in field_names(ForestSettings)}
            return predict_in_sequence(
                self._forest,
                self.moment_,
                checked(ForestSettings, asked),
                self.random_state_,
                self._backend(),
            )

        return self._remember("in sequence", refit)

    @property
    def _forest(self) -> ForestWeighting:
        check_is_fitted(self, "weighting_")
        assert isinstance(self.weighting_, ForestWeighting)
        return self.weighting_

    def apply(self, X: Any = None) -> Any:
        """Leaf indices, (queries, trees). −1 marks a tree that abstains or drew the row."""
        return trees.leaf_indices(self._forest, self.queries(X))

    def tree_table(self, index: int) -> pd.DataFrame:
        """One tree, a row per node, with each leaf's count of honest rows."""
        return trees.tree_table(self._forest, index)

    def tree_rules(self, index: int) -> str:
        """One tree as nested rules."""
        return trees.tree_rules(self._forest, index)

    @property
    def feature_importances_(self) -> Any:
        by_splits, refinement = importance.split_frequency(self._forest), self._fitted.refinement
        return refinement.importance(by_splits) if refinement else by_splits

    def importance(self, method: str = "splits") -> Importance:
        """By frequency among the top "splits", or by what a "refit" without the column loses."""
        if method not in ("splits", "refit"):
            raise InputError(f'method = {method!r}. Choose "splits" or "refit".')
        values = self.feature_importances_
        if method == "refit":
            values = drop_and_refit(self._forest, self.moment_, self.random_state_, self._backend())
        return Importance(
            pd.DataFrame({"covariate": self.sample_.covariates.names, "importance": values})
        )

    def _design_checks(self) -> Iterator[diagnostics.Check]:
        yield from super()._design_checks()
        yield diagnostics.unsplit_trees(self._forest)

    def _result_checks(self) -> Iterator[diagnostics.Check]:
        yield from diagnostics.monte_carlo_error(self._forest, self.equations_, self._backend())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.required = True
        return tags

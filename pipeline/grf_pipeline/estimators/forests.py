"""The forests. Each names a moment; `Forest` does the rest."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from grf_kernels.arrays import Floats
from grf_pipeline.errors import checked, fields_of
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.feedback import warn
from grf_pipeline.forest import trees
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.settings import ForestSettings, nuisance_settings, resolve
from grf_pipeline.forest.weighting import ForestWeighting, regress_out_of_bag
from grf_pipeline.moments import MOMENTS, make_moment
from grf_pipeline.moments.base import Moment
from grf_pipeline.moments.instrumental import InstrumentalOptions
from grf_pipeline.moments.multi_arm import MultiArmOptions
from grf_pipeline.moments.quantile import QuantileOptions
from grf_pipeline.results import likeliest
from grf_pipeline.solvers.base import Equations
from grf_pipeline.tables.sample import Sample


@dataclass(kw_only=True, eq=False, repr=False)
class Forest(ForestSettings, Estimator):
    moment_name: ClassVar[str]

    def make_moment(self) -> Moment:
        return make_moment(self.moment_name, fields_of(self, MOMENTS[self.moment_name]))

    def _check(self, moment: Moment, sample: Sample) -> ForestSettings:
        settings = checked(ForestSettings, fields_of(self, ForestSettings))
        return resolve(settings, sample, moment.stabilize)

    def _fit_weighting(self, moment: Moment, sample: Sample) -> tuple[ForestWeighting, Equations]:
        settings = self._check(moment, sample)
        equations = moment.equations(sample)  # refuses bad options before any tree grows
        grower = Grower(
            sample, self._run_settings().random_state, self._backend(), settings.mtry or 1
        )
        unknown = [r for r in moment.centred if r in sample.roles and r not in sample.nuisances]
        if unknown:
            small = nuisance_settings(settings, moment.nuisance_trees(settings.n_estimators))
            fits = {r: regress_out_of_bag(grower, sample.roles[r], small, r) for r in unknown}
            sample = replace(sample, nuisances=sample.nuisances | fits)
            equations = moment.equations(sample)
        splitting = equations.splitting(exact=settings.criterion == "exact")
        forest = ForestWeighting(sample, settings, grower.grow(splitting, settings, "main"))
        if (share := forest.share_unsplit()) > 0.1:
            warn(
                f"{share:.0%} of the trees never split, so estimates vary little with the "
                "covariates. Lower min_node_size or bring more data."
            )
        return forest, equations

    def _restore_weighting(self, sample: Sample, state: dict[str, Any]) -> ForestWeighting:
        return ForestWeighting.restore(sample, state)

    @property
    def _forest(self) -> ForestWeighting:
        check_is_fitted(self, "weighting_")
        assert isinstance(self.weighting_, ForestWeighting)
        return self.weighting_

    def apply(self, X: Any = None) -> Any:
        """Leaf indices, (queries, trees). −1 marks a tree that abstains or drew the row."""
        return trees.leaf_indices(self._forest, self._queries(X))

    def tree_table(self, index: int) -> pd.DataFrame:
        """One tree, a row per node, with each leaf's count of honest rows."""
        return trees.tree_table(self._forest, index)

    def tree_rules(self, index: int) -> str:
        """One tree as nested rules."""
        return trees.tree_rules(self._forest, index)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.required = True
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class RegressionForest(RegressorMixin, Forest):
    """E[Y | X = x], for one outcome or several."""

    moment_name = "mean"


@dataclass(kw_only=True, eq=False, repr=False)
class ProbabilityForest(Forest):
    """P(Y = class | X = x). `predict` has a column for each of `classes_`."""

    moment_name = "probability"

    @property
    def classes_(self) -> Any:
        return np.array(self.sample_.roles["outcome"].labels)

    def predict_proba(self, X: Any = None) -> Floats:
        return self.predict(X)

    def predict_labels(self, X: Any = None) -> Any:
        """The likeliest class, or None for a row without an estimate."""
        return likeliest(self.predict(X), self.classes_)


@dataclass(kw_only=True, eq=False, repr=False)
class QuantileForest(QuantileOptions, Forest):
    """Conditional quantiles of Y, with splits that seek any change in its distribution."""

    moment_name = "quantile"


@dataclass(kw_only=True, eq=False, repr=False)
class CausalForest(Forest):
    """The effect at x of a binary or continuous `treatment` that is unconfounded given X."""

    moment_name = "causal"


@dataclass(kw_only=True, eq=False, repr=False)
class MultiArmCausalForest(MultiArmOptions, Forest):
    """The effect at x of each arm of a labelled `treatment`, against the baseline arm."""

    moment_name = "multi_arm"


@dataclass(kw_only=True, eq=False, repr=False)
class InstrumentalForest(InstrumentalOptions, Forest):
    """The effect at x of each `treatment`, identified by at least as many `instrument` columns."""

    moment_name = "instrumental"


@dataclass(kw_only=True, eq=False, repr=False)
class LinearModelForest(Forest):
    """The intercept and the coefficients at x of a linear model in the `regressors`."""

    moment_name = "linear"


@dataclass(kw_only=True, eq=False, repr=False)
class MomentForest(Forest):
    """A forest for any moment: a name, an object from `grf_pipeline.moments`, or a function ψ."""

    moment: Any = field(kw_only=False)

    def make_moment(self) -> Moment:
        return make_moment(self.moment)


FORESTS: dict[str, type[Forest]] = {
    kind.moment_name: kind for kind in Forest.__subclasses__() if kind is not MomentForest
}

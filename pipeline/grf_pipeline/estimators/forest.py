"""What every forest adds: its trees, and what they rely on."""

from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.inference.results import Importance
from grf_pipeline.model.forest_answers import ForestAnswers
from grf_pipeline.model.specification import ForestSpecification, Specification, nuisance_learners
from grf_pipeline.moments import make_moment
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.errors import checked, fields_of
from grf_pipeline.weightings.forest import trees
from grf_pipeline.weightings.forest.settings import ForestSettings

ForestKind = TypeVar("ForestKind", bound=ForestAnswers)


@dataclass(kw_only=True, eq=False, repr=False)
class Forest(ForestSettings, Estimator[ForestKind]):
    _moment_class: ClassVar[type[Moment]]  # whose options are among the forest's parameters

    nuisance_model: Any = None  # a learner or a scikit-learn model, or one for each role

    def _moment(self) -> Moment:
        return make_moment(self._moment_class, fields_of(self, self._moment_class))

    def _specify(self, **shared: Any) -> Specification:
        moment, settings = self._moment(), checked(ForestSettings, fields_of(self, ForestSettings))
        learners = nuisance_learners(self.nuisance_model, moment)
        return ForestSpecification(moment=moment, settings=settings, learners=learners, **shared)

    def trend(self, X: Any) -> Floats:
        """The smooth trend g(x) of an adaptive fit."""
        return self._answers.predictor.trend(self._answers.queries(X), self._answers.context)

    def apply(self, X: Any = None) -> Any:
        """Leaf indices, (queries, trees). −1 marks a tree that abstains or drew the row."""
        return trees.leaf_indices(self._answers.forest, self._answers.queries(X))

    def tree_table(self, index: int) -> pd.DataFrame:
        """One tree, a row per node, with each leaf's count of honest rows."""
        return trees.tree_table(self._answers.forest, index)

    def tree_rules(self, index: int) -> str:
        """One tree as nested rules."""
        return trees.tree_rules(self._answers.forest, index)

    def importance(self, method: str = "splits") -> Importance:
        """By frequency among the top "splits", or by what a "refit" without the column loses."""
        return self._answers.importance(method)

    @property
    def feature_importances_(self) -> Floats:
        """The values of `importance("splits")`."""
        return self._answers.predictor.importance()

    @property
    def refinement_(self) -> dict[str, Any]:
        """How the estimates depart from the paper's: a `method`, and what the data chose for it."""
        return self._model.predictor.describe()

    @property
    def tuning_(self) -> pd.DataFrame:
        """A row for each trial of `tune`."""
        return pd.DataFrame(self._answers.predictor.trials)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.required = True
        return tags

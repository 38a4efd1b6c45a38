"""What every forest adds: its trees, and what they rely on."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import pandas as pd
from pydantic import Field

from grf_kernels.arrays import Floats
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.inference.results import Importance
from grf_pipeline.model.forest_answers import ForestAnswers
from grf_pipeline.model.forest_specification import ForestSpecification, nuisance_learners
from grf_pipeline.model.specification import Specification
from grf_pipeline.moments import make_moment
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import checked, fields_of
from grf_pipeline.runtime.folders.publishing import publishing
from grf_pipeline.runtime.locations import anchor
from grf_pipeline.scoring.export import EXPORT, write_export
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest import trees
from grf_pipeline.weightings.forest.settings import MOST_TREES, ForestSettings
from grf_pipeline.weightings.forest.weighting import ForestWeighting

ForestKind = TypeVar("ForestKind", bound=ForestAnswers)


def _leaves(forest: ForestWeighting, queries: Queries, context: Context) -> Any:
    return trees.leaf_indices(forest, queries)


@dataclass(kw_only=True, eq=False, repr=False)
class Forest(ForestSettings, Estimator[ForestKind]):
    """An estimator whose weights come from the leaves of trees."""

    _moment_class: ClassVar[type[Moment]]  # whose options are among the forest's parameters

    n_estimators: Annotated[int, Field(ge=1, le=MOST_TREES)] | None = None  # type: ignore[assignment]
    nuisance_model: Any = None

    def _moment(self) -> Moment:
        return make_moment(self._moment_class, fields_of(self, self._moment_class))

    def _specify(self, **shared: Any) -> Specification:
        moment, given = self._moment(), fields_of(self, ForestSettings)
        if trees_by_need := self.n_estimators is None:
            del given["n_estimators"]
        return ForestSpecification(
            moment=moment,
            settings=checked(ForestSettings, given),
            trees_by_need=trees_by_need,
            learners=nuisance_learners(self.nuisance_model, moment),
            **shared,
        )

    @property
    def n_estimators_(self) -> int:
        """How many trees the fitted forest has.

        Examples
        --------
        >>> model.n_estimators_ == model.n_estimators
        True
        """
        return self._answers.forest.settings.n_estimators

    def trend(self, X: Any) -> Floats:
        """The trend g(x) that an adaptive fit blends with its forest.

        Any other fit raises `InputError`. `refinement_` gives the trend's weight in the blend.

        Parameters
        ----------
        X : array or table of shape (rows, covariates)
            Where to evaluate it.

        Returns
        -------
        ndarray of shape (rows,), or (rows, parameters) if there are several
            The trend, before the blend weighs and shifts it. A linear model has its slopes' only.

        Examples
        --------
        >>> from grf_pipeline import RegressionForest
        >>> line = RegressionForest(n_estimators=50).fit(X, X.age / 10 + random.normal(size=n))
        >>> young, old = line.trend(pd.DataFrame({"age": [30, 50], "urban": 1}))
        >>> round(old - young)
        2
        """
        return self._answers.predictor.trend(self._answers.queries(X), self._answers.context)

    def explain(self, X: Any, reference: Any = None) -> pd.DataFrame:
        """Each covariate's Shapley contribution to each row's estimate, any trend included.

        {explain}

        Examples
        --------
        >>> model.explain(X[:3]).columns.tolist()
        ['age', 'urban', 'baseline']
        """
        return self._scorer.explain(X, reference)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a small model for scoring, without the training rows. `load` opens it.

        It gives estimates, contributions and actions, but no standard errors. Forests of means,
        probabilities and effects have one. Those that solve from the rows raise `InputError`.

        Parameters
        ----------
        path : str or path-like
            The folder, or its URL. An export that is already there is replaced.

        Examples
        --------
        >>> from grf_pipeline import RegressionForest, load
        >>> RegressionForest(n_estimators=50).fit(X, X.age).export("small")
        >>> load("small")
        ExportedModel(of a RegressionForest)
        """
        with publishing(anchor(os.fspath(path), Path()), EXPORT) as (folder, _):
            write_export(self._scorer, folder)

    def apply(self, X: Any = None) -> Any:
        """The leaf that each row reaches in each tree.

        Parameters
        ----------
        {X}

        Returns
        -------
        ndarray of int, of shape (rows, trees)
            Leaves are counted from 0 within each tree. -1 marks a tree that abstains or, out of
            bag, one that drew the row's cluster.

        Examples
        --------
        >>> model.apply(X[:3]).shape == (3, model.n_estimators)
        True
        """
        return self._answers.at_queries(
            functools.partial(_leaves, self._answers.forest), self._rows(X)
        )

    def tree_table(self, index: int) -> pd.DataFrame:
        """One tree, as a table.

        Parameters
        ----------
        index : int
            The tree's number, from 0.

        Returns
        -------
        DataFrame
            A row for each `node`, parents first, with its `depth`. A split has a `covariate`,
            and children `left` and `right`. A value goes left if it is at most the `threshold`,
            or among the `levels`. Blanks go to the side named in `missing`. A leaf has its
            number, `leaf`, and its `size`: the number of rows that fill it.

        Examples
        --------
        >>> model.tree_table(0).depth[:2].tolist()
        [0, 1]
        """
        return trees.tree_table(self._answers.forest, index)

    def tree_rules(self, index: int) -> str:
        """One tree, as nested rules.

        Parameters
        ----------
        index : int
            The tree's number, from 0.

        Returns
        -------
        str
            Indented lines, such as "if age > 40:" and "leaf 3 (12 rows)".

        Examples
        --------
        >>> model.tree_rules(0).startswith(("if age", "if urban"))
        True
        """
        return trees.tree_rules(self._answers.forest, index)

    def importance(self, method: str = "splits") -> Importance:
        """How much the estimates depend on each covariate.

        Parameters
        ----------
        method : {"splits", "refit"}, default "splits"
            "splits" gives a covariate's share of the splits at depths 1 to 4, weighted by
            depth⁻². An adaptive fit mixes in its share of the trend. "refit" gives the share of
            the estimates' variance that changes in a fit without it, and so grows more forests.

        Returns
        -------
        Importance
            A row for each covariate.

        Examples
        --------
        >>> model.importance().to_frame().covariate.tolist()
        ['age', 'urban']
        """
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

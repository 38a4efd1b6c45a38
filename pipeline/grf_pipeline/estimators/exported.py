"""The face of a model that was exported for scoring."""

from typing import Any

import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.model.estimates import estimates_table, narrowed
from grf_pipeline.runtime.docstrings import Documented
from grf_pipeline.scoring.export import ExportScorer
from grf_pipeline.tables.row_labels import collected, label_rows, labels_of


class ExportedModel(Documented):
    """What `load` gives for a folder that `export` wrote. It answers for new rows only.

    Parameters
    ----------
    scorer : ExportScorer
        The stored model. `load` supplies it.

    Attributes
    ----------
    parameters_ : list of str
        The names of what is estimated.
    baseline_ : str or None
        The baseline arm, if the arms have names.
    feature_names_in_ : list of str
        The covariates' names.

    Examples
    --------
    >>> from grf_pipeline import CausalForest, load
    {example covariates}
    {example trial}
    >>> CausalForest(n_estimators=100).fit(X, y, treatment=treated).export("small")
    >>> model = load("small")
    >>> model.parameters_
    ['treatment']
    """

    def __init__(self, scorer: ExportScorer) -> None:
        self._scorer, facts = scorer, scorer.facts
        self.parameters_, self.baseline_ = facts.parameters, facts.baseline
        self.feature_names_in_ = scorer.covariates.names

    def __repr__(self) -> str:
        return f"ExportedModel(of a {self._scorer.facts.estimator})"

    def predict(self, X: Any) -> Floats:
        """The estimate for each row.

        Parameters
        ----------
        {new X}

        Returns
        -------
        ndarray of shape (rows,) or (rows, parameters)
            With several parameters, a column for each of `parameters_`.

        Examples
        --------
        >>> model.predict(pd.DataFrame({"age": 40, "urban": [0, 1]})).round().tolist()
        [1.0, 3.0]
        """
        return narrowed(self._scorer.solution(X).estimate)

    def estimate(self, X: Any) -> pd.DataFrame:
        """The estimate for each row, with its status.

        Parameters
        ----------
        {new X}

        Returns
        -------
        DataFrame
            The table that the full model gives, but with blank standard errors and intervals.

        Examples
        --------
        >>> model.estimate(X[:2]).status.tolist()
        ['ok', 'ok']
        """
        solution = self._scorer.solution(X := collected(X))
        self._scorer.warn_of_errors()
        return label_rows(estimates_table(solution, self.parameters_, self.baseline_), labels_of(X))

    def explain(self, X: Any, reference: Any = None) -> pd.DataFrame:
        """Each covariate's Shapley contribution to each row's estimate.

        {explain}

        Examples
        --------
        >>> model.explain(X[:3]).columns.tolist()
        ['age', 'urban', 'baseline']
        """
        return self._scorer.explain(X, reference)

    def allocate(self, X: Any, *, cost: Any = 1.0, budget: float) -> pd.DataFrame:
        """Each row's action, chosen to gain the most within a budget.

        Parameters
        ----------
        {new X}
        {allocate, after X}

        Examples
        --------
        >>> float(model.allocate(X, cost=2, budget=100).cost.sum())
        100.0
        """
        return self._scorer.allocate(X, cost, budget)

"""Small result objects: they print well, convert to a DataFrame and draw themselves."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from grf_pipeline.runtime.docstrings import Documented
from grf_pipeline.strategies.scores.intervals import SummaryRow

COLUMNS = list(SummaryRow._fields)
GROUP_COLUMNS = r"^(?:parameter|(?:by|group)(?:_\d+)?)$"
PRINTING = {"index": False, "na_rep": "", "float_format": "{:.4g}".format, "max_rows": 60}


def without_groups(table: pd.DataFrame) -> pd.DataFrame:
    """For readers, to whom the terms say the same."""
    return table.drop(columns=list(table.filter(regex=GROUP_COLUMNS))) if "by" in table else table


def figures() -> Any:
    """Imported on demand only because matplotlib is slow to load."""
    from grf_pipeline.report import figures

    return figures


@dataclass(frozen=True, repr=False)
class Table(Documented):
    """A result that prints as a table.

    Attributes
    ----------
    table : DataFrame
        Its rows. `to_frame` gives a copy that is safe to change.

    Examples
    --------
    >>> from grf_pipeline import RegressionForest
    {example covariates}
    >>> result = RegressionForest(n_estimators=50).fit(X, X.age).diagnose()
    >>> result.to_frame().columns.tolist()
    ['check', 'value', 'verdict']
    """

    table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """The result as a DataFrame.

        Returns
        -------
        DataFrame
            A copy of the table.

        Examples
        --------
        >>> result.to_frame().equals(result.table)
        True
        """
        return self.table.copy()

    def __repr__(self) -> str:
        return self.table.to_string(**PRINTING)

    def _repr_html_(self) -> str:
        return self.table.to_html(**PRINTING)


@dataclass(frozen=True, repr=False)
class Estimates(Table):
    """Estimates with their standard errors, 95% intervals and p-values.

    The columns below are attributes: one value if there is one row, and otherwise a Series. Its
    index is the term, or the quantity if terms repeat, or else both.

    Attributes
    ----------
    table : DataFrame
        The columns below, and `term`: the effect, group or regressor that a row is about. Named
        arms add `baseline`. Groups add `parameter`, the column that they are `by`, and its value
        in the `group`, as text. A second such column adds `by_2` and `group_2`.
    quantity : str or Series
        What is estimated, such as "ate".
    estimate : float or Series
        The estimate.
    std_error : float or Series
        Its standard error.
    ci_low : float or Series
        The lower end of its 95% interval.
    ci_high : float or Series
        The upper end.
    p_value : float or Series
        Of the hypothesis that the quantity is 0. It is two-sided unless the method says otherwise.

    Examples
    --------
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> result = forest.average_effect(by="urban")
    >>> result.estimate.round().to_dict()
    {'urban = 0': 1.0, 'urban = 1': 3.0}
    """

    @classmethod
    def of(cls, rows: Iterable[SummaryRow], **fields: Any) -> Any:
        """From rows that have the `COLUMNS`. `fields` are those that a subclass adds."""
        columns = list(zip(*rows, strict=True)) or [()] * len(COLUMNS)
        typed = [pd.array(text, "str") for text in columns[:2]] + list(np.array(columns[2:], float))
        return cls(pd.DataFrame(dict(zip(COLUMNS, typed, strict=True))), **fields)

    def against(self, baseline: str | None) -> Self:
        """With a column that names the baseline arm, if arms have names."""
        if baseline is None:
            return self
        return replace(self, table=self.table.assign(baseline=baseline))

    def grouped(self, groups: Iterable[tuple[str, dict[str, str]]]) -> Self:
        """With columns for each row's parameter, and its group's values by name."""
        lines = []
        for parameter, values in groups:
            lines.append(line := {"parameter": parameter})
            for number, (name, value) in enumerate(values.items(), 1):
                ending = f"_{number}" * (number > 1)
                line |= {f"by{ending}": name, f"group{ending}": value}
        return replace(self, table=self.table.join(pd.DataFrame(lines, dtype="str")))

    def _column(self, name: str) -> Any:
        if len(self.table) == 1:
            return self.table[name].item()
        keys = [key for key in ("term", "quantity") if self.table[key].is_unique]
        return self.table.set_index(keys[0] if keys else ["quantity", "term"], drop=False)[name]

    quantity = property(lambda self: self._column("quantity"))
    estimate = property(lambda self: self._column("estimate"))
    std_error = property(lambda self: self._column("std_error"))
    ci_low = property(lambda self: self._column("ci_low"))
    ci_high = property(lambda self: self._column("ci_high"))
    p_value = property(lambda self: self._column("p_value"))

    def plot(self, ax: Any = None) -> Any:
        """Draw the first 20 estimates, with their intervals.

        Parameters
        ----------
        {ax}

        Examples
        --------
        >>> result.plot().get_xlabel()
        'estimate, with its 95% interval'
        """
        return figures().intervals(self.table, ax=ax)


@dataclass(frozen=True, repr=False)
class Curve(Table):
    """Estimates along an axis, with a band of pointwise 95% intervals.

    Attributes
    ----------
    table : DataFrame
        A row for each `term` and `value` on the axis, with its `estimate`, `std_error`, `ci_low`
        and `ci_high`.
    axis : str
        What the values are.
    label : str
        What the estimates are.

    Examples
    --------
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> result = forest.along("urban", [0, 1])
    >>> result.axis, result.to_frame().estimate.round().tolist()
    ('urban', [1.0, 3.0])
    """

    axis: str
    label: str

    def plot(self, ax: Any = None) -> Any:
        """Draw a line and its band for each of the first 8 terms.

        Parameters
        ----------
        {ax}

        Examples
        --------
        >>> result.plot().get_xlabel()
        'urban'
        """
        return figures().band(self.table, self.axis, self.label, ax=ax)

    @classmethod
    def of(
        cls, values: Iterable[float], rows: Iterable[SummaryRow], axis: str, label: str
    ) -> "Curve":
        """From rows of estimates, and the value on the axis of each."""
        table = Estimates.of(rows).table.drop(columns=["quantity", "p_value"])
        table.insert(1, "value", list(values))
        return cls(table, axis, label)


@dataclass(frozen=True, repr=False)
class RankAverage(Estimates):
    """How well a ranking finds the large effects: `Estimates` of "autoc" and "qini".

    Attributes
    ----------
    table : DataFrame
        As in `Estimates`. The `term` names the priority.
    toc : Curve
        How far the effect in the top 10%, 20%, …, 100% of the rows exceeds the average effect.

    Examples
    --------
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> result = forest.rank_average_effect("urban")
    >>> result.quantity.tolist()
    ['autoc', 'qini']
    >>> round(result.toc.to_frame().set_index("value").estimate[0.5])  # 3 in towns, less 2
    1
    """

    toc: Curve

    def plot(self, ax: Any = None) -> Any:
        """Draw the TOC curve, with its band.

        Parameters
        ----------
        {ax}

        Examples
        --------
        >>> result.plot().get_xlabel()
        'share treated'
        """
        return self.toc.plot(ax)


@dataclass(frozen=True, repr=False)
class Importance(Table):
    """How much a forest's estimates depend on each covariate.

    Attributes
    ----------
    table : DataFrame
        The columns `covariate` and `importance`, in the covariates' order.

    Examples
    --------
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> result = forest.importance()
    >>> result.to_frame().set_index("covariate").importance.idxmax()
    'urban'
    """

    def plot(self, ax: Any = None) -> Any:
        """Draw a bar for each of the 20 most important covariates.

        Parameters
        ----------
        {ax}

        Examples
        --------
        >>> result.plot().get_xlabel()
        'importance'
        """
        return figures().bars(self.table, ax=ax)

"""The figures of a run's report. Each draws on `ax`, or on new axes, and returns them."""

import functools
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
import pandas as pd

from grf_pipeline.report.page import STYLE
from grf_pipeline.runtime.docstrings import fill_docstring

MOST_LINES = 8
MOST_BARS = 20


def _figure(draw: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(draw)
    def call(*arguments: Any, ax: Any = None, **keywords: Any) -> Any:
        with matplotlib.rc_context(STYLE):
            if ax is None:
                from matplotlib import pyplot

                ax = pyplot.subplots(layout="constrained")[1]
            draw(*arguments, ax=ax, **keywords)
            if len(ax.get_legend_handles_labels()[0]) > 1:
                ax.legend()
        return ax

    return fill_docstring(call)


def _label_rows(ax: Any, labels: Any) -> None:
    shortened = [text if len(text) < 45 else text[:42] + "…" for text in labels]
    ax.set_yticks(range(len(labels)), shortened)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.axvline(0, color="grey", lw=1)


@_figure
def intervals(table: pd.DataFrame, *, ax: Any = None) -> None:
    """Draw estimates with their 95% intervals. An unbounded interval is a dotted line.

    Parameters
    ----------
    table : DataFrame
        The `to_frame()` of `Estimates`. Its first 20 rows are drawn.
    {ax}

    Examples
    --------
    >>> from grf_pipeline.report import figures
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> ax = figures.intervals(forest.average_effect(by="urban").to_frame())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['urban = 0', 'urban = 1']
    """
    table = table[:MOST_BARS]
    varying = [key for key in ("quantity", "term") if table[key].nunique() > 1] or ["term"]
    ax.hlines(range(len(table)), table["ci_low"], table["ci_high"], color="C0")
    for unbounded in np.flatnonzero(np.isinf(table["ci_low"])):
        ax.axhline(unbounded, color="C0", linestyle="dotted")
    ax.plot(table["estimate"], range(len(table)), "o", color="C0")
    _label_rows(ax, [", ".join(parts) for parts in table[varying].to_numpy()])
    ax.set_xlabel("estimate, with its 95% interval")


@_figure
def band(table: pd.DataFrame, axis: str, label: str, *, ax: Any = None) -> None:
    """Draw a line and its 95% band for each term. A category's levels get error bars instead.

    Parameters
    ----------
    table : DataFrame
        The `to_frame()` of a `Curve`. Its first 8 terms are drawn.
    axis : str
        The label of the horizontal axis.
    label : str
        The label of the vertical axis.
    {ax}

    Examples
    --------
    >>> from grf_pipeline.report import figures
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> figures.band(forest.along("age").to_frame(), "age in years", "effect").get_ylabel()
    'effect'
    """
    for term, rows in list(table.groupby("term", sort=False))[:MOST_LINES]:
        if rows["value"].dtype.kind == "O":
            margins = rows["estimate"] - rows["ci_low"], rows["ci_high"] - rows["estimate"]
            ax.errorbar(list(rows["value"]), rows["estimate"], margins, fmt="o", label=f" {term}")
            ax.tick_params("x", rotation=60)
            continue
        (line,) = ax.plot(rows["value"], rows["estimate"], label=f" {term}")
        shading = {"color": line.get_color(), "alpha": 0.15, "lw": 0}
        ax.fill_between(rows["value"], rows["ci_low"], rows["ci_high"], **shading)
    ax.set(xlabel=axis, ylabel=label)


@_figure
def event_study(table: pd.DataFrame, axis: str, label: str, *, ax: Any = None) -> None:
    """`EventStudy.plot`"""
    ax.vlines(
        table["value"],
        table["band_low"],
        table["band_high"],
        lw=7,
        alpha=0.2,
        label="simultaneous band",
    )
    ax.vlines(table["value"], table["ci_low"], table["ci_high"], label="95% interval")
    ax.plot(table["value"], table["estimate"], "o", color="C0")
    ax.axhline(0, color="grey", lw=1)
    ax.set(xlabel=axis, ylabel=label)


@_figure
def cutoff(
    bins: pd.DataFrame, lines: pd.DataFrame, axis: str, label: str, *, ax: Any = None
) -> None:
    """`BinnedOutcome.plot`"""
    ax.plot(bins["value"], bins["mean"], "o", color="C0", markersize=3.5)
    for _, ends in lines.groupby("side"):
        ax.plot(ends["value"], ends["fitted"], color="C1")
    ax.axvline(lines["value"].iloc[0], color="grey", lw=1)
    ax.set(xlabel=axis, ylabel=label)


@_figure
def bars(table: pd.DataFrame, *, ax: Any = None) -> None:
    """Draw a bar for each of the 20 most important covariates.

    Parameters
    ----------
    table : DataFrame
        The `to_frame()` of an `Importance`.
    {ax}

    Examples
    --------
    >>> from grf_pipeline.report import figures
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> figures.bars(forest.importance().to_frame()).get_yticklabels()[0].get_text()
    'urban'
    """
    top = table.sort_values("importance", ascending=False, kind="stable")[:MOST_BARS]
    ax.barh(range(len(top)), top["importance"])
    _label_rows(ax, list(top["covariate"]))
    ax.set_xlabel("importance")


def _histograms(ax: Any, samples: dict[str, Any], label: str) -> None:
    drawn = list(samples.items())[:MOST_LINES]
    samples = {name: values[np.isfinite(values)] for name, values in drawn}
    pooled = np.concatenate(list(samples.values()))
    low, high = (pooled.min(), pooled.max()) if len(pooled) else (0, 1)
    pad = 1e-9 * abs(low) if high - low > 1e-9 * abs(low) else 0.1 * abs(low) or 0.5
    for name, values in samples.items():
        counts, edges = np.histogram(values, 40, (low - pad, high + pad))
        ax.stairs(counts, edges, fill=True, alpha=0.55, label=f" {name}")
    ax.set(xlabel=label, ylabel="rows")


@_figure
def distribution(estimates: pd.DataFrame, *, ax: Any = None) -> None:
    """Draw a histogram of the rows' estimates, for each of the first 8 parameters.

    Parameters
    ----------
    estimates : DataFrame
        What an estimator's `estimate` returns.
    {ax}

    Examples
    --------
    >>> from grf_pipeline.report import figures
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> figures.distribution(forest.estimate()).get_xlabel()
    'estimate'
    """
    groups = estimates.groupby("parameter", sort=False)["estimate"]
    _histograms(ax, {name: values.to_numpy() for name, values in groups}, "estimate")


@_figure
def overlap(forest: Any, *, ax: Any = None) -> None:
    """Draw the propensity of the first treated arm, among its rows and among the baseline's.

    Parameters
    ----------
    forest : estimator
        A fitted forest of effects, whose treatment is 0 or 1, or arms, without an instrument.
    {ax}

    Examples
    --------
    >>> from grf_pipeline.report import figures
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> len(figures.overlap(forest).patches)  # a histogram for each arm
    2
    """
    propensities(forest._answers, ax=ax)


@_figure
def propensities(answers: Any, *, ax: Any = None) -> None:
    """`overlap`, for a run's answers."""
    arms = answers.without_estimates.contrasts[0].require_arms("This figure")
    samples = {
        name: arms.propensity[1][member > 0]
        for name, member in zip(arms.names, arms.member, strict=True)
    }
    _histograms(ax, samples, f"chance of {arms.names[1]}")


@_figure
def balance(table: pd.DataFrame, *, ax: Any = None) -> None:
    """Draw how the arms differ in each covariate, before and after weighting.

    Parameters
    ----------
    table : DataFrame
        A forest's `balance().to_frame()`. The 20 rows that differ most before weighting are drawn.
    {ax}

    Examples
    --------
    >>> from grf_pipeline.report import figures
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> figures.balance(forest.balance().to_frame()).get_legend_handles_labels()[1]
    ['unadjusted', 'weighted']
    """
    top = table.sort_values("unadjusted", key=abs, ascending=False, kind="stable")[:MOST_BARS]
    for column, marker in (("unadjusted", "o"), ("weighted", "x")):
        ax.plot(top[column], range(len(top)), marker, label=column)
    several = table["term"].nunique() > 1
    _label_rows(ax, list(top["term"] + ": " + top["covariate"] if several else top["covariate"]))
    ax.set_xlabel("difference between arms, in standard deviations")


@_figure
def dependence(values: pd.Series, contributions: pd.Series, *, ax: Any = None) -> None:
    """Some rows' Shapley contributions, against one covariate. Blanks are drawn for a category."""
    if values.dtype == "category":
        common = values.isin(values.value_counts().index[:MOST_LINES])
        labels = values.astype(object).where(common, "others").mask(values.isna(), "blank")
        values = labels.str.slice(0, 20).sort_values()
    ax.plot(values.to_numpy(), contributions[values.index], "o", markersize=3, alpha=0.6)
    ax.axhline(0, color="grey", lw=1)
    ax.tick_params("x", rotation=30 * (values.dtype.kind in "OM"))
    ax.set(xlabel=values.name, ylabel=f"contribution to {contributions.name}")


@_figure
def agreement(table: pd.DataFrame, *, ax: Any = None) -> None:
    """Groups' effects in a trial, against those that a model predicted."""
    for name, rows in list(table.groupby("parameter", sort=False))[:MOST_LINES]:
        (dots,) = ax.plot(rows["predicted"], rows["estimate"], "o", label=f" {name}")
        ax.vlines(rows["predicted"], rows["ci_low"], rows["ci_high"], color=dots.get_color())
    ax.axline((table["predicted"].mean(),) * 2, slope=1, color="grey", lw=1)
    ax.set(xlabel="predicted effect", ylabel="effect in the trial")

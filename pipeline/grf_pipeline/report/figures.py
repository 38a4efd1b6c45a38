"""The figures of a run's report. Each draws on `ax`, or on new axes, and returns them."""

import functools
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
import pandas as pd

from grf_pipeline.report.page import STYLE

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

    return call


def _label_rows(ax: Any, labels: Any) -> None:
    ax.set_yticks(
        range(len(labels)), [text if len(text) < 45 else text[:42] + "…" for text in labels]
    )
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.axvline(0, color="grey", lw=1)


@_figure
def intervals(table: pd.DataFrame, *, ax: Any) -> None:
    """Estimates and 95% intervals, from rows of a summary."""
    table = table[:MOST_BARS]
    varying = [key for key in ("quantity", "term") if table[key].nunique() > 1] or ["term"]
    ax.hlines(range(len(table)), table["ci_low"], table["ci_high"], color="C0")
    for unbounded in np.flatnonzero(np.isinf(table["ci_low"])):
        ax.axhline(unbounded, color="C0", linestyle="dotted")
    ax.plot(table["estimate"], range(len(table)), "o", color="C0")
    _label_rows(ax, [", ".join(parts) for parts in table[varying].to_numpy()])
    ax.set_xlabel("estimate, with its 95% interval")


@_figure
def band(table: pd.DataFrame, axis: str, label: str, *, ax: Any) -> None:
    for term, rows in list(table.groupby("term", sort=False))[:MOST_LINES]:
        if rows["value"].dtype.kind == "O":
            margins = rows["estimate"] - rows["ci_low"], rows["ci_high"] - rows["estimate"]
            ax.errorbar(list(rows["value"]), rows["estimate"], margins, fmt="o", label=f" {term}")
            ax.tick_params("x", rotation=60)
            continue
        (line,) = ax.plot(rows["value"], rows["estimate"], label=f" {term}")
        ax.fill_between(
            rows["value"], rows["ci_low"], rows["ci_high"], color=line.get_color(), alpha=0.15, lw=0
        )
    ax.set(xlabel=axis, ylabel=label)


@_figure
def bars(table: pd.DataFrame, *, ax: Any) -> None:
    top = table.sort_values("importance", ascending=False, kind="stable")[:MOST_BARS]
    ax.barh(range(len(top)), top["importance"])
    _label_rows(ax, list(top["covariate"]))
    ax.set_xlabel("importance")


def _histograms(ax: Any, samples: dict[str, Any], label: str) -> None:
    samples = {
        name: values[np.isfinite(values)] for name, values in list(samples.items())[:MOST_LINES]
    }
    pooled = np.concatenate(list(samples.values()))
    low, high = (pooled.min(), pooled.max()) if len(pooled) else (0, 1)
    pad = 1e-9 * abs(low) if high - low > 1e-9 * abs(low) else 0.1 * abs(low) or 0.5
    for name, values in samples.items():
        ax.stairs(
            *np.histogram(values, 40, (low - pad, high + pad)),
            fill=True,
            alpha=0.55,
            label=f" {name}",
        )
    ax.set(xlabel=label, ylabel="rows")


@_figure
def distribution(estimates: pd.DataFrame, *, ax: Any) -> None:
    """A histogram for each parameter of what `estimate` returns."""
    groups = estimates.groupby("parameter", sort=False)["estimate"]
    _histograms(ax, {name: values.to_numpy() for name, values in groups}, "estimate")


@_figure
def overlap(forest: Any, *, ax: Any) -> None:
    """The propensity of the first treated arm, among its members and among the baseline's."""
    propensities(forest._answers, ax=ax)


@_figure
def propensities(answers: Any, *, ax: Any) -> None:
    """`overlap`, for a run's answers."""
    arms = answers.effects.contrasts[0].require_arms("This figure")
    samples = {
        name: arms.chance[1][member > 0]
        for name, member in zip(arms.names, arms.member, strict=True)
    }
    _histograms(ax, samples, f"chance of {arms.names[1]}")


@_figure
def balance(table: pd.DataFrame, *, ax: Any) -> None:
    """The least balanced rows of `forest.balance().to_frame()`."""
    top = table.sort_values("unadjusted", key=abs, ascending=False, kind="stable")[:MOST_BARS]
    for column, marker in (("unadjusted", "o"), ("weighted", "x")):
        ax.plot(top[column], range(len(top)), marker, label=column)
    several = table["term"].nunique() > 1
    _label_rows(ax, list(top["term"] + ": " + top["covariate"] if several else top["covariate"]))
    ax.set_xlabel("difference between arms, in standard deviations")

"""The report of a Monte Carlo study."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.special
from matplotlib.ticker import FuncFormatter, NullFormatter

from grf_pipeline.report.page import COLOURS, Section, number, picture, write_page
from grf_pipeline.solvers.base import Z_95
from grf_pipeline.studies.performance import groups, stack, studentise
from grf_pipeline.studies.study import Study

MOST_PANELS = 12
MOST_DOTS = 400
GUIDE_LINE = {"color": "grey", "ls": "--", "lw": 1}
TABLE = ["bias", "mse", "empirical_se", "model_se", "coverage", "coverage_of_mean", "width"]
TABLE += ["absolute_error", "relative_error", "normality_p_value", "unestimated", "seconds"]


class _Panels:
    """A panel for each design, parameter and grid point. Its x axis is n, or what else varies."""

    def __init__(self, study: Study) -> None:
        self.study, results = study, study.results
        varying = [key for key in study.plan.grid_keys if results[key].nunique() > 1]
        numeric = (key for key in varying if results[key].dtype.kind in "if")
        self.axis = next((key for key in numeric if results[key].gt(0).fillna(False).all()), "n")
        self.keys = ["design", *(key for key in varying if key != self.axis), "parameter"]
        self.done = results[results["failure"].isna()]
        self.scenarios = [labels for labels, _ in groups(self.done, self.keys)]
        names = results["method"].unique()
        self.colour = {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(names)}

    def _methods(self, table: pd.DataFrame, scenario: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in scenario.items():
            matches = table[key].isna() if pd.isna(value) else table[key].eq(value).fillna(False)
            table = table[matches]
        yield from table.groupby("method", sort=False)

    def _measure(self, name: str, scenario: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        table = self.study.performance
        return self._methods(table[table["measure"] == name].sort_values(self.axis), scenario)

    def _last(self, scenario: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for method, rows in self._methods(self.done, scenario):
            yield method, rows[rows[self.axis] == rows[self.axis].max()]

    def draw(self, panel: Callable[[Any, dict[str, Any]], None]) -> str:
        def titled(scenario: dict[str, Any], axes: Any) -> None:
            panel(axes, scenario)
            options = [f"{k} = {v}" for k, v in list(scenario.items())[1:-1] if not pd.isna(v)]
            title = f"{scenario['design']}: {scenario['parameter']}\n{', '.join(options)}"
            axes.set_title(title.strip(), wrap=True)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize=8)

        panels = [functools.partial(titled, scenario) for scenario in self.scenarios[:MOST_PANELS]]
        return picture(panels, 2 if len(panels) in (2, 4) else 3)

    def _log_axis(self, axes: Any) -> None:
        ticks = np.sort(self.done[self.axis].unique().astype(float))
        axes.set(xscale="log", xlim=(ticks[0] / 1.2, ticks[-1] * 1.2))
        axes.set(xlabel=self.axis, xticks=ticks, xticklabels=list(map(number, ticks)))
        axes.set_xticks([], minor=True)

    def error(self, axes: Any, scenario: dict[str, Any]) -> None:
        rates = {method: rows["value"].iloc[0] for method, rows in self._measure("rate", scenario)}
        for method, rows in self._measure("mse", scenario):
            x, y = rows[self.axis].to_numpy(float), rows["value"].to_numpy()
            label = method + (f" (rate {rates[method]:.2f})" if method in rates else "")
            style = "o" if method in rates else "o-"
            band = Z_95 * rows["mc_error"]
            axes.errorbar(x, y, band, fmt=style, ms=4, color=self.colour[method], label=label)
            if method in rates:
                fitted = np.log(y).mean() + rates[method] * (np.log(x) - np.log(x).mean())
                axes.plot(x, np.exp(fitted), color=self.colour[method], lw=1)
            if (y > 0).any():
                axes.set_yscale("log")
        self._log_axis(axes)
        low, high = axes.get_ylim()
        plain = FuncFormatter(lambda value, _: f"{value:.2g}")
        axes.yaxis.set_major_formatter(plain)
        axes.yaxis.set_minor_formatter(plain if high < 30 * low else NullFormatter())
        axes.set_ylabel("mean squared error")

    def coverage(self, axes: Any, scenario: dict[str, Any]) -> None:
        for method, rows in self._measure("coverage", scenario):
            x, y, band = rows[self.axis].to_numpy(float), rows["value"], Z_95 * rows["mc_error"]
            axes.errorbar(x, y, band, fmt="o-", ms=4, color=self.colour[method], label=method)
            axes.fill_between(x, y - band, y + band, color=self.colour[method], alpha=0.15, lw=0)
        axes.axhline(0.95, **GUIDE_LINE)
        self._log_axis(axes)
        axes.set_ylabel("coverage of the truth")

    def against_truth(self, axes: Any, scenario: dict[str, Any]) -> None:
        for method, rows in self._last(scenario):
            truth, estimate = (stack(rows, name).ravel() for name in ("truth", "estimate"))
            shown = np.random.default_rng(0).permutation(len(truth))[:MOST_DOTS]
            x, y = truth[shown], estimate[shown]
            axes.plot(x, y, ".", ms=3, alpha=0.5, color=self.colour[method], label=method)
        axes.axline((truth[0], truth[0]), slope=1, **GUIDE_LINE)
        axes.set(xlabel="truth", ylabel="estimate")

    def normal_quantiles(self, axes: Any, scenario: dict[str, Any]) -> None:
        for method, rows in self._last(scenario):
            scores = studentise(rows, self.study.plan.experiment.fresh_points)
            if count := min(100, np.isfinite(scores).sum()):
                levels = (np.arange(count) + 0.5) / count
                x, y = scipy.special.ndtri(levels), np.nanquantile(scores, levels)
                axes.plot(x, y, ".", ms=4, color=self.colour[method], label=method)
        axes.axline((0, 0), slope=1, **GUIDE_LINE)
        axes.set(xlabel="normal quantile", ylabel="studentised estimate")


def _table(study: Study) -> pd.DataFrame:
    keys, rows = ["design", "method", *study.plan.grid_keys, "parameter"], []
    listed = study.performance[study.performance["measure"].isin(TABLE)]
    for labels, measures in groups(listed, keys):
        cells = {
            row.measure: f"{row.value:.3g}"
            + ("" if np.isnan(row.mc_error) else f" ({row.mc_error:.1g})")
            for row in measures.itertuples()
        }
        rows.append(labels | {name.replace("_", " "): cells.get(name) for name in TABLE})
    return pd.DataFrame(rows).dropna(axis="columns", how="all")


def headline(study: Study) -> str:
    table, plan = study.performance, study.plan
    fits = table.loc[table["measure"] == "replications", "value"].sum()
    text = f"{fits:,.0f} fits finished, from {plan.replications:,} replications of each cell."

    def span(measure: str, form: str) -> str:
        ends = table.loc[table["measure"] == measure, "value"].agg(["min", "max"]).dropna()
        return " to ".join(dict.fromkeys(format(value, form) for value in ends))

    if rate := span("rate", ".2f"):
        text += f" Mean squared error goes as n to the power {rate}."
    if coverage := span("coverage", ".0%"):
        text += f" The 95% intervals cover the truth {coverage} of the time."
    if plan.experiment.headline:
        text += f" The average is refused {span('unestimated', '.0%')} of the time."
    return text


def _sections(study: Study) -> Iterator[Section]:
    panels = _Panels(study)
    if not (total := len(panels.scenarios)):
        return
    text = "Bars are 95% Monte Carlo intervals. A rate is the slope on these log axes."
    if total > MOST_PANELS:
        text += f" The figures show the first {MOST_PANELS} of {total} scenarios."
    yield Section("Error", text, figure=panels.draw(panels.error))
    text = "Bands are 95% Monte Carlo intervals. The dashed line is nominal."
    yield Section("Coverage", text, figure=panels.draw(panels.coverage))
    text = f"At the largest {panels.axis}."
    yield Section("Estimate against truth", text, figure=panels.draw(panels.against_truth))
    centre = "the truth" if study.plan.experiment.fresh_points else "their mean at each point"
    text += f" Estimates less {centre}, over their standard errors."
    yield Section("Normality", text, figure=panels.draw(panels.normal_quantiles))
    yield Section("Performance", "Monte Carlo errors are in brackets.", _table(study))


def write_report(study: Study, cautions: Sequence[str], path: Path) -> None:
    write_page(path, "Monte Carlo study", headline(study), cautions, list(_sections(study)))

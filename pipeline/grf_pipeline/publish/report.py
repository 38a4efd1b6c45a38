"""The report of a run or a prediction: the answer, the warnings, then the evidence."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from grf_pipeline.inference.results import without_groups
from grf_pipeline.publish.analysis import Analysis
from grf_pipeline.publish.manuscript import write_figures
from grf_pipeline.report import figures
from grf_pipeline.report.page import Section, number, picture, write_page

MOST_SENTENCES = 4
QUANTITIES = {
    "ate": "average effect",
    "att": "average effect on the treated",
    "atc": "average effect on the controls",
    "ato": "overlap-weighted effect",
    "late": "effect on compliers",
    "ate_trimmed": "average effect within the overlap",
    "late_trimmed": "effect on compliers within the overlap",
    "ate_at_cutoff": "effect at the cutoff",
    "late_at_cutoff": "effect on compliers at the cutoff",
    "difference_in_differences": "difference in differences, no covariates",
    "half_bandwidth": "with half the bandwidth",
    "double_bandwidth": "with twice the bandwidth",
    "lee_lower": "Lee's lower bound",
    "lee_upper": "Lee's upper bound",
    "2sls": "2SLS, no covariates",
    "least_squares": "least squares, no covariates",
    "autoc": "AUTOC",
    "qini": "Qini",
}
DRIFT = (
    "For values, the change is the share of the rows that has moved into or out of some range or "
    "set of levels. For an estimate, it is in standard deviations."
)
HEADINGS = {"std_error": "standard error", "ci_low": "95% from", "ci_high": "to", "p_value": "p"}


class Topic(NamedTuple):
    title: str
    text: str
    drawn: bool = True
    listed: bool = True


# The topics that come before the rows' own estimates, and those that come after.
LEADING = {
    "actions": Topic(
        "Actions under the budget",
        "actions.parquet has each row's. The sum of estimates may flatter; see the expected gain.",
        drawn=False,
    ),
    "expected gain": Topic(
        "Expected gain",
        "In total, before cost. It rests on how the training rows' effects followed their "
        "estimates, and assumes that these rows respond as those did.",
        drawn=False,
    ),
    "coefficients": Topic(
        "Coefficients",
        "Standard errors are robust, and clustered if there are clusters.",
        drawn=False,
    ),
    "averages": Topic(
        "Average effects",
        "The first is the headline. The others are for other populations, or for comparison.",
    ),
    "parameter averages": Topic(
        "Average parameters", "Each is debiased, and averaged over the training rows.", drawn=False
    ),
    "attrition": Topic(
        "Blank outcomes",
        "The share of blanks among the treated, less that among the others. In a trial, Lee's "
        "bounds hold for those who would be seen in either arm.",
        drawn=False,
    ),
    "binned outcome": Topic(
        "At the cutoff",
        "Points are the outcome's means in bins. The lines span the bandwidth.",
        listed=False,
    ),
    "event study": Topic(
        "Event study",
        "Each cohort is compared with its last untreated period. Before the start, the estimates "
        "should be near 0. The wide band holds all the true values at once, 95% of the time.",
    ),
    "earlier trends": Topic(
        "Trends before the start",
        "The largest t statistic before the start. A small p-value casts doubt on parallel trends.",
        drawn=False,
    ),
    "cohorts": Topic("Effect by cohort", "A cohort is the units that start in the same period."),
    "dose response": Topic(
        "Outcome by dose",
        "The mean outcome if everyone had that dose. The band is a pointwise 95% interval.",
    ),
    "quantile effects": Topic(
        "Effect on quantiles",
        "How the outcome's quantiles would differ, if everyone were in one arm or the other.",
    ),
    "sensitivity": Topic(
        "Sensitivity to confounding",
        "An unseen confounder that explained the robustness value's share of both the outcome and "
        "the treatment could account for the whole effect. Bounds hold at the stated shares.",
        drawn=False,
    ),
    "levels": Topic(
        "Outcome under each arm",
        "The mean outcome if everyone were in that arm. Lift is the effect over the baseline.",
        drawn=False,
    ),
}
FOLLOWING = {
    "heterogeneity": Topic(
        "Does the effect vary?",
        "Each fold is ranked by a forest on earlier folds. The curve is how far the effect "
        "among the top-ranked share exceeds the average; AUTOC is its area. "
        "P-values are one-sided.",
    ),
    "groups": Topic(
        "Effect by predicted group",
        "Groups are quantiles of held-out predictions, from lowest to highest.",
    ),
    "calibration": Topic(
        "Calibration",
        "Both coefficients are 1 if the out-of-bag estimates are right on average (mean) "
        "and in their spread (differential). P-values are one-sided.",
        drawn=False,
    ),
    "projection": Topic(
        "Best linear projection",
        "The linear function of these columns that is closest to the effect.",
        drawn=False,
    ),
    "priority": Topic(
        "Your own ranking",
        "How far the effect among the top-ranked share exceeds the average.",
    ),
    "policy": Topic(
        "Whom to treat",
        "The rule was learnt on half of the data. Values are net gains per row on the other half.",
        drawn=False,
    ),
    "gain": Topic(
        "Gain against budget",
        "Rows are treated in order of held-out effect per unit of cost. Gain is before cost.",
        listed=False,
    ),
    "drivers": Topic(
        "What drives the effect",
        "Each point is a training row's Shapley contribution: how far that covariate moves its "
        "estimate from the average. They describe the fit, not causes.",
        drawn=False,
    ),
    "importance": Topic(
        "What the fit relies on",
        "Shares of the trees' top splits and of any trend. They describe the fit, not causes.",
        listed=False,
    ),
    "refit importance": Topic(
        "What each covariate adds",
        "The share of the estimates' variance that changes when a forest is grown without it.",
        listed=False,
    ),
    "along": Topic(
        "Along one covariate",
        "The other covariates are held at their medians. The band is a pointwise 95% interval.",
        listed=False,
    ),
    "tuning": Topic(
        "Tuning trials",
        "Loss is relative to a constant, and lower is better.",
        drawn=False,
    ),
    "previous run": Topic(
        "Since the previous run",
        "The errors take the two samples as independent. If they share rows, they are too large.",
        drawn=False,
    ),
    "previous drift": Topic("Drift since the previous run", DRIFT, drawn=False),
    "drift": Topic("Drift since training", DRIFT, drawn=False),
}


def with_interval(row: Any) -> str:
    if np.isinf(row.ci_low):
        return f"{number(row.estimate)}, but the instrument is too weak to rule out any value"
    ends = f" (95% interval {number(row.ci_low)} to {number(row.ci_high)})"
    return number(row.estimate) + ("" if pd.isna(row.ci_low) else ends)


def show_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def _spread(estimates: pd.DataFrame) -> Iterator[str]:
    estimates = estimates[estimates["status"] != "no_overlap"]
    by_parameter = list(estimates.groupby("parameter", sort=False)["estimate"])
    for name, values in by_parameter[:MOST_SENTENCES]:
        low, middle, high = map(number, values.quantile([0.1, 0.5, 0.9]))
        if middle:
            spread = f"between {low} and {high} for 80% of the rows"
            yield f"The estimate of {name} is {middle} at the median, and {spread}."
        else:
            yield f"No row has an estimate of {name}."


def headline(analysis: Analysis) -> list[str]:
    """The answer in plain sentences."""
    return [*_findings(analysis), *_decisions(analysis.results)]


def _decisions(results: dict[str, Any]) -> Iterator[str]:
    if "actions" in results:
        treated = results["actions"].table[1:]
        rows, cost = treated["rows"].sum(), number(treated["cost"].sum())
        yield f"The budget treats {rows:,} rows, at a cost of {cost}."
    if "expected gain" in results:
        yield f"The expected gain is {with_interval(results['expected gain'])}."


def _findings(analysis: Analysis) -> list[str]:
    results, outcomes = analysis.results, analysis.scorer.facts.roles["outcome"]
    if "coefficients" in results:
        rows = results["coefficients"].table.query("quantity == 'coefficient'")[:MOST_SENTENCES]
        return [f"The estimate of {r.term} is {with_interval(r)}." for r in rows.itertuples()]
    if "averages" not in results:
        return list(_spread(analysis.estimates))
    rows = results["averages"].table.drop_duplicates("term")[:MOST_SENTENCES]
    baseline = analysis.answers.model.baseline
    on = f" against {baseline}" * bool(baseline)
    on += f" on {outcomes[0]}" * (len(outcomes) == 1)
    sentences = [
        f"The {QUANTITIES[r.quantity]} of {r.term}{on} is {with_interval(r)}."
        for r in rows.itertuples()
    ]
    sentences += analysis.left_out[:MOST_SENTENCES]
    if "heterogeneity" in results:
        tests = results["heterogeneity"].table.query("quantity == 'autoc'")["p_value"].fillna(1)
        p_value = min(1.0, tests.min() * len(tests))  # Bonferroni, for several effects
        verdict = "show that it varies" if p_value < 0.05 else "give no clear sign that it varies"
        sentences.append(f"Held-out data {verdict} with the covariates ({show_p_value(p_value)}).")
    return sentences


def _in_words(table: pd.DataFrame) -> pd.DataFrame:
    phrases = [QUANTITIES.get(name, name.replace("_", " ")) for name in table["quantity"]]
    return table.assign(quantity=phrases)


def _p_value_cell(p: float) -> str:
    return "< 0.001" if p < 0.001 else "" if pd.isna(p) else f"{p:.3f}"


def _readable(table: pd.DataFrame) -> pd.DataFrame:
    if "quantity" in table:
        table = _in_words(table).assign(p_value=list(map(_p_value_cell, table["p_value"])))
    return without_groups(table).rename(columns=HEADINGS)


def _dependence(reach: float, values: pd.Series, contributions: pd.Series, ax: Any) -> None:
    figures.dependence(values, contributions, ax=ax)
    if reach > 0:
        ax.set_ylim(-1.1 * reach, 1.1 * reach)


def facts_section(facts: dict[str, Any]) -> Section:
    settings = pd.DataFrame({"setting": list(facts), "value": list(map(str, facts.values()))})
    return Section("This run", table=settings)


def section_on(name: str, topic: Topic, result: Any) -> Section:
    title, text, drawn, listed = topic
    table = _readable(result.table) if listed else None
    if name == "averages":  # its figure is labelled by quantity
        result = type(result)(_in_words(result.table))
    figure = picture([result.plot], 1) if drawn else None
    if panels := getattr(result, "panels", None):
        reach = max(own.abs().max() for _, own in panels)  # one scale, or noise would look large
        figure = picture([functools.partial(_dependence, reach, *panel) for panel in panels])
    return Section(title, text, table, figure, getattr(result, "rules", []))


def _sections(analysis: Analysis, facts: dict[str, Any]) -> Iterator[Section]:
    results = analysis.results

    def sections_on(topics: dict[str, Topic]) -> list[Section]:
        return [section_on(name, topics[name], results[name]) for name in topics if name in results]

    yield from sections_on(LEADING)
    if "coefficients" not in results:
        figure = picture([lambda ax: figures.distribution(analysis.estimates, ax=ax)], 1)
        text = " ".join([*_spread(analysis.estimates), "Part of any spread is noise."])
        yield Section("Estimates by row", text, figure=figure)
    by_group = {name: Topic(f"Effect {name}", "") for name in results if name.startswith("by ")}
    yield from sections_on(by_group | FOLLOWING)
    if "balance" in results:
        panels = [
            lambda ax: figures.propensities(analysis.answers, ax=ax),
            lambda ax: figures.balance(results["balance"].table, ax=ax),
        ]
        text = (
            "Both arms should occur at every chance, and weighting should bring "
            "the differences near 0."
        )
        yield Section("Overlap and balance", text, figure=picture(panels))
    yield from sections_on({"checks": Topic("Checks", "", drawn=False)})
    yield facts_section(facts)


def write_report(
    analysis: Analysis, title: str, cautions: Sequence[str], facts: dict[str, Any], path: Path
) -> None:
    sections = list(_sections(analysis, facts))
    write_page(path, title, " ".join(headline(analysis)), cautions, sections)
    write_figures(sections, path.parent / "figures")

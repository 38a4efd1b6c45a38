"""The summary and the report of `grf evaluate`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.publish.manuscript import write_figures
from grf_pipeline.publish.report import (
    DRIFT,
    MOST_SENTENCES,
    QUANTITIES,
    Topic,
    facts_section,
    section_on,
    show_p_value,
    with_interval,
)
from grf_pipeline.report import figures
from grf_pipeline.report.page import Section, picture, write_page
from grf_pipeline.scoring.evaluation import DIFFERENCE, MODEL

LEVEL = 0.05
TOPICS = {
    "ranking": Topic(
        "Does it find the large effects?",
        "The curve is how far the effect among the top-ranked share exceeds the average. AUTOC is "
        "its area, and Qini gives more weight to large shares. Both are 0 for a useless ranking.",
    ),
    "groups": Topic(
        "Predicted against observed",
        "Groups are quantiles of the model's estimates. On the line, the trial bears them out.",
        drawn=False,
    ),
    "calibration": Topic(
        "Calibration",
        "Both coefficients are 1 if the estimates are right on average (mean) and in their spread "
        "(differential). P-values are one-sided, against 0.",
        drawn=False,
    ),
    "errors": Topic(
        "Which is closer?",
        "By how much the model's mean squared error is below that of the other.",
        drawn=False,
    ),
    "policy": Topic(
        "What acting on it gains",
        "Per row. Without a budget, a row is treated if its estimate exceeds its cost, and gains "
        "are net of cost. With one, they are before cost. The rule is the run's policy tree.",
        drawn=False,
    ),
    "averages": Topic("This trial's average effect", "", drawn=False),
    "drift": Topic("Drift since training", DRIFT, drawn=False),
}


def _clear_signs(autoc: pd.DataFrame, term: str) -> tuple[set[float], str]:
    """Those of the effects whose AUTOC is clearly not 0, by Bonferroni's rule; and the p-value."""
    rows = autoc[(autoc["term"] == term) | autoc["term"].str.endswith(f": {term}")]
    p_values = (rows["p_value"].fillna(1) * len(rows)).clip(upper=1)
    return set(np.sign(rows["estimate"][p_values < LEVEL])), show_p_value(p_values.min())


def verdict(results: dict[str, Any]) -> tuple[str, str]:
    """A word for programs and a sentence, on the model against the other one."""
    signs, p_value = _clear_signs(results["ranking"].table.query("quantity == 'autoc'"), DIFFERENCE)
    word, sentence = {
        (): ("unclear", "Neither model is clearly better at finding the large effects"),
        (1,): ("better", "The model is better than the other at finding the large effects"),
        (-1,): ("worse", "The model is worse than the other at finding the large effects"),
        (-1, 1): (
            "mixed",
            "The model is better than the other for some effects, and worse for some",
        ),
    }[tuple(sorted(map(int, signs)))]
    return word, f"{sentence} ({p_value})."


def headline(results: dict[str, Any]) -> list[str]:
    signs, p_value = _clear_signs(results["ranking"].table.query("quantity == 'autoc'"), MODEL)
    finding = "give no clear sign that the model finds the large effects"
    if signs:
        finding = "show that the model " + (
            "finds the large effects" if 1 in signs else "ranks backwards"
        )
    sentences = [verdict(results)[1]] if "errors" in results else []
    sentences.append(f"These data {finding} ({p_value}).")
    if "policy" in results:
        first = next(results["policy"].table.itertuples())
        sentences.append(f"Acting on it gains {with_interval(first)} per row.")
    rows = results["averages"].table[:MOST_SENTENCES].itertuples()
    return sentences + [
        f"The {QUANTITIES[r.quantity]} of {r.term} is {with_interval(r)}." for r in rows
    ]


def _sections(results: dict[str, Any], facts: dict[str, Any]) -> Iterator[Section]:
    for name in filter(results.__contains__, TOPICS):
        section = section_on(name, TOPICS[name], results[name])
        if name == "groups":
            section.figure = picture(
                [lambda ax: figures.agreement(results["groups"].table, ax=ax)], 1
            )
        yield section
    yield facts_section(facts)


def write_evaluation(
    results: dict[str, Any], cautions: Sequence[str], facts: dict[str, Any], folder: Path
) -> pd.DataFrame:
    """Gives the summary."""
    tables = [results[name].table for name in TOPICS if name in results.keys() - {"drift"}]
    summary = pd.concat(tables, ignore_index=True)
    summary.to_parquet(folder / "summary.parquet", index=False)
    (folder / "tables").mkdir(exist_ok=True)
    results["ranking"].toc.table.to_parquet(folder / "tables/toc.parquet", index=False)
    results["drift"].table.to_parquet(folder / "tables/drift.parquet", index=False)
    sections, title = list(_sections(results, facts)), f"Evaluation on {facts['data']}"
    write_page(folder / "report.html", title, " ".join(headline(results)), cautions, sections)
    write_figures(sections, folder / "figures")
    return summary

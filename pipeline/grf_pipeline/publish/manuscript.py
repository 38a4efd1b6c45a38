"""A run's tables as LaTeX and CSV, and its figures as vector files, to paste into a paper."""

import base64
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from grf_pipeline.inference.results import without_groups
from grf_pipeline.report.page import Section, number
from grf_pipeline.runtime.redaction import escape_controls

# Each table, and the results that it gathers, by how their names start.
TABLES = {
    "balance": ("balance",),
    "main_effects": (
        "averages",
        "parameter averages",
        "coefficients",
        "cohorts",
        "attrition",
        "quantile effects",
    ),
    "heterogeneity": ("by ", "groups", "projection", "calibration", "heterogeneity"),
    "sensitivity": ("sensitivity",),
    "event_study": ("event study",),
    "dose_response": ("dose response",),
}
FORMULA = re.compile(r"^(?=\s*[=+\-@])")  # where a spreadsheet would start one
# pandas escapes the rest. A bracket at the start of a line would be an argument of the last \\.
FOR_LATEX = {"<": "$<$", ">": "$>$", "|": "$|$", "−": "$-$", "≤": r"$\le$", "\n[": "\n{[}"}


def _as_text(value: Any) -> Any:
    return FORMULA.sub("'", escape_controls(value)) if isinstance(value, str) else value


def as_latex(table: pd.DataFrame) -> str:
    """A tabular that needs the booktabs package."""
    cells = table.map(lambda value: " ".join(escape_controls(number(value)).split()))
    cells = cells.reset_index(drop=True).rename(columns=lambda name: name.replace("_", " "))
    alignment = "".join("r" if kind.kind in "iuf" else "l" for kind in table.dtypes)
    styled = cells.style.hide().format(escape="latex")
    text = styled.to_latex(column_format=alignment, hrules=True)
    for plain, command in FOR_LATEX.items():
        text = text.replace(plain, command)
    return text


def write_tables(results: Mapping[str, Any], folder: Path) -> None:
    for title, starts in TABLES.items():
        names = [name for start in starts for name in results if name.startswith(start)]
        if parts := [results[name].table for name in names]:
            table = without_groups(pd.concat(parts, ignore_index=True))
            table.map(_as_text).to_csv(folder / f"{title}.csv", index=False)
            (folder / f"{title}.tex").write_text(as_latex(table), encoding="utf-8")


def write_figures(sections: Iterable[Section], folder: Path) -> None:
    """Each is named after its section of the report."""
    folder.mkdir()
    for section in (section for section in sections if section.figure):
        stem = "_".join(re.findall("[a-z0-9]+", section.title.lower()))[:80]
        while (path := folder / f"{stem}.svg").exists():
            stem += "_"
        path.write_bytes(base64.b64decode(str(section.figure).partition(",")[2]))

"""One self-contained page: a headline, warnings, then sections of text, figures and tables."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import matplotlib.rcsetup
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from grf_pipeline.runtime.redaction import escape_controls, redact

MOST_TABLE_ROWS = 600
COLOURS = ["#0b6aa2", "#d55e00", "#009e73", "#8a4fa3", "#b58900", "#555555", "#56b4e9", "#cc79a7"]
STYLE: dict[Any, Any] = {
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser's fonts draw the text, whatever its script
    "svg.hashsalt": "grf",
    "text.parse_math": False,  # a dollar sign in a column's name is only a dollar sign
}


@dataclass
class Section:
    title: str
    text: str = ""
    table: pd.DataFrame | None = None
    figure: str | None = None  # what `picture` returns
    points: Sequence[str] = ()


def picture(panels: Sequence[Callable[[Any], object]], columns: int = 2) -> str:
    """Call each panel on its own axes, and return the figure as a data URL."""
    columns = min(columns, len(panels))
    rows, buffer = -(-len(panels) // columns), io.StringIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        size = (6.0, 3.3) if columns == 1 else (9.6, 3.1 * rows)
        figure = Figure(figsize=size, layout="constrained")
        for position, panel in enumerate(panels, start=1):
            panel(figure.add_subplot(rows, columns, position))
        no_metadata = dict.fromkeys(["Creator", "Date", "Type", "Format"])
        figure.savefig(buffer, format="svg", metadata=no_metadata)
    svg = escape_controls(buffer.getvalue())  # XML forbids them, and a browser would draw nothing
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def number(value: Any) -> str:
    """Four significant digits, without an exponent for ordinary sizes."""
    if value is None or pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_) or not isinstance(value, int | float | np.number):
        return str(value)
    return f"{value:,.0f}" if 1000 <= abs(float(value)) < 1e15 else f"{value:.4g}"


def _shareable(value: Any) -> Any:
    return escape_controls(redact(value)) if isinstance(value, str) else value


def write_page(
    path: Path, title: str, headline: str, cautions: Sequence[str], sections: Sequence[Section]
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("grf_pipeline.report", "."),
        autoescape=True,
        trim_blocks=True,
        finalize=_shareable,
    )
    environment.filters["number"] = number
    text = environment.get_template("page.html").render(
        title=title, headline=headline, cautions=cautions, sections=sections, most=MOST_TABLE_ROWS
    )
    path.write_text(text, encoding="utf-8")

"""Can I trust this on data like mine? Keep a file's covariates, and plant a known effect."""

from pathlib import Path
from typing import Any

import pandas as pd
from numpy.random import Generator
from scipy.special import expit

from grf_pipeline.runtime.errors import blaming, suggest
from grf_pipeline.studies.designs.paper import Draw, assign_treatment
from grf_pipeline.tables.columns import select
from grf_pipeline.tables.identifiers import default_covariates
from grf_pipeline.tables.kinds import read_covariate
from grf_pipeline.tables.reading.files import Source


def _typed(column: pd.Series) -> Any:
    covariate = read_covariate(column)
    return pd.Categorical(column) if covariate.kind == "category" else covariate.values


def read_covariates(path: Path, names: list[str] | None) -> pd.DataFrame:
    table = Source(path, names or [], only_named=True).read()
    with blaming(path):
        table = select(table, names or default_covariates(table)[0])
        return pd.DataFrame({name: _typed(column) for name, column in table.items()})


def _position(table: pd.DataFrame, name: str) -> Any:
    """Each row's rank in a column, from −1 to 1. Blanks sit in the middle."""
    if name not in table:
        raise ValueError(f"{name!r} is not among the covariates. {suggest(name, table.columns)}")
    column = table[name].cat.codes if table[name].dtype == "category" else table[name]
    return ((2 * column.rank() - 1) / column.count() - 1).fillna(0).to_numpy()


def planted(
    n: int,
    random: Generator,
    table: Any,
    modifier: str | None = None,
    confounder: str | None = None,
    effect: float = 1.0,
    heterogeneity: float = 1.0,
    confounding: float = 1.0,
    noise: float = 1.0,
    *,
    testing: bool = False,
) -> Draw:
    """Draw n rows of `table`, without replacement unless they are test points.

    With u and v the ranks of the `modifier` and `confounder` (by default the first and last
    columns), τ = effect + heterogeneity × u, e = logistic(confounding × v) and
    Y = confounding × v + (W − ½)τ + noise × ε.
    """
    if n > len(table) and not testing:
        raise ValueError(f"n = {n:,} exceeds the file's {len(table):,} rows")
    rows = random.choice(len(table), n, replace=testing)
    truth = effect + heterogeneity * _position(table, modifier or table.columns[0])[rows]
    base = confounding * _position(table, confounder or table.columns[-1])[rows]
    return assign_treatment(table.iloc[rows], base, truth, expit(base), noise, random)

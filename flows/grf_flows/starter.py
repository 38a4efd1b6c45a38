"""`grf init`: a commented starter config for a file."""

import json
from pathlib import Path

import pandas as pd

from grf_pipeline.disk.locations import anchor
from grf_pipeline.errors import InputError
from grf_pipeline.tables.files import Source
from grf_pipeline.tables.kinds import read_covariate

TEMPLATE = """\
# Columns, from the first {rows:,} rows:
{columns}
seed = 0

[data]
path = {path}
outcome = {outcome} # a guess: check it
{treatment}
# cluster = "" # rows that share a value are not independent
# id = "" # copied to the outputs
# covariates = [] # by default, every column without another role
# categorical = [] # covariates whose numbers are only labels

[model]
moment = "{moment}" # or causal, mean, instrumental, quantile, survival, …

[forest]
n_estimators = 2000

[output]
path = {output}"""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _describe(column: pd.Series) -> tuple[str, int]:
    """Its type in words, and its number of blanks."""
    try:
        kind, values, labels = read_covariate(column)
    except InputError as error:
        return f"unusable as it is. {' '.join(str(error).split())}", 0
    numbers = pd.Series(values)
    binary = kind == "number" and set(numbers.dropna()) == {0, 1}
    words = "0 or 1" if binary else f"category, {len(labels):,} levels" if labels else kind
    return words, int(numbers.isna().sum())


def starter(data: str) -> str:
    table = next(Source(path := anchor(data, Path()), ()).batches())
    found = {name: _describe(table[name]) for name in table if name not in table.attrs["index"]}
    lines = (
        f"#   {_quoted(name)}: {words}" + f", {blanks:,} blank" * (blanks > 0)
        for name, (words, blanks) in found.items()
    )
    numbers, binary = (
        [name for name in found if found[name] == (kind, 0)] for kind in ("number", "0 or 1")
    )
    outcome = (numbers or binary or list(found))[-1]
    treatments = [name for name in binary if name != outcome]
    return TEMPLATE.format(
        rows=len(table),
        columns="\n".join(lines),
        path=_quoted(path),
        outcome=_quoted(outcome),
        treatment=f"treatment = {_quoted(treatments[-1])} # a guess: check it"
        if treatments
        else '# treatment = ""',
        moment="causal" if treatments else "mean",
        output=_quoted(f"runs/{Path(path).name.partition('.')[0].strip('*') or 'first'}"),
    )

"""`grf init`: a commented starter config for a file."""

import json
from pathlib import Path

from grf_flows.guesses import Column, guess_id, guess_roles
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.locations import anchor
from grf_pipeline.tables.identifiers import default_covariates, why_identifier
from grf_pipeline.tables.reading.files import Source

TEMPLATE = """\
# Columns, from the first {rows:,} rows:
{columns}{notes}
seed = 0

[data]
path = {path}
{guesses}
# cluster = "" # rows that share a value are not independent
# covariates = [] # by default, every column that has no other role and is no id
# categorical = [] # covariates whose numbers are only labels

[model]
moment = "{moment}" # or causal, mean, instrumental, quantile, survival, …

[forest]
# n_estimators = 2000

[output]
path = {output}"""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _describe(column: Column) -> str:
    text = column.kind
    if column.kind == "category":
        text += f", {column.levels:,} levels"
    elif column.binary:
        text = "0 or 1"
    return text + f", {column.blanks:,} blank" * (column.blanks > 0)


def _guess(key: str, value: str | None, otherwise: str = "") -> str:
    return f"{key} = {_quoted(value)} # a guess: check it" if value else f'# {key} = ""{otherwise}'


def _moment(treatment: Column | None) -> str:
    if treatment is None:
        return "mean"
    return "multi_arm" if treatment.kind == "category" and not treatment.binary else "causal"


def starter(data: str) -> str:
    """A config for `grf run`, with a guess at each role and a comment on each column."""
    notes: list[Caution] = []
    warn, path = Context(warnings=notes).warn, anchor(data, Path())
    table = next(Source(path, (), preview=True, warn=warn).batches())
    names, left_out = default_covariates(table)
    columns = [Column.of(table[name], warn) for name in names]
    outcome, treatment = guess_roles(columns)
    if not columns:
        raise InputError(f"{path}: it holds only ids and row numbers, so none can be an outcome.")
    others = [column for column in columns if column is not treatment]
    outcome = outcome or (others or columns)[-1]
    treatment = None if treatment is outcome else treatment
    index = [name for name in table.attrs["index"] if name in table]
    stored = {name: why_identifier(table[name]) or "" for name in index}
    guesses = [
        *([_guess("sheet", table.attrs["sheet"])] if table.attrs["sheet"] else []),
        _guess("outcome", outcome.name),
        _guess("treatment", treatment.name if treatment else None),
        _guess("id", guess_id(left_out | stored), " # copied to the outputs"),
    ]
    if outcome.blanks or (treatment and treatment.blanks):
        guesses.append("# drop_blank = true # without it, a blank outcome or treatment is an error")
    described = {column.name: _describe(column) for column in columns}
    described |= {name: f"{what}, so no covariate" for name, what in left_out.items()}
    order = [name for name in (*table, *table.attrs["composite"]) if name in described]
    return TEMPLATE.format(
        rows=len(table),
        columns="\n".join(f"#   {_quoted(name)}: {described[name]}" for name in order),
        notes="".join(f"\n# {' '.join(note.split())}" for note in notes),
        path=_quoted(path),
        guesses="\n".join(guesses),
        moment=_moment(treatment),
        output=_quoted(f"runs/{Path(path).name.partition('.')[0].strip('*') or 'first'}"),
    )

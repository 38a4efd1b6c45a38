"""From a config's [data] and its file to the arguments of a fit."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from grf_flows.config import DataSection, RunConfig
from grf_kernels.arrays import Counts, Flags
from grf_pipeline.estimators.forest import Forest
from grf_pipeline.inference.attrition import attrition
from grf_pipeline.publish.needs import require_memory
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.errors import InputError, blaming, suggest
from grf_pipeline.tables.cell_text import normalised_text
from grf_pipeline.tables.columns import (
    blank_labels,
    column_names,
    find_column,
    finite_columns,
    normalised_name,
    select,
)
from grf_pipeline.tables.frequencies import observations, read_counts
from grf_pipeline.tables.identifiers import default_covariates
from grf_pipeline.tables.reading.files import Source
from grf_pipeline.tables.sample import ALL_ROLES, scrambled

UNEVEN_ATTRITION = 0.05  # a p-value
MOST_FOR_ATTRITION = 2_000_000  # rows of a partitioned table
NUISANCE_KEYS = ("outcome_hat", "treatment_hat", "instrument_hat")
FIT_KEYS = (*ALL_ROLES, "controls", "cluster", "sample_weight", *NUISANCE_KEYS)


def training_source(config: RunConfig, warn: Warn) -> Source:
    """The training file. If the config names the covariates, no other column is read."""
    data = config.data
    wanted = data.names(*FIT_KEYS, "frequency", "id", "covariates", "categorical")
    wanted += config.analysed_columns
    labels = data.names("id", "cluster", "unit", "fixed_effects", "categorical")
    return data.source(wanted, labels, warn=warn, only_named=bool(data.covariates))


def read_whole(source: Source) -> pd.DataFrame:
    if not source.only_named:
        remedy = "Fit on a sample, and score the rest with grf predict."
        require_memory(source.stored_bytes(), f"Reading {source.path}", remedy)
    return source.read()


def read_observations(source: Source, frequency: str) -> tuple[pd.DataFrame, Counts]:
    """A table of counts, expanded; and each observation's row in it."""
    table = read_whole(source)
    with blaming(source.path):
        rows = observations(read_counts(select(table, [frequency])))
    return table.iloc[rows].reset_index(drop=True), rows


def choose_covariates(
    table: pd.DataFrame, config: RunConfig, warn: Warn
) -> tuple[list[str], dict[str, str]]:
    """The covariates' names, and the columns that the default leaves out, with why."""
    data = config.data
    if data.covariates is not None:
        return data.names("covariates"), {}
    roles = [find_column(table, name) for name in data.names(*FIT_KEYS, "frequency", "id")]
    filtered = [find_column(table, name) for name in own.names] if (own := data.row_filter) else []
    roles += [name for name in filtered if table[name].nunique(dropna=False) == 1]
    meant = set(map(normalised_name, data.names("categorical") + config.analysis.names("along")))
    keep = [name for name in table if normalised_name(name) in meant] if meant else []
    names, left_out = default_covariates(table, roles, keep)
    if left_out:
        listed = ", ".join(f"{name!r} ({reason})" for name, reason in left_out.items())
        message = f"Left out of the covariates: {listed}. To choose, set data.covariates."
        needed = (
            isinstance(config.estimator, Forest) and not config.specification.moment.whole_design
        )
        if needed and not names:
            raise InputError(f"No covariate remains. {message}")
        warn(Caution("columns_left_out", message))
    return names, left_out


def filled_rows(table: pd.DataFrame, data: DataSection) -> Flags | None:
    """With data.drop_blank: the rows that have every role, their weight and their cluster."""
    if not data.drop_blank:
        return None
    blank = [
        column.isna() if column.dtype.kind in "biufmM" else normalised_text(column).isna()
        for _, column in select(table, data.names(*ALL_ROLES, "sample_weight")).items()
    ]
    blank += [blank_labels(labels) for _, labels in select(table, data.names("cluster")).items()]
    return ~np.any(blank, axis=0)


def warn_of_dropped(count: int, warn: Warn) -> None:
    if count:
        warn(
            Caution(
                "rows_dropped",
                f"Dropped {count:,} row(s) with a blank outcome, other role, cluster or weight.",
            )
        )


def attrition_rows(config: RunConfig, rows: int, warn: Warn) -> pd.DataFrame:
    """What `study_attrition` needs of a partitioned table, which had so many `rows` when read."""
    data, parts, first = config.data, [], 0
    names, share = data.names(*ALL_ROLES, "cluster", "sample_weight"), MOST_FOR_ATTRITION / rows
    for table in data.source(names, data.names("cluster"), warn=warn).batches():
        parts.append(table[scrambled(first + np.arange(len(table))) / 2**64 < share])
        first += len(table)
    if share < 1:
        message = f"The test of blank outcomes uses a random {share:.0%} of the rows."
        warn(Caution("analysis_on_core", message))
    return pd.concat(parts, ignore_index=True)


def study_attrition(table: pd.DataFrame, config: RunConfig, warn: Warn) -> pd.DataFrame | None:
    """With data.drop_blank, for one outcome that has blanks and a treatment of 0 and 1."""
    data = config.data
    if not data.drop_blank or config.specification.moment.name != "causal":
        return None
    table = table[filled_rows(table, replace(data, outcome=[]))]
    keys = "outcome", "treatment", "cluster", "sample_weight"
    y, treatment, cluster, weight = (_argument(table, key, getattr(data, key)) for key in keys)
    if np.all(filled_rows(table, data)):
        return None
    try:
        found = attrition(y, treatment, cluster=cluster, sample_weight=weight)
    except InputError:  # a dose, or several outcomes; the fit reports real faults
        return None
    if (p_value := found.p_value["attrition_difference"]) < UNEVEN_ATTRITION:
        warn(
            Caution(
                "uneven_attrition",
                f"Blank outcomes differ by arm (p = {p_value:.2g}), so dropping them may bias the "
                "effect. See Lee's bounds in the report.",
            )
        )
    return found.table


def drop_blank_rows(
    table: pd.DataFrame, data: DataSection, warn: Warn
) -> tuple[pd.DataFrame, list[int]]:
    """The table with only its `filled_rows`, and the numbers of the others."""
    filled = filled_rows(table, data)
    dropped = [] if filled is None else np.flatnonzero(~filled).tolist()
    warn_of_dropped(len(dropped), warn)
    return (table[filled].reset_index(drop=True) if dropped else table), dropped


def _argument(table: pd.DataFrame, key: str, value: Any) -> Any:
    """A key of [data] as `fit` takes it: with columns in place of their names."""
    if isinstance(value, dict):
        numbers = finite_columns(select(table, list(dict.fromkeys(column_names(value)))), key)
        columns = pd.DataFrame(numbers.values, table.index, numbers.names)
        return {arm: columns[p] if isinstance(p, str) else p for arm, p in value.items()}
    return select(table, names) if (names := column_names(value)) else value


def fit_arguments(
    table: pd.DataFrame, covariates: list[str], data: DataSection, along: list[str]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """X, and the other arguments by name. Columns in data.categorical become categories."""
    given = {
        key: _argument(table, key, getattr(data, key))
        for key in FIT_KEYS
        if key == "outcome" or getattr(data, key) != []
    }
    X = select(table, covariates)
    select(X, along)  # refuses one that is no covariate
    frames = [frame for frame in (X, given.get("controls")) if frame is not None]
    owners = {normalised_name(column): (frame, column) for frame in frames for column in frame}
    for name in data.names("categorical"):
        if normalised_name(name) not in owners:
            raise InputError(f"data.categorical: {name!r} is no covariate. {suggest(name, owners)}")
        frame, column = owners[normalised_name(name)]
        frame[column] = frame[column].astype("category")
    return X, given

"""From a large table in pieces to its core, and to partitions that are coded as the core is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import joblib
import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Uint64s
from grf_pipeline.model.inputs import or_constant
from grf_pipeline.moments.base import MOST_COLUMNS, Moment
from grf_pipeline.runtime.backend import Carried, Shared
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import Columns, as_frame, to_codes
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.known_nuisances import check_nuisance
from grf_pipeline.tables.partitions import (
    LABELS,
    Arrays,
    Coding,
    Partition,
    PartitionedTable,
    partition_edges,
    renumbering,
)
from grf_pipeline.tables.pieces import Pieces, concatenate, join
from grf_pipeline.tables.sample import LABEL_ROLES, Sample, scrambled
from grf_pipeline.tables.sample_weights import Heaviest, read_weights

ToArguments = Callable[[pd.DataFrame], tuple[Any, dict[str, Any]]]  # some rows to X and the rest
LARGER_CORE = "Correct or remove such rows, or raise max_growing_rows."


def _rows_of_drawn_units(task: list[Any], arguments: ToArguments, seed: int, share: float) -> Any:
    frame, start = join(task[0]).reset_index(drop=True), task[1]
    with renumbering(range(start, start + len(frame))):
        keys = _label_keys(arguments(frame)[1]["unit"], "unit", seed)
    return start + np.flatnonzero(scrambled(keys, seed + 1) < share * 2.0**64)


def choose_core(rows: int, size: int, seed: int) -> Counts:
    return np.sort(np.random.default_rng([seed, size]).choice(rows, size, replace=False))


def choose_units(
    pieces: Pieces, arguments: ToArguments, size: int, seed: int, context: Context
) -> Counts:
    """A core of about so many rows, in whole units."""
    columns = pieces.take(np.arange(1), context).shape[1]
    tasks = pieces.cut_with_starts(partition_edges(len(pieces), columns))
    drawn = context.map(_rows_of_drawn_units, tasks, arguments, seed, size / len(pieces))
    return np.concatenate(list(drawn))


def exemplary_rows(frames: list[pd.DataFrame]) -> Counts:
    """A few rows that show a blank and two values of each column; or all its values, if few."""
    rows = []
    for column in (column for frame in frames for _, column in frame.items()):
        firsts = np.flatnonzero(~column.duplicated())
        rows += [firsts[: 3 if len(firsts) > MOST_COLUMNS + 1 else None]]
        rows += [np.flatnonzero(column.isna())[:1]]
    return np.unique(np.concatenate(rows))


def _label_keys(data: Any, name: str, seed: int) -> Uint64s:
    """Labels are hashed as text, so that 17 is one label however a file types it."""
    codes, labels = to_codes(as_frame(data, name), name)
    text = np.array([str(label).removesuffix(".0") for label in labels], object)
    return scrambled(pd.util.hash_array(text, categorize=False), seed)[codes]


def _cluster_keys(given: dict[str, Any], core: Sample, seed: int) -> Uint64s | None:
    if (cluster := given.get("cluster")) is None and (labels := core.default_cluster()):
        cluster = as_frame(given[labels[0]], labels[0]).iloc[:, [labels[1]]]
    return None if cluster is None else _label_keys(cluster, "cluster", seed)


def _rank(core: Covariates, frame: Any, rows: int) -> Any:
    if not core.names:
        return np.empty((0, rows), core.ranks.dtype)
    return core.coded_alike(core.match(frame, warn=lambda message: None)[:rows]).ranks


@dataclass(frozen=True, eq=False)
class Encoder(Shared):
    """Some of the core's rows, the `exemplars`, go with each partition, so that it reads alike."""

    coding: Coding
    moment: Moment
    arguments: ToArguments
    exemplars: pd.DataFrame
    core_rows: Counts
    core_keys: Uint64s | None  # of its clusters
    seed: int

    @cached_property
    def _anchors(self) -> tuple[Uint64s, Counts]:
        return np.unique(np.asarray(self.core_keys), return_index=True)

    def _role(self, role: str, data: Any) -> Columns:
        known, columns = (
            self.coding.core.roles[role],
            self.moment.encode(role, as_frame(data, role)),
        )
        lacking = "which none of the rows that grow the trees has"
        if columns.names != known.names:
            odd = sorted(set(columns.names) ^ set(known.names)) or columns.names
            raise InputError(f"The {role} has the rare value {odd[0]!r}, {lacking}. {LARGER_CORE}")
        if role == "time" and (
            columns.labels != known.labels or not np.isin(columns.values, known.values).all()
        ):
            raise InputError(f"The time {known.names[0]!r} has a period {lacking}. {LARGER_CORE}")
        if role not in ("outcome", "time") and role in self.coding.discrete:
            for row in np.flatnonzero(~np.isin(columns.values, (0, 1)).all(axis=1))[:1]:
                raise InputError(
                    f"The {role} {known.names[0]!r} is {columns.values[row, 0]:g} in a few rows, "
                    f"but 0 or 1 in all those that grow the trees. {LARGER_CORE}"
                )
        return columns

    def _links(self, clusters: Uint64s | None, start: int, rows: int) -> Arrays:
        first, last = self.core_rows.searchsorted([start, start + rows])
        anchors = np.full(rows, -1, np.int32)
        anchors[self.core_rows[first:last] - start] = np.arange(first, last)
        in_core, keys = anchors >= 0, scrambled(np.arange(start, start + rows), self.seed)
        if clusters is not None:
            (known, firsts), keys = self._anchors, clusters[:rows]
            nearest = known.searchsorted(keys).clip(max=len(known) - 1)
            anchors[:] = np.where(known[nearest] == keys, firsts[nearest], -1)
        return {"keys": keys, "anchors": anchors, "in_core": in_core}

    def encode(self, frame: pd.DataFrame, start: int) -> Arrays:
        core, rows = self.coding.core, len(frame)
        X, given = self.arguments(concatenate([frame, self.exemplars]).reset_index(drop=True))
        X = or_constant(self.moment, X, rows)
        arrays = {"covariates": _rank(core.covariates, X, rows)}
        if core.controls:
            arrays["controls"] = _rank(core.controls, given["controls"], rows)
        for role in core.roles:
            if role in LABEL_ROLES:
                sets, name = as_frame(given[role], role), role.replace("_effects", " effect")
                keys = [_label_keys(sets[[own]], name, self.seed)[:rows] for own in sets]
                arrays[LABELS] = np.column_stack(keys)
                continue
            arrays[role] = (columns := self._role(role, given[role])).values[:rows]
            if role in core.nuisances:
                arrays[f"{role}_hat"] = check_nuisance(given[f"{role}_hat"], role, columns)[:rows]
        if core.sample_weight is not None:
            weights = read_weights(given["sample_weight"]).values[:rows, 0]
            arrays["sample_weight"] = weights / core.sample_weight.mean()
        return arrays | self._links(_cluster_keys(given, core, self.seed), start, rows)


def _encode_partition(task: list[Any], encoder: Encoder) -> Arrays:
    frame, start = join(task[0]), task[1]
    with renumbering(range(start, start + len(frame) + len(encoder.exemplars))):
        return encoder.encode(frame, start)


def _heaviest(partition: Partition) -> Heaviest:
    return Heaviest.of(partition.sample.weights)


def heaviest_in(table: PartitionedTable, context: Context) -> Heaviest:
    """Of a table that has sample weights."""
    unit = np.mean(np.asarray(table.coding.core.sample_weight))
    return Heaviest.join(list(table.map(context, _heaviest)), table.edges.tolist(), unit)


def _digest(partition: Partition) -> str:
    return joblib.hash([np.ascontiguousarray(own) for own in partition.arrays.values()], "sha1")


def _prepare_partition(partition: Partition, prepare: Carried) -> Arrays:
    return {role: own.values for role, own in prepare.value(partition.sample).roles.items()}


def prepare_table(
    table: PartitionedTable, prepare: Callable[[Sample], Sample], context: Context
) -> tuple[Sample, PartitionedTable]:
    """The core and the table, with the roles that a strategy is to compare."""
    if (core := prepare(table.coding.core)) is table.coding.core:
        return core, table
    table = table.derive(context, _prepare_partition, Carried(prepare), label="Preparing")
    return core, table.recoded(core)


@dataclass(frozen=True)
class Core:
    """Some `rows` of a table, as they came and as a checked sample."""

    rows: Counts
    frame: pd.DataFrame
    sample: Sample


def partition(
    pieces: Pieces,
    core: Core,
    arguments: ToArguments,
    moment: Moment,
    seed: int,
    context: Context,
) -> PartitionedTable:
    """Check and encode every row. Summaries can name none of the columns yet."""
    given, sample = arguments(core.frame)[1], core.sample
    # Without covariates, any column may have become regressors.
    roles = [as_frame(given[role], role) for role in sample.roles]
    rows = exemplary_rows(roles if sample.covariates.names else [core.frame])
    if "time" in sample.roles:  # dates are counted among all the periods
        rows = np.union1d(rows, np.unique(sample.roles["time"].values, return_index=True)[1])
    keys = _cluster_keys(given, sample, seed)
    coding, edges = Coding(sample), partition_edges(len(pieces), core.frame.shape[1])
    encoder = Encoder(coding, moment, arguments, core.frame.iloc[rows], core.rows, keys, seed)
    tasks = pieces.cut_with_starts(edges)
    layer = context.store(_encode_partition, tasks, encoder, label="Encoding")
    table = PartitionedTable(
        context.backend, coding, edges, core.rows, seed, "", pieces, {}, [layer]
    )
    if sample.sample_weight is not None:
        name = as_frame(given["sample_weight"], "sample_weight").columns[0]
        with renumbering(range(len(table))):
            heaviest_in(table, context).require_company(name)
    return replace(table, digest=joblib.hash(list(table.map(context, _digest)), "sha1"))

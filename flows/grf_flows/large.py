"""How `grf run` reads a table that is too long for one process."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from grf_flows.config import RunConfig
from grf_flows.job import Job
from grf_flows.queries import read_ids
from grf_flows.training import (
    choose_covariates,
    filled_rows,
    fit_arguments,
    read_whole,
    warn_of_dropped,
)
from grf_pipeline.model.partitioning import Core
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import blaming
from grf_pipeline.tables.cell_text import TEXT
from grf_pipeline.tables.partitions import MOST_ROWS, Arrays, PartitionedTable
from grf_pipeline.tables.pieces import Cut, join
from grf_pipeline.tables.reading.files import Source
from grf_pipeline.tables.reading.in_pieces import Read, read_on_workers, send_to_workers


@dataclass(frozen=True)
class LargeTable:
    read: Read
    core: Core
    table: PartitionedTable
    covariates: list[str]
    left_out: dict[str, str]


def _read(job: Job, config: RunConfig, source: Source) -> Read | pd.DataFrame:
    """The table in pieces; or whole, if it is not large."""
    specification, keep = config.specification, functools.partial(filled_rows, data=config.data)
    if (rows := source.count_rows()) is not None and not source.filter:
        specification.warn_if_whole(rows, job.context)
    if specification.why_whole() or (rows is not None and not specification.is_large(rows)):
        return read_whole(source)
    if rows and (read := read_on_workers(source, keep, job.on_cluster(config.estimator.n_jobs))):
        return read
    batches = source.batches(first_rows=specification.core_sizes()[0] + 1)
    if not specification.is_large(len(first := next(batches))):
        return first
    batches = itertools.chain([first], batches)
    del first
    return send_to_workers(source, batches, keep, job.on_cluster(config.estimator.n_jobs))


def _send(job: Job, config: RunConfig, source: Source, table: pd.DataFrame) -> Read | pd.DataFrame:
    """The same for a table that is in memory."""
    if not config.specification.is_large(len(table)):
        return table
    keep = functools.partial(filled_rows, data=config.data)
    batches = (table.iloc[start : start + MOST_ROWS] for start in range(0, len(table), MOST_ROWS))
    return send_to_workers(source, batches, keep, job.on_cluster(config.estimator.n_jobs))


def read_table(
    job: Job, config: RunConfig, source: Source, expanded: pd.DataFrame | None
) -> LargeTable | pd.DataFrame:
    """The training table, or that `expanded` from it: partitioned if it can be, and else whole."""
    read = _read(job, config, source) if expanded is None else _send(job, config, source, expanded)
    if isinstance(read, pd.DataFrame):
        return read
    context, pieces, found = job.on_cluster(config.estimator.n_jobs), read.pieces, None
    if config.specification.is_large(len(pieces)):
        with blaming(config.data.where):
            # Serial numbers show in consecutive rows only.
            head = pieces.take(np.arange(min(len(pieces), MOST_ROWS)), context)
            covariates, left_out = choose_covariates(head, config, context.warn)
            columns, along = list(head), config.analysis.names("along")
            del head
            named: dict[str, Any] = {"covariates": covariates, "data": config.data, "along": along}
            arguments = functools.partial(fit_arguments, **named)
            found = config.specification.split(pieces, arguments, context)
    if not found:
        return read_whole(source) if expanded is None else expanded
    warn_of_dropped(read.dropped, context.warn)
    table = replace(found[1], named=dict(zip(columns, columns, strict=True)))
    return LargeTable(read, found[0], table, covariates, left_out)


def _has_integer_ids(cut: Cut, name: str) -> bool:
    return bool(read_ids(join(cut), name).dtype != TEXT)


def _identify(task: list[Any], name: str | None, integers: bool) -> Arrays:
    frame = join(task[0])
    ids = read_ids(frame, name, integers).reset_index(drop=True) if name else None
    return {"identities": (frame.index.to_numpy(), ids), "start": task[1]}


def identities_of(table: PartitionedTable, id_name: str | None, context: Context) -> list[Any]:
    """A layer of the table, with each row's number in its file and its id."""
    cuts, context = table.source.cut(table.edges), table.here(context)
    integers = bool(id_name) and all(context.map(_has_integer_ids, cuts, id_name))
    return context.store(_identify, table.source.cut_with_starts(table.edges), id_name, integers)


def numbers_in(identities: list[Arrays]) -> Any:
    """A task that gives one partition's row numbers, from its part of that layer."""
    return identities[0]["identities"][0]

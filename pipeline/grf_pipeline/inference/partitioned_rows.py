"""What users pass to a summary of a partitioned table, brought to its partitions."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.arguments import in_pieces
from grf_pipeline.tables.cell_text import normalised_text
from grf_pipeline.tables.columns import as_numbers, select
from grf_pipeline.tables.features import MOST_TERMS, as_terms
from grf_pipeline.tables.frequencies import CountedRows
from grf_pipeline.tables.kinds import read_covariate
from grf_pipeline.tables.partitions import Arrays, Partition, PartitionedTable
from grf_pipeline.tables.pieces import Cut, concatenate, join
from grf_pipeline.tables.row_labels import align, is_lazy

EXEMPLARS = 1000  # rows of the core that go with each partition, so that its dates read alike


def _select(cut: Cut, key: str, labels: dict[str, Any], categories: list[str]) -> Arrays:
    frame = join(cut)[list(labels.values())].set_axis(list(labels), axis="columns")
    return {key: frame.reset_index(drop=True).astype(dict.fromkeys(categories, "category"))}


def _constant(partition: Partition, key: str, value: Any) -> Arrays:
    return {key: pd.DataFrame({key: np.full(len(partition.sample), value)})}


def _frame(partition: Partition, key: str) -> pd.DataFrame:
    return partition.arrays[key]


def _in_core(partition: Partition, key: str) -> pd.DataFrame:
    return partition.arrays[key][partition.arrays["in_core"]]


def _names(partition: Partition, key: str) -> list[str]:
    return list(partition.arrays[key])


def _distinct(partition: Partition, key: str, columns: list[str], most: int) -> pd.DataFrame:
    return partition.arrays[key][columns].drop_duplicates().head(most + 1)


def _group_codes(partition: Partition, key: str, groups: pd.DataFrame) -> Arrays:
    """`groups` has each combination of values once, under the number of its group."""
    both = concatenate([groups, partition.arrays[key]]).reset_index(drop=True)
    found = both.groupby(list(both), dropna=False, observed=True, sort=False).ngroup().to_numpy()
    return {key: groups.index.to_numpy()[found[len(groups) :]]}


def _tidy(column: pd.Series) -> pd.Series:
    """Text as the numbers, or the labels, that it spells."""
    if not pd.api.types.is_string_dtype(column) or column.dtype == "category":
        return column
    try:
        return as_numbers(column.to_frame())[column.name]
    except InputError:
        return normalised_text(column)


def _terms(partition: Partition, key: str, exemplars: Carried) -> Arrays:
    frame, terms = partition.arrays[key], []
    for name, own in exemplars.value.items():
        both = concatenate([frame[[name]], own]).reset_index(drop=True)
        terms.append(as_terms(both, lambda message: None).iloc[: len(frame)])
    return {key: pd.concat([frame[[]], *terms], axis=1)}


@dataclass(frozen=True)
class PartitionedRows:
    """Each method gives these rows with one more array, under the name `key`."""

    table: PartitionedTable
    context: Context
    index: pd.Index | None  # of a table that came from memory
    counted: CountedRows | None = None

    def _with(self, table: PartitionedTable) -> "PartitionedRows":
        return replace(self, table=table)

    def derive(self, function: Any, *common: Any) -> "PartitionedRows":
        return self._with(self.table.derive(self.context, function, *common))

    def frame(self, data: Any, key: str) -> "PartitionedRows":
        """As in `TrainingRows.frame`."""
        table, context = self.table, self.table.here(self.context)
        names, categories = [data] if isinstance(data, str) else data, []
        listed = isinstance(names, list | tuple) and len(names) != len(table)
        if listed and all(isinstance(name, str) for name in names):
            pieces, found = table.source, select(pd.DataFrame([table.named]), list(names))
            labels, known = found.iloc[0].to_dict(), table.coding.core.confounders
            coded = [known.names[column] for column in known.categorical]
            coded = select(pd.DataFrame([table.named]), coded).iloc[0].tolist()
            categories = [name for name, label in labels.items() if label in coded]
        elif not is_lazy(data) and np.ndim(data) == 0:
            return self.derive(_constant, key, data)
        else:
            data = self.counted.by_observation(data, key) if self.counted else data
            data = data if is_lazy(data) else align(data, self.index, key, "the training data")
            pieces, columns, _ = in_pieces(data, key, context)
            labels = dict(zip(columns, columns, strict=True))
        if len(pieces) != len(table):
            raise InputError(
                f"{key} has {len(pieces):,} rows, but the model was fitted on {len(table):,}."
            )
        layer = context.store(_select, pieces.cut(table.edges), key, labels, categories)
        return self._with(table.with_layer(layer))

    def collected(self, key: str) -> pd.DataFrame:
        """That frame, brought to this process."""
        return concatenate(list(self.table.map(self.context, _frame, key))).reset_index(drop=True)

    def in_core(self, key: str) -> pd.DataFrame:
        """That frame's rows in the core."""
        return concatenate(list(self.table.map(self.context, _in_core, key))).reset_index(drop=True)

    def _distinct(self, key: str, columns: list[str], most: int) -> pd.DataFrame:
        """Combinations of values, in order of appearance. It stops soon after the `most`."""
        parts = self.table.map(self.context, _distinct, key, columns, most)
        seen = next(parts)
        while len(seen) <= most and (part := next(parts, None)) is not None:
            seen = concatenate([seen, part]).drop_duplicates()
        return seen.reset_index(drop=True)

    def groups(self, data: Any, key: str, most: int) -> tuple["PartitionedRows", pd.DataFrame]:
        """With each row's group number; and each group's values."""
        rows = self.frame(data, key)
        columns = next(rows.table.map(self.context, _names, key))
        if len(distinct := rows._distinct(key, columns, most)) > most:
            raise InputError(f"{columns} make more groups than the limit of {most:,}.")
        tidied = pd.DataFrame({name: _tidy(column) for name, column in distinct.items()})
        codes = tidied.groupby(columns, dropna=False, observed=True).ngroup().to_numpy()
        values = tidied.iloc[np.unique(codes, return_index=True)[1]].reset_index(drop=True)
        return rows.derive(_group_codes, key, distinct.set_axis(codes)), values

    def terms(self, data: Any, key: str) -> tuple["PartitionedRows", list[str]]:
        """With a frame of numbers, as `as_terms` makes it; and their names."""
        rows, exemplars, names = self.frame(data, key), {}, []
        for name, column in rows.in_core(key).items():
            own = column.head(EXEMPLARS).to_frame()
            if read_covariate(column, self.context.warn).kind == "category":
                own = rows._distinct(key, [name], MOST_TERMS)
            exemplars[name] = own
            names += list(as_terms(own, self.context.warn))
        return rows.derive(_terms, key, Carried(exemplars)), names

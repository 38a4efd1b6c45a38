"""A file of new rows to score, read in batches, and the ids of any file's rows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from grf_flows.config import PredictSection
from grf_pipeline.publish.exports import Identities, check_id_name
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.errors import blaming
from grf_pipeline.tables.cell_text import INTEGER, MISSING_WORDS, NUMBER, TEXT
from grf_pipeline.tables.columns import normalised_name, select, to_numbers
from grf_pipeline.tables.covariates import Covariates


class IdsAreText(Exception):
    """A later batch has ids that are not integers, as the first batch's were."""


def read_ids(table: pd.DataFrame, name: str, integers: bool = True) -> pd.Series:
    """An id column. With `integers`, a text file's ids become such if that loses no leading 0."""
    ids = select(table, [name])[name]
    if isinstance(ids.dtype, pd.CategoricalDtype):  # whose type would differ from batch to batch
        ids = pd.Series(np.asarray(ids), ids.index, name=name)
    if integers and table.attrs["text"] and ids.dtype == TEXT and ids.str.fullmatch(INTEGER).all():
        return ids.astype("int64")
    return ids


def as_written(column: pd.Series) -> pd.Series:
    """A text file's column as numbers, if it is all numbers and that loses no leading 0."""
    if column.dtype != TEXT:
        return column
    text = column.mask(column == "")
    filled = column[~column.str.lower().isin(MISSING_WORDS)].dropna()
    if len(filled) and filled.str.fullmatch(INTEGER).all():
        return filled.astype("int64").astype("Int64").reindex(column.index)
    if filled.str.lower().str.match(NUMBER).all() and not filled.str.match(r"0\d|\d{16}").any():
        return pd.Series(to_numbers(column), column.index)
    return text


class QueryFile:
    """Only the covariates and the id are read. Without the id, `row` alone identifies a row."""

    def __init__(
        self, file: PredictSection, covariates: Covariates, id_name: str | None, warn: Warn
    ) -> None:
        check_id_name(id_name)
        ids = [id_name] if id_name else []
        labels = ids + [covariates.names[column] for column in covariates.categorical]
        names = covariates.names + ids
        self.source, self._where = file.source(names, labels, warn=warn), file.where
        self._covariates, self._id_name = covariates, id_name

    def _ids(self, table: pd.DataFrame, integers: bool) -> pd.Series | None:
        if self._id_name and normalised_name(self._id_name) in map(normalised_name, table.columns):
            return read_ids(table, self._id_name, integers)
        if self._id_name:
            name = Path(self.source.path).name
            self.source.warn(
                Caution(
                    "missing_column",
                    f"{name} has no id column {self._id_name!r}, so only `row` identifies its "
                    "rows.",
                )
            )
        return None

    def batches(self, integer_ids: bool = False) -> Iterator[tuple[str, pd.DataFrame, Identities]]:
        """Where each batch is, for messages; its covariates; and who its rows are."""
        covariates, first = self._covariates, 0
        # One reader for all batches, so that a whole file has one order of day and month.
        date_readers = {
            name: covariates.date_reader(column, self.source.warn)
            for column, name in enumerate(covariates.names)
            if covariates.kinds[column] == "date"
        }
        for table in self.source.batches():
            where = self._where + f", counting from after row {first:,}" * (first > 0)
            with blaming(where):
                frame, ids = select(table, covariates.names), self._ids(table, integer_ids)
                for name, reader in date_readers.items():
                    frame[name] = reader.read(frame[name])
            if ids is not None and table.attrs["text"] and integer_ids:
                integer_ids = ids.dtype != TEXT
                if first and not integer_ids:
                    raise IdsAreText
            yield where, frame, Identities(first + np.arange(len(table)), ids)
            first += len(table)

    def check(self) -> int:
        """Refuse any bad cell, and return the rows of the largest batch."""
        largest = 0
        for where, frame, _ in self.batches():
            largest = max(largest, len(frame))
            with blaming(where):
                self._covariates.match(frame, self.source.warn)
        return largest

"""What to fit, before there are data. `sample` checks and encodes them, and `fit` gives a model."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.model.fitted import Model
from grf_pipeline.model.partitioning import Core, ToArguments, choose_core, choose_units, partition
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.arguments import count_rows, gather_arguments
from grf_pipeline.tables.frequencies import CountedRows, expand, observations, read_counts
from grf_pipeline.tables.partitions import BadCellError, PartitionedTable, renumbered, renumbering
from grf_pipeline.tables.pieces import Pieces
from grf_pipeline.tables.row_labels import align_inputs, is_lazy
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.forest.settings import (
    PAPER_ROWS,
)

MOST_HELD_UNASKED = 10_000_000  # rows of a table that turns out not to suit a core


@dataclass(frozen=True, kw_only=True)
class Specification(ABC):
    estimator: str  # these two are stored with the model
    options: dict[str, Any]
    moment: Moment
    seed: int

    @abstractmethod
    def sample(self, X: Any, given: Mapping[str, Any], context: Context) -> Sample:
        """Refuse what cannot work, before any tree grows. `given` is as for `build_sample`."""

    @abstractmethod
    def fit(self, sample: Sample, context: Context, table: PartitionedTable | None = None) -> Model:
        """If there is a `table`, the sample is its core."""

    @abstractmethod
    def core_sizes(self) -> list[int]:
        """The rows of a core, in the order in which to try them. A shorter table is held whole."""

    def why_whole(self) -> str | None:
        """What keeps any table from being partitioned."""
        return None

    def _why_not_core(self, sample: Sample) -> str | None:
        """What keeps this sample from serving as a core."""
        return None

    @property
    def _core_is_set(self) -> bool:
        return False

    def _rearranged(self, arguments: ToArguments, frame: pd.DataFrame) -> tuple[Any, Any]:
        """The arguments as `build_sample` gets them."""
        return arguments(frame)

    def is_large(self, rows: int) -> bool:
        """Whether to try to partition a table."""
        return rows > self.core_sizes()[0] and not self.why_whole()

    def warn_if_whole(self, rows: int, context: Context) -> None:
        if (reason := self.why_whole()) and rows > PAPER_ROWS:
            context.warn(
                Caution("held_whole", f"One process holds all {rows:,} rows, because {reason}.")
            )

    def _split(
        self, pieces: Pieces, arguments: ToArguments, size: int, context: Context
    ) -> tuple[Core, PartitionedTable]:
        notes = list[Caution]()
        if "unit" in self.moment.required:
            rows = choose_units(pieces, arguments, size, self.seed, context)
        else:
            rows = choose_core(len(pieces), size, self.seed)
        if not len(rows):
            raise InputError("The core has no unit. Raise max_growing_rows.")
        frame = pieces.take(rows, context, "Sampling").reset_index(drop=True)
        with renumbering(rows):
            sample = self.sample(*arguments(frame), replace(context, warnings=notes))
        if reason := self._why_not_core(sample):
            raise InputError(f"This table cannot be partitioned. {reason}")
        core, rearranged = Core(rows, frame, sample), functools.partial(self._rearranged, arguments)
        table = partition(pieces, core, rearranged, self.moment, self.seed, context)
        for note in notes:
            context.warn(note.reworded(renumbered(note, rows)))
        return core, table

    def split(
        self, pieces: Pieces, arguments: ToArguments, context: Context
    ) -> tuple[Core, PartitionedTable] | None:
        """A large table's core and its partitions; or None, if it must be held whole after all."""
        for size in (sizes := [size for size in self.core_sizes() if size < len(pieces)]):
            try:
                return self._split(pieces, arguments, size, context)
            except InputError as error:
                stuck = size == sizes[-1] and len(pieces) > MOST_HELD_UNASKED
                if isinstance(error, BadCellError) or self._core_is_set or stuck:
                    raise
                if size == sizes[-1] and len(pieces) > PAPER_ROWS:
                    context.warn(
                        Caution(
                            "held_whole", f"One process holds all {len(pieces):,} rows. {error}"
                        )
                    )
        return None

    def _may_partition(self, given: Mapping[str, Any]) -> bool:
        if any(map(is_lazy, given.values())):
            return given["outcome"] is not None
        return self.is_large(count_rows(given["outcome"]) or 0)

    def _fit_counts(self, inputs: Mapping[str, Any], context: Context) -> Model:
        inputs, index = align_inputs(inputs)
        counts, X = read_counts(inputs.pop("frequency")), inputs["X"]
        for key, data in inputs.items():
            if (length := count_rows(data)) not in (None, len(counts)) and not key.endswith("_hat"):
                raise InputError(f"{key} has {length:,} rows, but frequency has {len(counts):,}.")
        with renumbering(rows := observations(counts)):
            expanded = expand(inputs, rows, len(counts))
            model = self.fit_tables(expanded.pop("X"), expanded, context)
        covariates, points = model.sample.covariates, np.empty((len(counts), 0))
        if covariates.names:
            points = covariates.match(X, context.quiet().warn)
        return replace(model, index=None, counted=CountedRows(counts, points, index))

    def fit_tables(self, X: Any, given: Mapping[str, Any], context: Context) -> Model:
        """Both steps, on inputs whose rows are matched by their index."""
        inputs, index = {"X": X, **given}, None
        if inputs.get("frequency") is not None:
            return self._fit_counts(inputs, context)
        if not (lazy := any(map(is_lazy, inputs.values()))):
            inputs, index = align_inputs(inputs)
        if self._may_partition(inputs):
            pieces, arguments = gather_arguments(inputs, context)
            self.warn_if_whole(len(pieces), context)
            if self.is_large(len(pieces)) and (found := self.split(pieces, arguments, context)):
                table = replace(found[1], named=arguments.named)
                return replace(self.fit(found[0].sample, context, table), index=index, lazy=lazy)
        if lazy:
            inputs, index = align_inputs(inputs)
        return replace(
            self.fit(self.sample(inputs.pop("X"), inputs, context), context), index=index
        )

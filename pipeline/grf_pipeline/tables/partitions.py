"""A table that no process holds: partitions of fixed sizes, and the passes that tasks make.

One process holds its *core*, a bounded random sample of the rows, on which trees grow and trends
are fitted. Partitions depend on the table's shape alone, and sums are taken in a fixed order. So
no result depends on the files, or on the workers.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.backend import Backend, Shared
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.pieces import Pieces
from grf_pipeline.tables.sample import Links, Sample

MOST_ROWS, MOST_CELLS = 2**17, 2**22  # of a partition
USUAL_PARTITIONS, FEWEST_PARTITIONS = 16, 4
WORTH_ROUTING = 50_000  # rows; with fewer, the lower nodes of a tree are nearly empty
FEWEST_RUNS, LONGEST_RUN = 64, 8  # a task sums a run of partitions
TREND = "trend "  # starts the names of the arrays that go into `Links.trends`
LABELS = "labels"  # the array of hashes that stands for the unit, or for the fixed effects
Arrays = dict[str, Any]  # by name; each has a value for every row of one partition


def partition_edges(rows: int, columns: int) -> Counts:
    size = max(-(-rows // USUAL_PARTITIONS), min(WORTH_ROUTING, -(-rows // FEWEST_PARTITIONS)))
    size = min(size, MOST_ROWS, MOST_CELLS // max(columns, 1))
    count = -(-rows // max(size, 1))
    return np.arange(count + 1) * rows // count


class BadCellError(InputError):
    """A fault in a known row, which no other choice of the core would mend."""


def renumbered(message: str, rows: Any) -> str:
    """A message about some `rows`, with their numbers in the whole table."""
    return re.sub(r"(?<=data row )\d+", lambda found: str(rows[int(found[0]) - 1] + 1), message)


@contextmanager
def renumbering(rows: Any) -> Iterator[None]:
    """`renumbered` for any complaint. It has seen, and so counts, only those rows."""
    try:
        yield
    except InputError as error:
        message = re.sub(r"[\d,]+ rows \(the first is", "several rows (one is", str(error))
        if "data row" not in message:
            raise
        raise BadCellError(renumbered(message, rows)) from error


@dataclass(frozen=True, kw_only=True)
class PartitionSample(Sample):
    """One partition's rows, coded as the core's are. Its ranks are among the core's levels."""

    discrete: frozenset[str]  # the roles that are so in the core

    @property
    def weights(self) -> Floats:
        """They have mean 1 in the core."""
        return np.ones(len(self)) if self.sample_weight is None else self.sample_weight

    def is_discrete(self, role: str) -> bool:
        return role in self.discrete

    def take(self, rows: Counts) -> "PartitionSample":
        assert self.links
        part = replace(super().take(rows), links=self.links.take(rows))
        return PartitionSample(**vars(part), discrete=self.discrete)


@dataclass(frozen=True, eq=False)
class Coding(Shared):
    """What the partitions' arrays mean: the `core`, before anything is fitted to it."""

    core: Sample

    @cached_property
    def discrete(self) -> frozenset[str]:
        return frozenset(filter(self.core.is_discrete, self.core.roles))

    def sample(self, arrays: Arrays) -> PartitionSample:
        def by_role(form: str) -> dict[str, Floats]:
            names = {role: form.format(role) for role in core.roles}
            return {role: arrays[name] for role, name in names.items() if name in arrays}

        core, trends = self.core, {name: arrays[name] for name in arrays if name.startswith(TREND)}
        return PartitionSample(
            replace(core.covariates, ranks=arrays["covariates"]),
            {role: replace(core.roles[role], values=own) for role, own in by_role("{}").items()},
            sample_weight=arrays.get("sample_weight"),
            nuisances=by_role("{}_hat"),
            controls=core.controls and replace(core.controls, ranks=arrays["controls"]),
            observed=by_role("observed {}"),
            flat=arrays.get("flat"),
            links=Links(arrays["keys"], arrays["anchors"], arrays["in_core"], trends),
            discrete=self.discrete,
        )


@dataclass(frozen=True)
class Partition:
    """What a task gets."""

    arrays: Arrays
    sample: Sample
    context: Context = field(default_factory=Context)  # for work within the task


def add_up(parts: list[Any]) -> Any:
    """The merge of results that are sums: arrays, or lists of them."""
    if isinstance(parts[0], list):
        return [add_up(list(own)) for own in zip(*parts, strict=True)]
    return sum(parts[1:], parts[0])


def _of_core(partition: Partition, keys: tuple[str, ...]) -> list[Any]:
    return [partition.arrays[key][partition.arrays["in_core"]] for key in keys]


def _as_it_is(sample: Sample) -> Sample:
    return sample


def _open(layers: list[Arrays], coding: Coding, view: Callable[[Sample], Sample]) -> Partition:
    arrays = {name: array for layer in layers for name, array in layer.items()}
    return Partition(arrays, view(coding.sample(arrays)))


def visit_partition(layers: list[Arrays], how: list[Any], *common: Any) -> Any:
    coding, view, function = how
    return function(_open(layers, coding, view), *common)


def sum_partitions(run: list[Any], merge: Callable[[list[Any]], Any], *common: Any) -> Any:
    total = visit_partition(run[0], *common)
    for layers in run[1:]:
        total = merge([total, visit_partition(layers, *common)])
    return total


@dataclass(frozen=True, eq=False)
class PartitionedTable:
    """Each pass calls function(partition, *common) in a task, on the back end that holds them."""

    backend: Backend
    coding: Coding
    edges: Counts  # where partitions start and end
    core_rows: Counts  # the core's positions in the table
    seed: int
    digest: str  # of the content, for the keys of checkpoints
    source: Pieces  # the columns as they came
    named: dict[str, Any]  # the labels in `source` of the columns that summaries may name
    layers: list[list[Any]] = field(default_factory=list)  # arrays by partition; later ones win
    view: Callable[[Sample], Sample] = _as_it_is  # what tasks see of each sample
    design: Any = None  # what a strategy keeps with the rows, for its averages

    @property
    def core(self) -> Sample:
        return self.coding.core

    def recoded(self, core: Sample) -> "PartitionedTable":
        """The table, once its layers have become what this core is."""
        return replace(self, coding=Coding(core))

    def in_core(self, context: Context, *keys: str) -> list[Any]:
        """These arrays at the core's rows."""
        return list(map(np.concatenate, zip(*self.map(context, _of_core, keys), strict=True)))

    def __len__(self) -> int:
        return int(self.edges[-1])

    def _tasks(self) -> list[list[Any]]:
        return list(map(list, zip(*self.layers, strict=True)))

    def _how(self, function: Callable[..., Any]) -> list[Any]:
        return [self.coding, self.view, function]

    def here(self, context: Context) -> Context:
        """The context, with its tasks where the partitions are."""
        return replace(context, backend=self.backend)

    def map(
        self, context: Context, function: Callable[..., Any], *common: Any, label: str = ""
    ) -> Iterator[Any]:
        """The results in order, brought to this process."""
        how = self._how(function)
        return self.here(context).map(visit_partition, self._tasks(), how, *common, label=label)

    def store(
        self, context: Context, function: Callable[..., Any], *common: Any, label: str = ""
    ) -> list[Any]:
        """The results, left where they are for later tasks."""
        how = self._how(function)
        return self.here(context).store(visit_partition, self._tasks(), how, *common, label=label)

    def with_layer(self, layer: list[Any]) -> "PartitionedTable":
        return replace(self, layers=[*self.layers, layer])

    def derive(
        self, context: Context, function: Callable[..., Arrays], *common: Any, label: str = ""
    ) -> "PartitionedTable":
        """The table with the further arrays that the function gives."""
        return self.with_layer(self.store(context, function, *common, label=label))

    def total(
        self,
        context: Context,
        function: Callable[..., Any],
        merge: Callable[[list[Any]], Any],
        *common: Any,
        label: str = "",
    ) -> Any:
        """All the results as one. `merge` makes one of several, and must not change them."""
        tasks, context = self._tasks(), self.here(context)
        step = int(np.clip(len(tasks) // FEWEST_RUNS, 1, LONGEST_RUN))
        runs = [tasks[start : start + step] for start in range(0, len(tasks), step)]
        sums = context.store(sum_partitions, runs, merge, self._how(function), *common, label=label)
        return context.reduce(merge, sums)

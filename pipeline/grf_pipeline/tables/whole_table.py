"""A table that one process holds, as the only partition. So a pass is written once for any size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.partitions import Arrays, Partition, PartitionedTable
from grf_pipeline.tables.sample import Sample


@dataclass(frozen=True, eq=False)
class WholeTable:
    """Its methods are those of `PartitionedTable`. Arrays change the sample only by `recoded`."""

    core: Sample
    arrays: Arrays = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.core)

    def store(
        self, context: Context, function: Callable[..., Any], *common: Any, label: str = ""
    ) -> list[Any]:
        return [function(Partition(self.arrays, self.core, context), *common)]

    def map(
        self, context: Context, function: Callable[..., Any], *common: Any, label: str = ""
    ) -> Iterator[Any]:
        return iter(self.store(context, function, *common))

    def with_layer(self, layer: list[Any]) -> "WholeTable":
        return replace(self, arrays=self.arrays | layer[0])

    def derive(
        self, context: Context, function: Callable[..., Arrays], *common: Any, label: str = ""
    ) -> "WholeTable":
        return self.with_layer(self.store(context, function, *common))

    def total(
        self,
        context: Context,
        function: Callable[..., Any],
        merge: Callable[[list[Any]], Any],
        *common: Any,
        label: str = "",
    ) -> Any:
        return self.store(context, function, *common)[0]

    def in_core(self, context: Context, *keys: str) -> list[Any]:
        return [self.arrays[key] for key in keys]

    def recoded(self, core: Sample) -> "WholeTable":
        return replace(self, core=core)


AnyTable = PartitionedTable | WholeTable

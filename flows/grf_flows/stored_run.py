"""What a run leaves beside its model, for the jobs that use it later."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from grf_flows.config import RunConfig
from grf_kernels.arrays import Counts
from grf_pipeline.tables.sample import ALL_ROLES

RUN_FILE = "run.json"
# Keys of [data] that later jobs take over. Known chances are those of one trial, and so are not.
LASTING_KEYS = [*ALL_ROLES, "controls", "categorical", "cluster", "sample_weight", "frequency"]
LASTING_KEYS += ["drop_blank", "keep"]


@dataclass(kw_only=True)
class StoredRun:
    """A model that was saved from Python has the defaults."""

    id: str | None = None
    dropped: list[int] = field(default_factory=list)  # rows of the training file
    data: dict[str, Any] = field(default_factory=dict)  # keys of [data] that name columns
    cost: Any = None
    budget_per_row: float | None = None
    policy: dict[str, Any] | None = None

    @classmethod
    def of(cls, config: RunConfig, dropped: list[int]) -> "StoredRun":
        named = {key: value for key in LASTING_KEYS if (value := getattr(config.data, key))}
        return cls(id=config.data.id, dropped=dropped, data=named, cost=config.analysis.cost)

    @classmethod
    def read(cls, model: Path) -> "StoredRun":
        file = model / RUN_FILE
        return cls(**json.loads(file.read_bytes())) if file.exists() else cls()

    def write(self, model: Path) -> None:
        (model / RUN_FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    def training_rows(self, count: int) -> Counts:
        """The numbers, in their file, of the model's `count` training rows."""
        return np.delete(np.arange(count + len(self.dropped)), np.array(self.dropped, int))

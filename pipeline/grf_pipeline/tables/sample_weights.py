"""Sample weights: read, and checked for a row that outweighs the others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import Columns, as_frame, finite_columns


class Heaviest(NamedTuple):
    """The largest of some weights, beside the others."""

    weight: float
    row: int
    second: float
    total: float
    weighted_rows: int

    @classmethod
    def of(cls, weights: Floats) -> "Heaviest":
        second, first = np.partition(np.append(weights, 0), -2)[-2:]
        return cls(first, int(weights.argmax()), second, weights.sum(), int((weights > 0).sum()))

    @classmethod
    def join(cls, parts: Sequence["Heaviest"], starts: Sequence[int], unit: float) -> "Heaviest":
        """Of parts that start at these rows, and whose weights are in this unit."""
        weights, rows, seconds, totals, counts = np.array(parts).T
        top, second = weights.argmax(), np.sort(np.append(weights, seconds))[-2]
        row = int(starts[top] + rows[top])
        return cls(unit * weights[top], row, unit * second, unit * totals.sum(), int(counts.sum()))

    def require_company(self, name: str) -> None:
        if self.weighted_rows >= 100 and self.weight > max(self.total / 2, 10 * self.second):
            raise InputError(
                f"The sample weight {name!r} is {self.weight:g} in data row {self.row + 1}, more "
                "than in all other rows together, so every result would describe that one row. "
                "Correct or cap it."
            )


def read_weights(data: Any) -> Columns:
    columns = finite_columns(as_frame(data, "sample_weight"), "sample weight")
    if len(columns.names) != 1:
        raise InputError("sample_weight must be one column.")
    weights, name = columns.values[:, 0], columns.names[0]
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        raise InputError(
            f"The sample weight {name!r} is negative in data row {row + 1} ({weights[row]:g}). "
            "Weights must be zero or more."
        )
    return columns


def check_weights(data: Any) -> Floats:
    """`read_weights`, for all the rows of a sample."""
    columns = read_weights(data)
    weights, name = columns.values[:, 0], columns.names[0]
    if not weights.any():
        raise InputError(f"The sample weight {name!r} is zero in every row. Some must be positive.")
    Heaviest.of(weights).require_company(name)
    return weights

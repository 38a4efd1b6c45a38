"""The arguments of `fit` as one table in pieces, whether they are in memory or in Dask."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.runtime.backend import itself
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import as_frame
from grf_pipeline.tables.partitions import MOST_CELLS, MOST_ROWS
from grf_pipeline.tables.pieces import Cut, Pieces, join
from grf_pipeline.tables.row_labels import is_lazy, labels_of

Path = tuple[Any, ...]  # an argument's name, then the arm if it is a mapping


def _as_piece(data: Any, name: str) -> pd.DataFrame:
    frame = as_frame(data, name)
    frame.attrs["labelled"] = labels_of(data) is not None
    return frame


def _describe(frame: list[pd.DataFrame]) -> tuple[int, list[str], bool]:
    return len(frame[0]), list(frame[0]), frame[0].attrs["named"]


def in_pieces(data: Any, name: str, context: Context) -> tuple[Pieces, list[str], bool]:
    """Any table or column; the names of its columns; and whether they are the user's."""
    if is_lazy(data):
        import dask

        by_rows = data if hasattr(data, "index") or data.ndim < 2 else data.rechunk({1: -1})
        parts = by_rows.to_delayed()
        parts = parts if isinstance(parts, list) else parts.ravel().tolist()
        frames = context.backend.compute([dask.delayed(_as_piece)(part, name) for part in parts])
    else:
        frame = _as_piece(data, name)
        step = max(1, min(MOST_ROWS, MOST_CELLS // max(frame.shape[1], 1)))
        parts = [frame.iloc[start : start + step] for start in range(0, max(len(frame), 1), step)]
        frames = context.store(itself, parts)
    counts, names, named = zip(*context.map(_describe, [[own] for own in frames]), strict=True)
    return Pieces(frames, list(counts)), names[0], named[0]


def _side_by_side(cuts: list[Cut], paths: list[Path]) -> pd.DataFrame:
    frames = list(map(join, cuts))
    labelled = [
        (path[0], own.index)
        for path, own in zip(paths, frames, strict=True)
        if own.attrs["labelled"]
    ]
    for name, index in labelled[1:]:
        if not index.equals(labelled[0][1]):
            raise InputError(
                f"The index of {name} differs from that of {labelled[0][0]}. Take both from one "
                "table or, to match rows by position, pass an array."
            )
    joined = pd.concat([own.reset_index(drop=True) for own in frames], axis=1, ignore_index=True)
    return joined.set_axis(labelled[0][1] if labelled else frames[0].index)


@dataclass(frozen=True)
class Arguments:
    """How to get the arguments back from any rows of the table, whose columns are numbered."""

    columns: dict[Path, tuple[range, list[str], bool]]  # positions, names, whether the user's
    constants: dict[Path, Any]

    def __call__(self, frame: pd.DataFrame) -> tuple[Any, dict[str, Any]]:
        values, given = dict(self.constants), dict[str, Any]()
        for path, (positions, names, named) in self.columns.items():
            own = frame[list(positions)]
            values[path] = own.set_axis(names if named else range(len(names)), axis="columns")
        for (key, *arm), value in values.items():
            given[key] = given.get(key, {}) | {arm[0]: value} if arm else value
        return given.pop("X", None), given

    @property
    def named(self) -> dict[str, int]:
        """The covariates and controls."""
        tables = [self.columns[key,] for key in ("controls", "X") if (key,) in self.columns]
        return {name: at for own, names, _ in tables for at, name in zip(own, names, strict=True)}


def count_rows(data: Any) -> int | None:
    """Those of a table or column in memory; None for anything else."""
    shape = (len(data),) if isinstance(data, list | tuple) else getattr(data, "shape", ())
    return None if is_lazy(data) or not shape else int(shape[0])


def gather_arguments(given: Mapping[str, Any], context: Context) -> tuple[Pieces, Arguments]:
    """`given` has "X" and "outcome". Rows are matched by position, and any indexes must agree."""
    values = dict[Path, Any]()
    for key, value in given.items():
        if key.endswith("_hat") and isinstance(value, Mapping):
            values |= {(key, arm): own for arm, own in value.items()}
        elif value is not None:
            values[key,] = value
    pieces = {("outcome",): in_pieces(values["outcome",], "outcome", context)}
    rows, columns, by_path, first = len(pieces["outcome",][0]), {}, dict[Path, Pieces](), 0
    for path, value in list(values.items()):
        if path[0].endswith("_hat") and not is_lazy(value) and count_rows(value) != rows:
            continue
        own, names, named = pieces.get(path) or in_pieces(value, path[0].lower(), context)
        if len(own) != rows:
            raise InputError(f"{path[0]} has {len(own):,} rows, but the outcome has {rows:,}.")
        by_path[path], columns[path] = (
            own,
            (range(first, first := first + len(names)), names, named),
        )
        del values[path]
    edges = np.unique(np.cumsum([0, *next(iter(by_path.values())).counts]))
    tasks = list(map(list, zip(*(own.cut(edges) for own in by_path.values()), strict=True)))
    frames = context.store(_side_by_side, tasks, list(by_path))
    return Pieces(frames, np.diff(edges).tolist()), Arguments(columns, values)

"""A table as it arrives: consecutive frames of any sizes, held where the tasks run."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts
from grf_pipeline.runtime.context import Context

Cut = list[Any]  # some frames; then, for each, the span to take and what to add to its index


def concatenate(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """A column stays a category even if the frames list different levels."""
    if len(frames) == 1:
        return frames[0]
    joined = pd.concat(frames)
    categories = [name for name, kind in frames[0].dtypes.items() if kind == "category"]
    joined = joined.astype(dict.fromkeys(categories, "category"))
    joined.attrs = frames[0].attrs
    return joined


def join(cut: Cut) -> pd.DataFrame:
    """The rows of one of `Pieces.cut`, inside a task."""
    parts = []
    for frame, (start, end, shift) in zip(*cut, strict=True):
        part = frame.iloc[start:end]
        parts.append(part.set_axis(part.index + shift) if shift else part)
    return concatenate(parts)


def _pick(task: list[Any]) -> pd.DataFrame:
    cut, positions = task
    return join(cut).iloc[positions]


@dataclass(frozen=True)
class Pieces:
    """`frames` are what `Context.store` gave, or frames of this process."""

    frames: list[Any]
    counts: list[int]  # of each frame's rows
    shifts: list[int] | None = None  # which make the frames' indexes count the rows of a file

    def __len__(self) -> int:
        return sum(self.counts)

    def cut(self, edges: Counts) -> list[Cut]:
        """The rows between each pair of edges, however the pieces divide them."""
        starts, shifts = np.cumsum([0, *self.counts]), self.shifts or [0] * len(self.counts)
        cuts = []
        for start, end in itertools.pairwise(edges.tolist()):
            reached = range(starts.searchsorted(start, "right") - 1, starts.searchsorted(end))
            used = [piece for piece in reached if self.counts[piece]]
            spans = [
                (max(0, start - int(starts[i])), end - int(starts[i]), shifts[i]) for i in used
            ]
            cuts.append([[self.frames[piece] for piece in used], spans])
        return cuts

    def cut_with_starts(self, edges: Counts) -> list[list[Any]]:
        """Tasks that each have a cut, and the position of its first row."""
        return list(map(list, zip(self.cut(edges), edges[:-1].tolist(), strict=True)))

    def take(self, rows: Counts, context: Context, label: str = "") -> pd.DataFrame:
        """These ascending rows, brought to this process."""
        edges = np.unique(np.cumsum([0, *self.counts]))
        by_piece = np.split(rows, rows.searchsorted(edges[1:-1]))
        tasks = [
            [cut, own - start]
            for cut, own, start in zip(self.cut(edges), by_piece, edges, strict=False)
            if len(own)
        ]
        return concatenate(list(context.map(_pick, tasks, label=label)))

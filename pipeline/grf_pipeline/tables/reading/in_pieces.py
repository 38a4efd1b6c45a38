"""Read a large data set as pieces: on the workers if they can, and else through this process."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.partitions import MOST_ROWS
from grf_pipeline.tables.pieces import Pieces
from grf_pipeline.tables.reading.files import Source, combined_digest, digest_of
from grf_pipeline.tables.reading.parts import Part
from grf_pipeline.tables.reading.reader import RowGroups

Keep = Callable[[pd.DataFrame], Any]  # which of some rows to keep, or None for all


def _kept(frame: pd.DataFrame, keep: Keep) -> pd.DataFrame:
    wanted = keep(frame)
    kept = frame.copy(deep=False) if wanted is None else frame[wanted]
    kept.attrs["rows read"] = len(frame)
    return kept


def _read_piece(groups: RowGroups, reader: Carried, keep: Keep) -> pd.DataFrame:
    return _kept(reader.value.read_groups(groups), keep)


def _counts(frame: list[pd.DataFrame]) -> tuple[int, int]:
    return len(frame[0]), frame[0].attrs["rows read"]


def _sees(parts: list[Part]) -> bool:
    try:
        for part in parts:
            with part.stored() as stream:
                if stream.seek(0, 2) != part.size:
                    return False
    except OSError:
        return False
    return True


def _joined_runs(groups: list[RowGroups]) -> list[RowGroups]:
    """A file's short row groups are read together."""
    runs = groups[:1]
    for own in groups[1:]:
        last = runs[-1]
        if own.part is last.part and last.rows + own.rows <= MOST_ROWS:
            runs[-1] = last._replace(numbers=last.numbers + own.numbers, rows=last.rows + own.rows)
        else:
            runs.append(own)
    return runs


@dataclass(frozen=True)
class Read:
    pieces: Pieces  # each frame's index, once shifted, numbers its rows in the data set
    dropped: int
    fingerprint: str


def _as_pieces(frames: list[Any], fingerprint: str, context: Context) -> Read:
    counts, read = zip(*context.map(_counts, [[frame] for frame in frames]), strict=True)
    shifts = np.cumsum([0, *read[:-1]]).tolist()
    return Read(Pieces(frames, list(counts), shifts), sum(read) - sum(counts), fingerprint)


def read_on_workers(source: Source, keep: Keep, context: Context) -> Read | None:
    """None, unless the data set is Parquet that every worker can open."""
    if not (found := source.row_groups):
        return None
    reader, groups = found
    parts = list({id(own.part): own.part for own in groups}.values())
    if not all(context.backend.everywhere(_sees, [parts[0], parts[-1]])):
        return None
    frames = context.store(
        _read_piece, _joined_runs(groups), Carried(reader), keep, label="Reading"
    )
    digests = context.map(digest_of, source.parts, label="Fingerprinting")
    return _as_pieces(frames, combined_digest(digests), context)


def send_to_workers(
    source: Source, batches: Iterable[pd.DataFrame], keep: Keep, context: Context
) -> Read:
    """For the `batches` of any data set, which this process reads a few at a time."""
    frames = []
    for frame in context.backend.store(_kept, batches, keep):
        frames.append(frame)
        context.report("Batches read", len(frames))
    return _as_pieces(frames, source.fingerprint(), context)

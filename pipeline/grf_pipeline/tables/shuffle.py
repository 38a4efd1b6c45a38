"""Move rows between partitions, so that those of one unit meet."""

from typing import Any

import numpy as np

from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.partitions import Arrays

FAN = 8  # parts that one task reads
TO = "to"  # the array that numbers each row's destination


def _gather(task: list[Any], span: int) -> Arrays:
    parts, number = task
    kept = [np.flatnonzero(part[TO] % span == number % span) for part in parts]
    return {
        name: np.concatenate([part[name][rows] for part, rows in zip(parts, kept, strict=True)])
        for name in parts[0]
    }


def shuffle(parts: list[Any], context: Context, label: str = "") -> list[Any]:
    """As many stored parts again, each with the rows that were sent `TO` it, in their old order.

    Each round settles one digit of the destination, so that tasks grow as parts × log(parts).
    """
    count, stride = len(parts), 1
    while stride < count:
        span = stride * FAN
        tasks = []
        for number in range(count if span >= count else -(-count // span) * span):
            first = number - number % span
            tasks.append([parts[first + number % stride : first + span : stride], number])
        parts, stride = context.store(_gather, tasks, span, label=label), span
    return parts

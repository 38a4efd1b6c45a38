"""Censored times: log-rank splits, and Kaplan–Meier or Nelson–Aalen curves from α.

With d(t) the weight of events at t and r(t) the weight at risk, the hazard is h = d/r.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.alpha.assembly import Sparse, entries_of
from grf_kernels.alpha.tally import Tally, add, drain
from grf_kernels.arrays import Counts, Floats, Indices
from grf_kernels.compiler.callbacks import RELABEL
from grf_kernels.compiler.jit import callback, kernel, step
from grf_kernels.compiler.views import line, part, sum_of
from grf_kernels.records import TOLERANCE, Labels

TIME, EVENT = range(2)  # the columns of the values; the tree's rows are numbered in time order


@callback(RELABEL)
def relabel_survival(labels: Labels, rows: Indices, score: object) -> float:
    """ρᵢ = eventᵢ − Σ_{t ≤ timeᵢ} h(t), whose sum over a child is the log-rank numerator."""
    first, size = rows[0], len(rows)
    times, events = line(labels.values, TIME, first, size), line(labels.values, EVENT, first, size)
    weights, pseudo = part(labels.weights, first, size), line(labels.pseudo, 0, first, size)
    total = sum_of(weights)
    at_risk, cumulative, failing, leaving, jumps = total, 0.0, 0.0, 0.0, 0
    for row in range(size):
        failing, leaving = failing + weights[row] * events[row], leaving + weights[row]
        pseudo[row] = -1.0  # until the last row of its time
        if row == size - 1 or times[row + 1] != times[row]:
            pseudo[row] = cumulative = cumulative + failing / max(at_risk, leaving, 1e-300)
            at_risk, jumps, failing, leaving = at_risk - leaving, jumps + (failing > 0), 0.0, 0.0
    energy = 0.0
    for row in range(size - 1, -1, -1):
        cumulative = pseudo[row] if pseudo[row] >= 0 else cumulative
        pseudo[row] = weights[row] * (events[row] - cumulative)
        energy += pseudo[row] * pseudo[row]
    return energy if jumps > 1 and energy > (TOLERANCE * total) ** 2 / len(rows) else 0.0


class Data(NamedTuple):
    """The training rows. A slot is 2 × the rank of a time, plus 1 for censoring."""

    slots: Indices  # (n)
    weights: Floats  # (n)
    times: Floats  # the distinct times, ascending
    product_limit: bool  # Kaplan–Meier; otherwise exp(−Nelson–Aalen)


class Targets(NamedTuple):
    times: Floats  # (k)
    areas: Counts  # (k): 1 for the area under the curve up to that time, 0 for its height there


@kernel
def tabulate(alpha: Sparse, data: Data, tally: Tally, out: Sparse) -> None:
    """Each query's occupied slots, ascending, with the weight αs in that slot or a later one."""
    for query in range(len(alpha.starts) - 1):
        entries = entries_of(alpha, query)
        for entry, row in enumerate(entries.rows):
            if data.weights[row] > 0:
                add(tally, data.slots[row], entries.weights[entry] * data.weights[row])
        start = out.starts[query]
        at_risk = out.weights[start:]
        count = drain(tally, out.rows[start:], at_risk)
        for entry in range(count - 2, -1, -1):
            at_risk[entry] += at_risk[entry + 1]
        out.starts[query + 1] = start + count


@step
def _hazard(table: Sparse, entry: int, end: int) -> float:
    later = table.weights[entry + 1] if entry + 1 < end else 0.0
    return (1 - (table.rows[entry] & 1)) * (1 - later / table.weights[entry])


@step
def _surviving(hazard: float, data: Data) -> float:
    return 1 - hazard if data.product_limit else np.exp(-hazard)


@kernel
def read_curves(table: Sparse, data: Data, targets: Targets, out: Floats) -> None:
    """Fill `out` (queries, k) for ascending targets. A query without neighbours is skipped."""
    for query in range(len(out)):
        entry, end = table.starts[query], table.starts[query + 1]
        height, area, reached = 1.0, 0.0, 0.0
        for target in range(len(targets.times) if end > entry else 0):
            limit = targets.times[target]
            while entry < end and data.times[table.rows[entry] >> 1] <= limit:
                time = data.times[table.rows[entry] >> 1]
                area, reached = area + height * (time - reached), time
                height *= _surviving(_hazard(table, entry, end), data)
                entry += 1
            area_to_limit = area + height * (limit - reached)
            out[query, target] = area_to_limit if targets.areas[target] else height


@kernel
def influence(
    sparse: tuple[Sparse, Sparse],
    data: Data,
    target: tuple[float, int],
    estimates: Floats,
    by_slot: Floats,
    out: Floats,
) -> None:
    """Each entry's influence on one target: −sᵢ Σₜ c(t) (eventᵢ(t) − h(t)·at riskᵢ(t)) / r(t).

    c(t) is minus the estimate's derivative by h(t). `sparse` is α and what `tabulate` made of it.
    """
    (alpha, table), (limit, is_area) = sparse, target
    for query in range(len(estimates)):
        height, area, reached, expected, end = 1.0, 0.0, 0.0, 0.0, table.starts[query + 1]
        for entry in range(table.starts[query], end):
            slot, pull = table.rows[entry], 0.0
            if not slot & 1 and data.times[slot >> 1] <= limit:
                time, hazard = data.times[slot >> 1], _hazard(table, entry, end)
                area, reached = area + height * (time - reached), time
                height *= _surviving(hazard, data)
                if height > 0:
                    pull = (estimates[query] - is_area * area) / table.weights[entry]
                    pull /= 1 - hazard if data.product_limit else 1.0
                expected += pull * hazard
            by_slot[slot] = expected - pull
        entries = entries_of(alpha, query)
        for entry, row in enumerate(entries.rows):
            out[entries.first + entry] = data.weights[row] * by_slot[data.slots[row]]

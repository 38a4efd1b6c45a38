"""Arithmetic over the entries of a sparse α block, whatever weighting made it."""

from typing import NamedTuple

from grf_kernels.alpha.assembly import Sparse, entries_of
from grf_kernels.arrays import WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step


class Form(NamedTuple):
    """Each query's linear function of a row: Σₜ slopes[query, t] × row[columns[t]]."""

    columns: Indices
    slopes: Floats


@kernel
def average_products(
    alpha: Sparse, columns: Floats, weights: Floats, pairs: Indices, out: Floats
) -> None:
    """out[query, t] += Σᵢ αᵢsᵢ × columns[i, a] × columns[i, b], where (a, b) = pairs[t]."""
    for query in range(len(out)):
        entries = entries_of(alpha, query)
        for entry, row in enumerate(entries.rows):
            line, weight = columns[row], entries.weights[entry] * weights[row]
            for pair in range(len(pairs)):
                out[query, pair] += weight * line[pairs[pair, 0]] * line[pairs[pair, 1]]


@step
def _evaluate(form: Form, query: int, line: Floats) -> float:
    total = 0.0
    for term in range(len(form.columns)):
        total += form.slopes[query, term] * line[form.columns[term]]
    return total


@kernel
def add_product(
    alpha: Sparse, columns: Floats, weights: Floats, forms: tuple[Form, Form], out: Floats
) -> None:
    """out[entry] += sᵢ × the product of two forms, for the entry's query and row i."""
    for query in range(len(alpha.starts) - 1):
        rows, _, first = entries_of(alpha, query)
        for entry, row in enumerate(rows):
            left = _evaluate(forms[0], query, columns[row])
            out[first + entry] += weights[row] * left * _evaluate(forms[1], query, columns[row])


@kernel
def sandwich(
    alpha: Sparse, influence: Floats, units: Indices, sums: Floats, out: Floats, counts: Floats
) -> None:
    """out[query] += Σ_g v_g v_g′, where v_g = Σ αᵢ × influence[:, i] over unit g's entries.

    `influence` is (k, entries); `units` (n) numbers the clusters; `counts` (queries) gets the
    number of units met. `sums` (units, k + 1) is zeroed scratch, whose last column marks them.
    """
    size = len(influence)
    for query in range(len(out)):
        rows, weights, first = entries_of(alpha, query)
        for entry, row in enumerate(rows):
            line = sums[units[row]]
            for column in range(size):
                line[column] += weights[entry] * influence[column, first + entry]
            line[size] = 1.0
        for row in rows:
            line = sums[units[row]]
            if line[size]:
                for left in range(size):
                    for right in range(size):
                        out[query, left, right] += line[left] * line[right]
                counts[query] += 1
                line.fill(0.0)


@kernel
def sandwich_by_row(alpha: Sparse, influence: Floats, out: Floats) -> None:
    """`sandwich`, where each entry is a unit of its own."""
    for query in range(len(out)):
        _, weights, first = entries_of(alpha, query)
        for left in range(len(influence)):
            for right in range(len(influence)):
                lefts, rights = influence[left, first:], influence[right, first:]
                sums = lanes.doubles(0)
                for start in range(0, len(weights), WIDTH):
                    inside, weight = lanes.inside(weights, start), lanes.load(weights, start)
                    terms = weight * lanes.load(lefts, start) * (weight * lanes.load(rights, start))
                    sums = sums + lanes.where(inside, terms, 0)
                out[query, left, right] += lanes.total(sums)

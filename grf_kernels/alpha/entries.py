"""Arithmetic over the entries of a sparse α block, whatever weighting made it."""

from typing import Any, NamedTuple

from grf_kernels.alpha.assembly import Sparse, entries_of
from grf_kernels.alpha.factored import Statistics
from grf_kernels.arrays import WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import part

TILE = 8 * WIDTH  # entries at a time


class Form(NamedTuple):
    """Each query's linear function of a row: Σₜ slopes[query, t] × row[columns[t]]."""

    columns: Indices
    slopes: Floats


@step
def _lay_out(rows: Indices, products: Statistics, tile: Floats) -> None:
    """tile[:, j] = the columns of rows[j], and then its weight, so that vectors can read them."""
    last = len(tile) - 1
    for position in range(len(rows)):
        row = rows[position]
        values = products.columns[row]
        for column in range(last):
            tile[column, position] = values[column]
        tile[last, position] = products.weights[row]


@kernel
def average_products(alpha: Sparse, products: Statistics, tile: Floats, out: Floats) -> None:
    """out[query, t] += Σᵢ αᵢsᵢ × columns[i, a] × columns[i, b], where (a, b) = pairs[t].

    `tile` (columns + 1, TILE) is scratch that holds finite numbers.
    """
    pairs, weights = products.pairs, tile[len(tile) - 1]
    for query in range(len(out)):
        entries = entries_of(alpha, query)
        for first in range(0, len(entries.rows), TILE):
            size = min(TILE, len(entries.rows) - first)
            _lay_out(part(entries.rows, first, size), products, tile)
            for start in range(0, size, WIDTH):
                share = lanes.load(entries.weights, first + start)
                lanes.write(weights, start, share * lanes.read(weights, start))
            for pair in range(len(pairs)):
                left, right, sums = tile[pairs[pair, 0]], tile[pairs[pair, 1]], lanes.doubles(0)
                for start in range(0, size, WIDTH):
                    weighted = lanes.read(weights, start) * lanes.read(left, start)
                    sums = sums + weighted * lanes.read(right, start)
                out[query, pair] += lanes.total(sums)


@step
def _evaluate(form: Form, query: int, tile: Floats, start: int) -> Any:
    total = lanes.doubles(0)
    for term in range(len(form.columns)):
        total = total + lanes.read(tile[form.columns[term]], start) * form.slopes[query, term]
    return total


@kernel
def add_product(
    alpha: Sparse, products: Statistics, forms: tuple[Form, Form], tile: Floats, out: Floats
) -> None:
    """out[entry] += sᵢ × the product of two forms, for the entry's query and row i."""
    for query in range(len(alpha.starts) - 1):
        rows, _, offset = entries_of(alpha, query)
        for first in range(0, len(rows), TILE):
            size = min(TILE, len(rows) - first)
            _lay_out(part(rows, first, size), products, tile)
            own = part(out, offset + first, size)
            for start in range(0, size, WIDTH):
                left = lanes.read(tile[len(tile) - 1], start) * _evaluate(
                    forms[0], query, tile, start
                )
                product = left * _evaluate(forms[1], query, tile, start)
                lanes.store(own, start, lanes.load(own, start) + product)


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

"""Arithmetic over the entries of a sparse α block, whatever weighting made it."""

from typing import NamedTuple

from grf_kernels.alpha import Sparse
from grf_kernels.arrays import Floats, Indices
from grf_kernels.jit import kernel, step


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
        for entry in range(alpha.starts[query], alpha.starts[query + 1]):
            row = alpha.rows[entry]
            line, weight = columns[row], alpha.weights[entry] * weights[row]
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
        for entry in range(alpha.starts[query], alpha.starts[query + 1]):
            row = alpha.rows[entry]
            left = _evaluate(forms[0], query, columns[row])
            out[entry] += weights[row] * left * _evaluate(forms[1], query, columns[row])


@step
def _add_outer(vector: Floats, out: Floats) -> None:
    for first in range(len(vector)):
        for second in range(len(vector)):
            out[first, second] += vector[first] * vector[second]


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
        for entry in range(alpha.starts[query], alpha.starts[query + 1]):
            line = sums[units[alpha.rows[entry]]]
            for column in range(size):
                line[column] += alpha.weights[entry] * influence[column, entry]
            line[size] = 1.0
        for entry in range(alpha.starts[query], alpha.starts[query + 1]):
            line = sums[units[alpha.rows[entry]]]
            if line[size]:
                _add_outer(line[:size], out[query])
                counts[query] += 1
                for column in range(size + 1):
                    line[column] = 0.0

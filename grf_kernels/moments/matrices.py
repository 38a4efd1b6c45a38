"""Arithmetic on the top-left corners of small scratch matrices."""

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.compiler.jit import step

DEPENDENT = 1e-10  # a column that keeps less of its length than this lies in the others' span


@step
def multiply(left: Floats, right: Floats, shape: tuple[int, int, int], out: Floats) -> None:
    """out = left·right, where `shape` is (rows, inner, columns)."""
    for row in range(shape[0]):
        for column in range(shape[2]):
            total = 0.0
            for inner in range(shape[1]):
                total += left[row, inner] * right[inner, column]
            out[row, column] = total


@step
def dot(first: Floats, second: Floats, size: int) -> float:
    """Four running sums hide the latency of each addition."""
    a = b = c = d = 0.0
    for quarter in range(size // 4):
        a += first[4 * quarter] * second[4 * quarter]
        b += first[4 * quarter + 1] * second[4 * quarter + 1]
        c += first[4 * quarter + 2] * second[4 * quarter + 2]
        d += first[4 * quarter + 3] * second[4 * quarter + 3]
    for position in range(size - size % 4, size):
        a += first[position] * second[position]
    return (a + b) + (c + d)


@step
def pseudo_invert(matrix: Floats, rows: int, columns: int, triangle: Floats, out: Floats) -> bool:
    """out = (A′A)⁻¹A′ through A = QR, or False if A lacks full column rank.

    Gram–Schmidt is run twice per column, which restores orthogonality. `triangle` is scratch.
    """
    for column in range(columns):
        vector = out[column]
        for row in range(rows):
            vector[row] = matrix[row, column]
        for earlier in range(column):
            triangle[earlier, column] = 0.0
        before = dot(vector, vector, rows)
        for repeat in range(2 * column):
            earlier = repeat % column
            overlap = dot(out[earlier], vector, rows)
            triangle[earlier, column] += overlap
            for row in range(rows):
                vector[row] -= overlap * out[earlier, row]
        length = triangle[column, column] = np.sqrt(dot(vector, vector, rows))
        if not length > DEPENDENT * np.sqrt(before):
            return False
        for row in range(rows):
            vector[row] /= length
    for column in range(columns - 1, -1, -1):
        for row in range(rows):
            for later in range(column + 1, columns):
                out[column, row] -= triangle[column, later] * out[later, row]
            out[column, row] /= triangle[column, column]
    return True

"""One step of gradient boosting: a tree grown level by level from histograms of byte codes.

Node k has the children 2k and 2k + 1, and the root is 1.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Floats, Singles
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.learn.state import LEAF

PULL, MASS = range(2)  # a row's gradient and curvature, and their sums
CODES = 256


class Tree(NamedTuple):
    """By node. Rows at a leaf go on to the left, so that all of them reach the last level."""

    terms: Counts  # or LEAF
    cuts: Bytes  # the highest code that goes left
    sums: Floats  # (nodes, 2)


@step
def _child(tree: Tree, node: int | np.uint8, codes: Bytes) -> np.uint8:
    return np.uint8(2 * node + (codes[np.uint32(max(tree.terms[node], 0))] > tree.cuts[node]))


@step
def _split(histogram: Floats, least: float, tree: Tree, node: int) -> None:
    """`histogram` is the node's: (terms, CODES, 2)."""
    pull = mass = 0.0
    for code in range(CODES):
        pull, mass = pull + histogram[0, code, PULL], mass + histogram[0, code, MASS]
    tree.sums[node, PULL], tree.sums[node, MASS] = pull, mass
    tree.terms[node], tree.cuts[node] = LEAF, CODES - 1
    best, left_pull, left_mass = pull**2 / max(mass, 1e-300), pull, mass
    for term in range(len(histogram)):
        below = weight = 0.0
        for code in range(CODES - 1):
            below, weight = (
                below + histogram[term, code, PULL],
                weight + histogram[term, code, MASS],
            )
            if min(weight, mass - weight) >= least:
                gain = below**2 / weight + (pull - below) ** 2 / (mass - weight)
                if gain > best:
                    best, left_pull, left_mass = gain, below, weight
                    tree.terms[node], tree.cuts[node] = term, code
    tree.sums[2 * node, PULL], tree.sums[2 * node, MASS] = left_pull, left_mass
    tree.sums[2 * node + 1, PULL] = pull - left_pull
    tree.sums[2 * node + 1, MASS] = mass - left_mass


@kernel
def grow_step(
    codes: Bytes, rows: Singles, least: float, scratch: tuple[Bytes, Floats], tree: Tree
) -> None:
    """For `codes` (n, terms) and `rows` (n, 2). A child needs the `least` mass.

    `scratch` is each row's node, and histograms: (half the nodes, terms, CODES, 2). A right
    child's is its parent's less the left's.
    """
    (nodes, histograms), first = scratch, 1
    nodes.fill(1)
    while first < len(histograms):
        histograms[first : 2 * first].fill(0)
        for row in range(len(rows)):
            if first > 1:
                nodes[row] = _child(tree, nodes[row], codes[row])
            if first == 1 or nodes[row] % 2 == 0:
                own, pull, mass = histograms[nodes[row]], rows[row, PULL], rows[row, MASS]
                for term in range(codes.shape[1]):
                    own[term, codes[row, term], PULL] += pull
                    own[term, codes[row, term], MASS] += mass
        for node in range(first, 2 * first):
            if node > 1 and node % 2:
                right, left, both = histograms[node], histograms[node - 1], histograms[node // 2]
                for cell in np.ndindex(right.shape):
                    right[cell] = both[cell] - left[cell]
            _split(histograms[node], least, tree, node)
        first *= 2


@kernel
def take_step(codes: Bytes, tree: Tree, values: Floats, slopes: Floats, residuals: Floats) -> None:
    """Subtract from each row's residual its slope × the value of its node in the last level."""
    for row in range(len(residuals)):
        node, first = np.uint8(1), 1
        while 2 * first < len(values):
            node, first = _child(tree, node, codes[row]), 2 * first
        residuals[row] -= slopes[row] * values[node]

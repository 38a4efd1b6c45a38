"""One step of gradient boosting: a tree grown level by level from histograms of byte codes.

Node k has the children 2k and 2k + 1, and the root is 1.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import line
from grf_kernels.learn.state import LEAF

PULL, MASS = range(2)  # a row's gradient and curvature, and their sums
CODES = 256


class Tree(NamedTuple):
    """By node. Rows at a leaf go on to the left, so that all of them reach the last level."""

    terms: Counts  # or LEAF
    cuts: Bytes  # the highest code that goes left
    sums: Floats  # (nodes, 2)


class Scratch(NamedTuple):
    nodes: Bytes  # (n): each row's
    listed: Indices  # (n + 1)
    histograms: Floats  # (half the nodes, terms × CODES × 2)


@step
def _child(tree: Tree, node: int | np.uint8, codes: Bytes) -> np.uint8:
    return np.uint8(2 * node + (codes[np.uint32(max(tree.terms[node], 0))] > tree.cuts[node]))


@step
def _split(histogram: Floats, least: float, tree: Tree, node: int) -> None:
    pull = mass = 0.0
    for cell in range(0, 2 * CODES, 2):
        pull, mass = pull + histogram[cell + PULL], mass + histogram[cell + MASS]
    tree.sums[node, PULL], tree.sums[node, MASS] = pull, mass
    tree.terms[node], tree.cuts[node] = LEAF, CODES - 1
    best, left_pull, left_mass = pull**2 / max(mass, 1e-300), pull, mass
    for term in range(len(histogram) // (2 * CODES) if mass >= 2 * least else 0):
        below, weight, sums = 0.0, 0.0, histogram[2 * CODES * term :]
        for code in range(CODES - 1):
            below, weight = below + sums[2 * code + PULL], weight + sums[2 * code + MASS]
            # The gain is the first over the second, but a division would take most of the time.
            squares = below**2 * (mass - weight) + (pull - below) ** 2 * weight
            product = weight * (mass - weight)
            if squares > best * product and min(weight, mass - weight) >= least:
                best, left_pull, left_mass = squares / product, below, weight
                tree.terms[node], tree.cuts[node] = term, code
    tree.sums[2 * node, PULL], tree.sums[2 * node, MASS] = left_pull, left_mass
    tree.sums[2 * node + 1, PULL] = pull - left_pull
    tree.sums[2 * node + 1, MASS] = mass - left_mass


@step
def _is_lighter(tree: Tree, node: int) -> bool:
    """Of two siblings. The root counts as such."""
    left = node & ~1
    return node == 1 or (tree.sums[left, MASS] > tree.sums[left + 1, MASS]) == (node > left)


@step
def _add_rows(codes: Bytes, rows: Floats, listed: Indices, scratch: Scratch) -> None:
    for row in listed:
        histogram, pair = scratch.histograms[scratch.nodes[row]], lanes.read_pair(rows[row], 0)
        for term, code in enumerate(line(codes, row, 0, codes.shape[1])):
            cell = 2 * (CODES * term + code)
            lanes.write(histogram, cell, lanes.read_pair(histogram, cell) + pair)


@kernel
def grow_step(codes: Bytes, rows: Floats, least: float, scratch: Scratch, tree: Tree) -> None:
    """For `codes` (n, terms) and `rows` (n, 2). A child needs the `least` mass.

    Only the lighter child's rows are summed. The other's histogram is its parent's less that one.
    """
    (nodes, listed, histograms), first = scratch, 1
    nodes.fill(1)
    while first < len(histograms):
        lighter, count = 0, np.uint32(0)
        for node in range(first, 2 * first):
            if _is_lighter(tree, node):
                lighter |= 1 << node
                histograms[node].fill(0)
        for row in range(len(rows) if first > 1 else 0):
            nodes[row] = _child(tree, nodes[row], codes[row])
        for row in range(len(rows)):
            listed[count] = row
            count = np.uint32(count + (lighter >> nodes[row] & 1))
        _add_rows(codes, rows, listed[:count], scratch)
        for node in range(first, 2 * first):
            own, sibling, both = histograms[node], histograms[node ^ 1], histograms[node // 2]
            for cell in range(0 if lighter >> node & 1 else len(own)):
                own[cell] = both[cell] - sibling[cell]
            _split(own, least, tree, node)
        first *= 2


@kernel
def take_step(codes: Bytes, tree: Tree, values: Floats, slopes: Floats, residuals: Floats) -> None:
    """Subtract from each row's residual its slope × the value of its node in the last level."""
    for row in range(len(residuals)):
        node, first = np.uint8(1), 1
        while 2 * first < len(values):
            node, first = _child(tree, node, codes[row]), 2 * first
        residuals[row] -= slopes[row] * values[node]

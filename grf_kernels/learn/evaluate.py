"""The values of stored curves and trees at a block of rows. Each adds to a slot of the output."""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Floats, Indices, Singles
from grf_kernels.compiler.jit import kernel
from grf_kernels.learn.state import KNOTS, LEAF


class Basis(NamedTuple):
    """Row i lies shares[t, i] of the way from value cells[t, i] of term t to the next."""

    cells: Bytes  # (terms, n)
    shares: Singles  # (terms, n)


class CurveList(NamedTuple):
    slots: Indices
    terms: Indices
    values: Floats  # (curves, SIZE)


class NodeList(NamedTuple):
    """The trees one after another, each with its nodes in rising order."""

    slots: Indices
    nodes: Bytes
    terms: Counts  # or LEAF
    values: Singles  # a leaf's value, or the highest code that goes left


@kernel
def locate(inputs: Floats, knots: Floats, basis: Basis) -> None:
    """`inputs` is (terms, n). Those beyond a term's ascending `knots` count as the end ones."""
    for term in range(len(inputs)):
        own = knots[term]
        for row in range(inputs.shape[1]):
            value, cell = min(max(inputs[term, row], own[0]), own[-1]), 0
            for knot in range(1, KNOTS - 1):
                cell += value > own[knot]
            width = own[cell + 1] - own[cell]
            share = (value - own[cell]) / width if width > 0 else 0.0
            blank = np.isnan(inputs[term, row])
            basis.cells[term, row] = KNOTS - 1 if blank else cell
            basis.shares[term, row] = 1.0 if blank else share


@kernel
def add_curves(basis: Basis, curves: CurveList, out: Floats) -> None:
    for curve in range(len(curves.slots)):
        term, values, sums = curves.terms[curve], curves.values[curve], out[curves.slots[curve]]
        cells, shares = basis.cells[term], basis.shares[term]
        for row in range(len(sums)):
            cell = cells[row]
            sums[row] += values[cell] + shares[row] * (values[cell + 1] - values[cell])


@kernel
def add_trees(codes: Bytes, trees: NodeList, labels: Bytes, out: Singles) -> None:
    """`labels` (n) is scratch."""
    for entry in range(len(trees.nodes)):
        node, term, value = trees.nodes[entry], trees.terms[entry], trees.values[entry]
        if node == 1:
            labels.fill(1)
        if term == LEAF:
            sums = out[trees.slots[entry]]
            for row in range(len(labels)):
                sums[row] += value if labels[row] == node else np.float32(0)
        else:
            own, cut, left, right = codes[term], np.uint8(value), 2 * node, 2 * node + 1
            for row in range(len(labels)):
                child = np.uint8(left) if own[row] <= cut else np.uint8(right)
                labels[row] = child if labels[row] == node else labels[row]

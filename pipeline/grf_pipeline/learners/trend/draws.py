"""One chain's posterior draws of the trend, as they are stored and evaluated."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_kernels.learn.evaluate import Basis, CurveList, NodeList, add_curves, add_trees
from grf_kernels.learn.state import KNOTS, SIZE
from grf_pipeline.learners.trend.terms import make_basis, to_codes


def sum_curves(basis: Basis, curves: CurveList, slots: int) -> Floats:
    """(slots, rows)"""
    sums = np.zeros((slots, basis.cells.shape[1]))
    add_curves(basis, curves, sums)
    return sums


def list_curves(values: Floats) -> CurveList:
    """Those of `values` (slots, terms, SIZE) that are not zero."""
    slots, terms = np.nonzero(values.any(axis=2))
    return CurveList(slots.astype(np.uint32), terms.astype(np.uint32), values[slots, terms])


def _no_trees() -> NodeList:
    nodes, terms = np.zeros(0, np.uint8), np.zeros(0, np.int64)
    return NodeList(np.zeros(0, np.uint32), nodes, terms, np.zeros(0, np.float32))


def _chosen(curves: CurveList, kept: Any) -> CurveList:
    return CurveList(curves.slots[kept], curves.terms[kept], curves.values[kept])


def join_lists(kind: Any, lists: Iterable[Any]) -> Any:
    """One `CurveList` or `NodeList`, from several in turn."""
    return kind(*map(np.concatenate, zip(*lists, strict=True)))


def _merge(curves: CurveList, slots: Any) -> CurveList:
    """In these other slots. Curves that then share a slot and a term become one."""
    pairs, places = np.unique([slots, curves.terms], axis=1, return_inverse=True)
    values = np.zeros((pairs.shape[1], curves.values.shape[1]))
    np.add.at(values, places.ravel(), curves.values)
    slots, terms = np.ascontiguousarray(pairs, np.uint32)
    return CurveList(slots, terms, values)


@dataclass(frozen=True, eq=False)
class Draws:
    """Part f of draw d has the slot d × parts + f. A coefficient is a combination of the parts.

    An index is a sum of curves. It serves as a further term, numbered after the covariates' own.
    """

    indices: CurveList  # each slot is an index
    index_knots: Floats  # (indices, KNOTS)
    curves: CurveList
    trees: NodeList
    readout: Floats  # (coefficients, parts)
    levels: Floats  # (draws, coefficients): what is subtracted to centre each
    variances: CurveList  # further posterior variance, which the draws do not show, in slot 0

    @classmethod
    def of_curves(cls, curves: Floats, indices: Floats, index_knots: Floats) -> "Draws":
        """One coefficient without trees. `curves` (2, terms, SIZE) are means, then variances."""
        means, variances, one = list_curves(curves[:1]), list_curves(curves[1:]), np.ones((1, 1))
        return cls(list_curves(indices), index_knots, means, _no_trees(), one, 0 * one, variances)

    @classmethod
    def of_trees(cls, trees: NodeList, coefficients: int) -> "Draws":
        """One draw without curves, with a slot for each coefficient."""
        none, readout = list_curves(np.zeros((0, 0, SIZE))), np.eye(coefficients)
        return cls(none, np.zeros((0, KNOTS)), none, trees, readout, 0 * readout[:1], none)

    @classmethod
    def mixed(cls, shares: list[tuple["Draws", Floats]], terms: int) -> "Draws":
        """One draw: the sum of each matrix times its draws' mean. Covariates have `terms`."""
        indices, curves, trees, slot, index = [], [], [], 0, 0

        def renumbered(own: Any) -> Any:
            shift = (own.terms >= terms).astype(own.terms.dtype) * index
            return own._replace(slots=own.slots + slot, terms=own.terms + shift)

        for draws, _ in shares:
            indices.append(draws.indices._replace(slots=draws.indices.slots + index))
            curves.append(renumbered(draws._summed[0]))
            trees.append(renumbered(draws._summed[1]))
            slot, index = slot + draws.readout.shape[1], index + len(draws.index_knots)
        readouts = [matrix @ draws.readout / len(draws) for draws, matrix in shares]
        readout, alike = np.unique(np.hstack(readouts), axis=1, return_inverse=True)
        slots = alike.ravel().astype(np.uint32)  # parts that are read alike share one
        return cls(
            join_lists(CurveList, indices),
            np.vstack([draws.index_knots for draws, _ in shares]),
            _merge(joined := join_lists(CurveList, curves), slots[joined.slots]),
            (joined := join_lists(NodeList, trees))._replace(slots=slots[joined.slots]),
            readout,
            np.sum([matrix @ draws.levels.mean(axis=0) for draws, matrix in shares], axis=0)[None],
            list_curves(np.zeros((0, 0, SIZE))),
        )

    def part(self, number: int, count: int) -> "Draws":
        """One of `count` that add up to these: some of the trees, and a share of the curves."""
        own = np.cumsum(self.trees.nodes == 1) % count == number
        trees = NodeList(*(column[own] for column in self.trees))
        curves = self.curves._replace(values=self.curves.values / count)
        return replace(self, curves=curves, trees=trees, levels=self.levels / count)

    def __len__(self) -> int:
        return len(self.levels)

    @cached_property
    def _summed(self) -> tuple[CurveList, NodeList]:
        """All the draws in the slots of one."""
        parts = np.uint32(self.readout.shape[1])
        trees = self.trees._replace(slots=self.trees.slots % parts)
        return _merge(self.curves, self.curves.slots % parts), trees

    def _with_indices(self, basis: Basis) -> Basis:
        if not len(self.index_knots):
            return basis
        indices = sum_curves(basis, self.indices, len(self.index_knots))
        cells, shares = make_basis(indices, self.index_knots)
        return Basis(np.vstack([basis.cells, cells]), np.vstack([basis.shares, shares]))

    def _evaluate(self, basis: Basis, curves: CurveList, trees: NodeList, draws: int) -> Floats:
        """(draws, coefficients, rows)"""
        rows, parts = basis.cells.shape[1], self.readout.shape[1]
        stepped = np.zeros((draws * parts, rows), np.float32)
        add_trees(to_codes(basis), trees, np.empty(rows, np.uint8), stepped)
        sums = (sum_curves(basis, curves, len(stepped)) + stepped).reshape(draws, parts, rows)
        out = np.zeros((draws, len(self.readout), rows))
        for coefficient, part in zip(*np.nonzero(self.readout), strict=True):
            out[:, coefficient] += self.readout[coefficient, part] * sums[:, part]
        return out

    def mean(self, basis: Basis) -> Floats:
        """(coefficients, rows)"""
        total = self._evaluate(self._with_indices(basis), *self._summed, 1)[0]
        return total / len(self) - self.levels.mean(axis=0)[:, None]

    def at(self, basis: Basis) -> tuple[Floats, Floats]:
        """Every draw, (draws, coefficients, rows); and the further variance, (1, rows)."""
        basis = self._with_indices(basis)
        draws = self._evaluate(basis, self.curves, self.trees, len(self)) - self.levels[:, :, None]
        return draws, sum_curves(basis, self.variances, 1)

    def thinned(self, step: int) -> "Draws":
        """Every so many of the draws."""
        parts = self.readout.shape[1]

        def thin(listed: Any) -> Any:
            draw, part = np.divmod(listed.slots, np.uint32(parts))
            renumbered = listed._replace(slots=draw // np.uint32(step) * np.uint32(parts) + part)
            return listed._make(column[draw % step == 0] for column in renumbered)

        curves, trees = thin(self.curves), thin(self.trees)
        return replace(self, curves=curves, trees=trees, levels=self.levels[::step].copy())

    def only_joint(self, terms: int) -> "Draws":
        """The trees and the indices' curves, where the covariates have so many `terms`."""
        return replace(self, curves=_chosen(self.curves, self.curves.terms >= terms))

    def only_curves(self, terms: Counts) -> "Draws":
        curves = _chosen(self.curves, np.isin(self.curves.terms, terms))
        return replace(self, curves=curves, trees=_no_trees())

    def state(self) -> dict[str, Any]:
        def stored(curves: CurveList) -> dict[str, Any]:
            return {"slots": curves.slots, "terms": curves.terms, "values": curves.values}

        return {
            "indices": stored(self.indices),
            "index_knots": self.index_knots,
            "curves": stored(self.curves),
            "trees": dict(zip(("slots", "nodes", "terms", "values"), self.trees, strict=True)),
            "readout": self.readout,
            "levels": self.levels,
            "variances": stored(self.variances),
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Draws":
        def curves(key: str) -> CurveList:
            return CurveList(*(np.array(state[key][name]) for name in ("slots", "terms", "values")))

        trees = (np.array(state["trees"][name]) for name in ("slots", "nodes", "terms", "values"))
        return cls(
            curves("indices"),
            state["index_knots"],
            curves("curves"),
            NodeList(*trees),
            state["readout"],
            state["levels"],
            curves("variances"),
        )

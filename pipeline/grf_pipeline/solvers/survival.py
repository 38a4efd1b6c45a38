"""Survival curves and restricted means from the α-weighted risk sets."""

import numpy as np

from grf_kernels.alpha import assembly
from grf_kernels.arrays import Floats
from grf_kernels.moments import survival
from grf_pipeline.solvers.base import Callbacks, Equations, Solution, Splitting
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods


def _callbacks() -> Callbacks:
    return Callbacks(survival.relabel_survival)


class SurvivalEquations(Equations):
    """`outcome` is (times, events). Parameters follow the order of `targets`."""

    def __init__(
        self,
        outcome: tuple[Floats, Floats],
        weights: Floats,
        targets: survival.Targets,
        product_limit: bool,
    ) -> None:
        distinct, ranks = np.unique(outcome[0], return_inverse=True)
        slots = (2 * ranks + (outcome[1] == 0)).astype(np.uint32)
        self.data, self.targets = survival.Data(slots, weights, distinct, product_limit), targets
        self.parameters = [
            f"{'rmst' if area else 'S'}({time:.10g})" for time, area in zip(*targets, strict=True)
        ]

    def splitting(self, exact: bool) -> Splitting:
        """The log-rank score test. It is the only rule, as a curve has no one distance."""
        slots = self.data.slots
        values = np.column_stack([slots >> 1, 1 - (slots & 1)]).astype(float)
        visit = np.argsort(slots, kind="stable").astype(np.uint32)
        return Splitting(_callbacks, values, outputs=1, visit=visit, events=survival.EVENT)

    def working_width(self) -> tuple[int, int]:
        return 0, 1

    def pilot(self) -> tuple[Floats, Floats]:
        """The whole sample's log-rank scores."""
        slots, weights = self.data.slots, self.data.weights
        by_slot = np.bincount(slots, weights, 2 * len(self.data.times))
        at_risk = np.cumsum(by_slot[::-1])[::-1][::2]
        cumulative = np.cumsum(by_slot[::2] / np.where(at_risk > 0, at_risk, 1))
        return (1.0 - (slots & 1) - cumulative[slots >> 1])[:, None], np.empty((len(slots), 0))

    def _errors(self, local: Neighbourhoods, table: assembly.Sparse, estimate: Floats) -> Floats:
        by_slot, influence = np.zeros(2 * len(self.data.times)), np.empty((1, len(table.rows)))
        variances, sparse = [], (local.sparse, table)
        for target, values in zip(zip(*self.targets, strict=True), estimate.T.copy(), strict=True):
            survival.influence(sparse, self.data, target, values, by_slot, influence[0])
            variances.append(local.variance(influence, fitted=1))
        return np.sqrt(np.hstack(variances))

    def solve(self, local: Neighbourhoods, errors: bool) -> Solution:
        """Standard errors are from the curve's influence function. Intervals stay in range."""
        local = local.unmerged()
        table = assembly.Sparse(*map(np.empty_like, local.sparse))
        table.starts[0] = 0
        survival.tabulate(local.sparse, self.data, local.tally(2 * len(self.data.times)), table)
        order = np.argsort(self.targets.times, kind="stable")
        curves = np.full((len(local.points), len(order)), np.nan)
        ascending = survival.Targets(self.targets.times[order], self.targets.areas[order])
        survival.read_curves(table, self.data, ascending, curves)
        solution = Solution.of(curves[:, np.argsort(order)])
        if errors:
            solution.std_error = self._errors(local, table, solution.estimate)
            solution.clip_interval(0, np.where(self.targets.areas, self.targets.times, 1.0))
        return solution

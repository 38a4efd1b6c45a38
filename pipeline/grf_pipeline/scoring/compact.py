"""A forest's estimates without its training rows: `finish` of some `sums` at each point.

The sums add across trees and across the trend's parts. Exports store this form, and Shapley
contributions share its work out.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.blend import within_range
from grf_pipeline.learners.instrumented_blend import FallbackEquations, FirstStage
from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.learners.trend.draws import Draws
from grf_pipeline.learners.trend.terms import Terms, make_basis
from grf_pipeline.model.estimates import settle_status
from grf_pipeline.model.fitted import Model
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.scoring.flat_trees import FlatTrees, Precision
from grf_pipeline.solvers.base import Equations, Solution, Status
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.solvers.mean import MeanEquations
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods, Products
from grf_pipeline.strategies.design.guards import impose
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.routing import LeafMeans, average_leaves
from grf_pipeline.weightings.forest.weighting import ForestWeighting

KINDS: dict[str, type[LinearEquations]] = {
    "linear": LinearEquations,
    "mean": MeanEquations,
    "fallback": FallbackEquations,
}
FEWEST_TREES = 250
TREES_PER_TREND = 150  # that take about as long to evaluate
PARTS_WITH_TRUST = 2  # the first stage cannot be divided, and is too slow to repeat in every part


@dataclass(kw_only=True)
class _Summed(Neighbourhoods):
    sums: Floats

    def means(self, products: Products) -> Floats:
        return self.sums


@dataclass(frozen=True)
class _Local:
    """Trees, and the equations that their leaves' sums solve."""

    trees: FlatTrees
    equations: LinearEquations

    @classmethod
    def of(
        cls, forest: ForestWeighting, equations: Equations, filled: list[LeafMeans] | None = None
    ) -> "_Local":
        assert isinstance(equations, LinearEquations)
        means = filled or [average_leaves(block, equations.products) for block in forest.blocks]
        trees = FlatTrees.of(forest.blocks, [own.values for own in means], forest.sample.covariates)
        return cls(trees, type(equations).restore(equations.state()))

    def solve(self, sums: Floats) -> Solution:
        nothing: Any = sums[:, :0]
        with np.errstate(all="ignore"):
            return self.equations.solve(_Summed(nothing, nothing, sums=sums), errors=False)

    def state(self, precision: Precision) -> State:
        kind = next(name for name, own in KINDS.items() if type(self.equations) is own)
        return {"kind": kind, "trees": self.trees.state(precision), **self.equations.state()}

    @classmethod
    def restore(cls, state: State) -> "_Local":
        return cls(FlatTrees.restore(state["trees"]), KINDS[state["kind"]].restore(state))


@dataclass(frozen=True)
class _Trend:
    terms: Terms
    knots: Floats
    mean: Draws

    def at(self, points: Floats, covariates: Covariates) -> Floats:
        inputs = self.terms.inputs(Queries(points), covariates)
        return self.mean.mean(make_basis(inputs, self.knots)).T

    def state(self) -> State:
        terms = {"columns": self.terms.columns, "codes": self.terms.levels}
        return terms | {"knots": self.knots, "mean": self.mean.state()}

    @classmethod
    def restore(cls, state: State) -> "_Trend":
        terms = Terms(state["columns"], state["codes"])
        return cls(terms, np.array(state["knots"]), Draws.restore(state["mean"]))


def why_not_compact(model: Model) -> str | None:
    predictor = model.predictor
    if not isinstance(predictor, ForestPredictor):
        return "it has no forest"
    equations = predictor.equations
    if type(equations) not in KINDS.values() or not equations.sufficient:
        return f"its {model.moment.name} moment is solved from the training rows themselves"
    if predictor.mixture() is None:
        return "its refinement needs the training rows; adaptive=False, with no other, does not"
    return None


@dataclass(frozen=True, eq=False)
class CompactModel(Shared):
    """`constants` has the blend's weights and the guards' limits, as plain values and arrays."""

    covariates: Covariates
    forests: dict[str, _Local]  # "main", if it has weight; and the guards' regions
    trend: _Trend | None
    first_stage: FirstStage | None
    constants: State
    trust_share: float = 1.0  # of the first stage's trust, in `curves`

    @classmethod
    def of(cls, model: Model, context: Context, trees: int | None) -> "CompactModel":
        """With about so many `trees`, or all. There must be no reason `why_not_compact`."""
        predictor, guards = model.predictor, model.guards
        assert isinstance(predictor, ForestPredictor)
        mixture = predictor.mixture()
        assert mixture
        forests, trend = dict[str, _Local](), None
        if mixture.forest:
            equations = predictor.solved_equations(context)
            forest = predictor.weighting.first(trees) if trees else predictor.weighting
            filled = predictor.leaf_means and predictor.leaf_means[: len(forest.blocks)]
            forests["main"] = _Local.of(forest, equations, filled)
        for name, region in guards.regions.items() if guards else ():
            forests[name] = _Local.of(region.forest, region.marks)
        if mixture.trend and (chains := mixture.chains):
            trend = _Trend(chains.terms, chains.knots, chains.mean_draw())
        constants = {
            "level": np.broadcast_to(mixture.level, len(model.parameters)).astype(float),
            "weights": [mixture.forest, mixture.trend],
            "range": mixture.range,
            "are_chances": bool(model.sample.roles["outcome"].labels),
            "guards": guards and guards.constants | {"effects": model.effect_columns},
        }
        return cls(model.sample.covariates, forests, trend, mixture.first_stage, constants)

    @property
    def effort(self) -> int:
        """Of one estimate, in trees."""
        trees = sum(len(own.trees) for own in self.forests.values())
        return trees + TREES_PER_TREND * bool(self.trend)

    def with_fewer_trees(self) -> Iterator["CompactModel"]:
        """With ever more of the main forest, and at last all of it."""
        main, trees = self.forests.get("main"), FEWEST_TREES
        while main and trees < len(main.trees):
            smaller = replace(main, trees=main.trees.first(trees))
            yield replace(self, forests=self.forests | {"main": smaller})
            trees *= 2
        yield self

    def part(self, number: int, count: int) -> "CompactModel":
        """One of `count` models whose `curves` add up to these."""
        trend = self.trend and replace(self.trend, mean=self.trend.mean.part(number, count))
        return replace(
            self, trend=trend, trust_share=(number < PARTS_WITH_TRUST) / PARTS_WITH_TRUST
        )

    def curves(self, points: Floats) -> Floats:
        """Each parameter's trend, then the trust in any first stage."""
        curves = np.zeros((len(points), len(self.constants["level"]) + 1))
        if self.trend:
            curves[:, :-1] = self.trend.at(points, self.covariates)
        if self.first_stage and self.trust_share:
            curves[:, -1] = self.trust_share * self.first_stage.trust(Queries(points), Context())
        return curves

    def sums(self, points: Floats) -> Floats:
        """Each forest's statistics, then the `curves`."""
        by_forest = (own.trees.sums(points) for own in self.forests.values())
        return np.hstack([*by_forest, self.curves(points)])

    @cached_property
    def _spans(self) -> list[slice]:
        widths = [own.trees.values.shape[1] for own in self.forests.values()]
        ends = np.cumsum([*widths, len(self.constants["level"])]).tolist()
        return list(map(slice, [0, *ends], ends))

    def finish(self, sums: Floats) -> Solution:
        *by_forest, curve = (sums[:, span] for span in self._spans)
        pairs = zip(self.forests.items(), by_forest, strict=True)
        solved = {name: local.solve(own) for (name, local), own in pairs}
        constants, rows = self.constants, len(sums)
        solution = solved.get("main") or Solution(0 * curve, np.full(rows, Status.OK, np.uint8))
        forest, trend = constants["weights"]
        blended = constants["level"] + trend * curve + forest * solution.estimate
        solution.estimate = within_range(blended, constants["range"], constants["are_chances"])
        if self.first_stage:
            self.first_stage.fall_back(solution, sums[:, -1].clip(0, 1))
        if guards := constants["guards"]:
            inside = {name: own.estimate[:, 0] > 0.5 for name, own in solved.items()}
            impose(solution, inside, guards["effects"], guards)
        return settle_status(solution)

    def solve(self, points: Floats) -> Solution:
        return self.finish(self.sums(points))

    def state(self, precision: Precision) -> State:
        stage = self.first_stage and self.first_stage.state()
        if stage:
            stage["trends"]["folds"] = stage["trends"]["folds"][:0]
        return self.constants | {
            "forests": {name: own.state(precision) for name, own in self.forests.items()},
            "trend": self.trend and self.trend.state(),
            "first_stage": stage,
        }

    @classmethod
    def restore(cls, covariates: Covariates, state: State) -> "CompactModel":
        constants = dict(state)
        forests, trend, stage = map(constants.pop, ("forests", "trend", "first_stage"))
        return cls(
            covariates,
            {name: _Local.restore(own) for name, own in forests.items()},
            trend and _Trend.restore(trend),
            stage and FirstStage.restore(covariates, stage),
            constants,
        )

"""The summaries of a partitioned table: each is that of `Effects`, on stand-ins for its rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.inference.effects import (
    MOST_GROUPS,
    Effects,
    as_mask,
    by_percentile,
    calibration_with,
    each_of,
)
from grf_pipeline.inference.partitioned_rows import PartitionedRows
from grf_pipeline.inference.results import Curve, Estimates, RankAverage, Table
from grf_pipeline.inference.training_rows import TrainingRows
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.comparison import Comparison
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.population import Population, Selection
from grf_pipeline.tables.columns import as_numbers, finite_columns
from grf_pipeline.tables.partitions import Arrays, Partition
from grf_pipeline.tables.pooling import Rows, StandIns, count_units, pool, with_blanks

Result = TypeVar("Result", bound=Table)
GROUPS_PER_PASS = 32
GRID = 200, 50  # the steps of a priority, alone and beside another
SCALING_UNITS = 16  # only the sums over all units matter there
USUAL_COLUMNS = 8


def contrast_arrays(contrasts: Sequence[Contrast], shares: list[Floats | None]) -> Arrays:
    """What a partition keeps of its contrasts. `shares` are those of each one's arms."""
    arrays: Arrays = {}
    for number, (contrast, own) in enumerate(zip(contrasts, shares, strict=True)):
        arrays[f"contrast {number}"] = columns = contrast.columns()
        if contrast.arms and own is not None:
            columns["matched"] = contrast.arms.well_inside(own)
            arrays[f"overlap weight {number}"] = contrast.arms.overlap_weights
    return arrays


def columns_of(partition: Partition, number: int) -> dict[str, Any]:
    return partition.arrays[f"contrast {number}"] | partition.arrays.get(f"scaled {number}", {})


@dataclass(frozen=True)
class Request:
    """What to pool beside a contrast's columns. Names are those of the partitions' arrays."""

    factors: tuple[str, ...] = ()  # of the weights
    frame: str | None = None  # of further columns. Rows with a blank there are left out
    label: str | None = None
    labels: range = range(1)  # those that are wanted
    width: int = 0  # of the frame
    spread: bool = True


def _describe(partition: Partition, number: int, request: Request) -> Rows:
    arrays, weights = partition.arrays, partition.sample.weights
    columns, labels = with_blanks(columns_of(partition, number)), np.zeros(len(weights), np.int64)
    for name in request.factors:
        weights = weights * arrays[name]
    if request.frame:
        frame = arrays[request.frame].to_numpy()
        columns["is incomplete"] = incomplete = ~np.isfinite(frame).all(axis=1)
        columns |= {f"given {k}": np.where(incomplete, 0, own) for k, own in enumerate(frame.T)}
    if request.label:
        wanted = (arrays[request.label] >= request.labels.start) & (
            arrays[request.label] < request.labels.stop
        )
        weights, labels = weights * wanted, np.where(wanted, arrays[request.label], 0)
    return Rows(weights, columns, labels)


def _inside(partition: Partition, request: Request, labels: Counts) -> Arrays:
    arrays = partition.arrays
    marks = [arrays[name] > 0 for name in request.factors]
    marks += [np.isin(arrays[request.label], labels)] if request.label else []
    return {"inside": np.all(marks, axis=0)}


def _locate(
    rows: PartitionedRows, request: Request, labels: Counts, stand_ins: Counts
) -> Selection:
    if not (request.factors or request.label):
        return Selection(rows.table, rows.context, is_all=True)
    rows = rows.derive(_inside, request, np.unique(labels[stand_ins]))
    return Selection(rows.table, rows.context, is_all=False)


def _scale(partition: Partition, number: int, job: Carried) -> Arrays:
    """Put the stand-ins above the partition's rows, so that the whole table's sums scale them."""
    (contrast, pooled, population), own = job.value, partition.arrays[f"contrast {number}"]
    both = {name: np.concatenate([pooled.columns[name], column]) for name, column in own.items()}
    scaled = contrast.at(both, population).scaled_columns()
    return {f"scaled {number}": {name: x[len(pooled.weights) :] for name, x in scaled.items()}}


def _mask(partition: Partition, key: str) -> Arrays:
    return {key: as_mask(partition.arrays[key])}


def _product(partition: Partition, number: int) -> Arrays:
    columns = columns_of(partition, number)
    return {"product": pd.DataFrame({"": np.nan_to_num(columns["treatment"] * columns["effect"])})}


def grid_of(values: Floats, steps: int) -> Floats:
    """Edges that cut values like these into at most so many steps of about equal size."""
    seen = values[np.isfinite(values)]
    levels = np.arange(1, steps) / steps
    return np.unique(np.quantile(seen, levels, method="inverted_cdf")) if len(seen) else seen


def _steps(partition: Partition, key: str, grids: list[Floats], base: int) -> Arrays:
    """The rows' steps on each grid, as the digits of one number."""
    frame = as_numbers(partition.arrays[key])
    steps = [grid.searchsorted(frame[name]) for name, grid in zip(frame, grids, strict=True)]
    return {key: frame, "step": sum(base**digit * own for digit, own in enumerate(steps))}


def _joined(results: list[Result]) -> Result:
    def stacked(tables: list[Any]) -> Any:
        return replace(tables[0], table=pd.concat([own.table for own in tables], ignore_index=True))

    whole = stacked(results)
    if isinstance(whole, RankAverage):
        whole = replace(whole, toc=stacked([result.toc for result in results]))  # type: ignore[attr-defined]
    return whole


@dataclass(frozen=True)
class PooledEffects:
    """The partitions of `rows` hold `contrast_arrays`. `core` has the same contrasts."""

    core: Effects
    rows: PartitionedRows
    factors: tuple[str, ...] = ()  # arrays that multiply the weights in every summary
    _plain: dict[int, Effects] = field(default_factory=dict, init=False)

    def scaled(self) -> "PooledEffects":
        """With the scores that first need sums over all the rows."""
        rows = self.rows
        for number, contrast in enumerate(self.core.contrasts):
            if contrast.is_scaled:
                effects, pooled = self._pool(number, Request(), self.rows, SCALING_UNITS)
                job = Carried(
                    (effects.contrasts[0], pooled, replace(effects.population, locate=None))
                )
                rows = rows.derive(_scale, number, job)
        return replace(self, rows=rows)

    def _pool(
        self, number: int, request: Request, rows: PartitionedRows, units: int = 0
    ) -> tuple[Effects, StandIns]:
        request = replace(request, factors=(*self.factors, *request.factors))
        size = (USUAL_COLUMNS + 1 + request.width) ** (1 + request.spread) * len(request.labels)
        units = units or count_units(rows.table.coding.core, size)
        pooled = pool(
            rows.table, rows.context, _describe, number, request, units=units, spread=request.spread
        )
        inflation = self.core.population.inflation
        population = Population.of_pooled(pooled, inflation)
        locate = functools.partial(_locate, rows, request, pooled.labels)
        effects = replace(
            self.core,
            contrasts=[self.core.contrasts[number].at(pooled.columns, population)],
            population=replace(population, locate=locate),
            rows=TrainingRows(len(pooled.weights)),
            among_others=len(self.core.contrasts) > 1,
        )
        return effects, pooled

    def everyone(self, number: int) -> Effects:
        """One contrast, on stand-ins for all the rows."""
        if number not in self._plain:
            self._plain[number] = self._pool(number, Request(), self.rows)[0]
        return self._plain[number]

    def each(self, make: Callable[[int], Result]) -> Result:
        """The results of every contrast that has one, as in `Effects`."""
        names = [contrast.name for contrast in self.core.contrasts]
        return _joined(each_of(self.core, names, lambda number: [make(number)]))

    def _within(self, subset: Any) -> tuple[PartitionedRows, tuple[str, ...]]:
        if subset is None:
            return self.rows, ()
        return self.rows.frame(subset, "subset").derive(_mask, "subset"), ("subset",)

    def _of(self, number: int, rows: PartitionedRows, factors: tuple[str, ...]) -> Effects:
        return self._pool(number, Request(factors), rows)[0] if factors else self.everyone(number)

    def _given(self, pooled: StandIns, names: list[str]) -> pd.DataFrame:
        columns = {name: pooled.columns[f"given {k}"] for k, name in enumerate(names)}
        frame = pd.DataFrame(columns, pd.RangeIndex(len(pooled.weights)))
        frame.loc[pooled.columns["is incomplete"]] = np.nan
        return frame

    def _overlap_factor(self, number: int, wanted: bool) -> tuple[str, ...]:
        has_arms = self.core.contrasts[number].arms is not None
        return (f"overlap weight {number}",) * (wanted and has_arms)

    def average_effect(self, target: str | None, subset: Any, by: Any) -> Estimates:
        rows, within = self._within(subset)

        def factors(number: int) -> tuple[str, ...]:
            contrast = self.core.contrasts[number]
            crowded = isinstance(contrast, Comparison) and not contrast.alone
            return within + self._overlap_factor(number, crowded and target == "overlap")

        if by is None:
            return self.each(lambda k: self._of(k, rows, factors(k)).average_effect(target))
        rows, values = rows.groups(by, "group", MOST_GROUPS)

        def some_groups(number: int, labels: range) -> Estimates:
            request = Request(factors(number), label="group", labels=labels)
            effects, pooled = self._pool(number, request, rows)
            return effects.average_effect(target, by=values.iloc[pooled.labels])

        spans = [
            range(len(values))[first : first + GROUPS_PER_PASS]
            for first in range(0, len(values), GROUPS_PER_PASS)
        ]
        tasks = [(number, span) for span in spans for number in range(len(self.core.contrasts))]
        names = [f"{self.core.contrasts[number].name} in some groups" for number, _ in tasks]
        table = _joined(each_of(self.core, names, lambda task: [some_groups(*tasks[task])])).table
        groups = table["term"]
        for contrast in self.core.contrasts:
            groups = groups.str.removeprefix(self.core.prefix(contrast))
        by_group = np.argsort(pd.factorize(groups)[0], kind="stable")
        return Estimates(table.iloc[by_group].reset_index(drop=True))

    def outcome_levels(self, subset: Any) -> Estimates:
        rows, factors = self._within(subset)
        table = self.each(lambda number: self._of(number, rows, factors).outcome_levels()).table
        return Estimates(
            table.drop_duplicates(["quantity", "term"], keep="last", ignore_index=True)
        )

    def best_linear_projection(self, A: Any, target: str, subset: Any) -> Estimates:
        rows, factors = self._within(subset)
        rows, names = rows.terms([] if A is None else A, "A")

        def project(number: int) -> Estimates:
            own = factors + self._overlap_factor(number, target == "overlap")
            effects, pooled = self._pool(number, Request(own, "A", width=len(names)), rows)
            return effects.best_linear_projection(self._given(pooled, names), target)

        return self.each(project)

    def calibration_test(self) -> Estimates:
        def test(number: int) -> Estimates:
            self.core.contrasts[number].calibration_outcome()  # refuses an instrument
            request = Request(frame="product", width=1)
            effects, pooled = self._pool(number, request, self.rows.derive(_product, number))
            return calibration_with(effects, pooled.columns["given 0"])

        return self.each(test)

    def _on_grid(
        self, number: int, rows: PartitionedRows, request: Request
    ) -> tuple[Effects, StandIns]:
        return self._pool(number, replace(request, label="step", spread=False), rows)

    def _by_percentile(self, number: int, steps: int, subset: Any) -> tuple[Effects, Floats]:
        """For partitions that hold each contrast's "percentile"."""
        rows, factors = self._within(subset)
        rows = rows.derive(_percentile_steps, number, steps)
        effects, pooled = self._on_grid(number, rows, Request(factors, labels=range(steps)))
        return effects, (pooled.labels + 0.5) / steps

    def rank_by_percentile(self, name: str, subset: Any) -> RankAverage:
        def rank(number: int) -> RankAverage:
            effects, places = self._by_percentile(number, GRID[0], subset)
            return effects.rank(effects.population, [{name: places}], one_sided=True)

        return self.each(rank)

    def effect_groups(self, groups: int) -> Estimates:
        def average(number: int) -> Estimates:
            rows = self.rows.derive(_percentile_steps, number, groups)
            effects, pooled = self._pool(number, Request(label="step", labels=range(groups)), rows)
            return by_percentile(effects, [(pooled.labels + 0.5) / groups], groups)

        return self.each(average)

    def rank_by(
        self, rows: PartitionedRows, in_core: dict[str, Floats], subset: Any
    ) -> RankAverage:
        """The `rows` hold a frame, "priority", whose columns have these values in the core."""
        base = GRID[len(in_core) - 1]
        rows, factors = replace(self, rows=rows)._within(subset)
        grids = [grid_of(values, base) for values in in_core.values()]
        rows = rows.derive(_steps, "priority", grids, base)
        request = Request(factors, "priority", labels=range(base ** len(grids)))

        def rank(number: int) -> RankAverage:
            effects, pooled = self._on_grid(number, rows, request)
            steps = self._given(pooled, list(in_core)) * 0
            steps += np.column_stack([pooled.labels // base**k % base for k in range(len(grids))])
            return effects.rank_average_effect(steps)

        return self.each(rank)

    def gain(self, costs: list[tuple[PartitionedRows, Floats]]) -> Curve:
        """For each contrast, rows that hold a frame, "cost"; and the core's effects per cost."""

        def curve(number: int) -> Curve:
            rows, in_core = costs[number]
            rows = rows.derive(_steps_per_cost, number, grid_of(in_core, GRID[0]))
            request = Request(frame="cost", labels=range(GRID[0]))
            effects, pooled = self._on_grid(number, rows, request)
            return effects.gain([pooled.columns["given 0"]], [pooled.labels.astype(float)])

        return self.each(curve)


def _percentile_steps(partition: Partition, number: int, steps: int) -> Arrays:
    places = np.nan_to_num(partition.arrays[f"percentile {number}"])
    return {"step": np.minimum(places * steps, steps - 1).astype(np.int64)}


def _steps_per_cost(partition: Partition, number: int, grid: Floats) -> Arrays:
    cost = finite_columns(partition.arrays["cost"], "cost").values[:, 0]
    if cost.min() <= 0:
        raise InputError("A budget needs costs above 0.")
    step = grid.searchsorted(columns_of(partition, number)["effect"] / cost)
    return {"cost": pd.DataFrame({"cost": cost}), "step": step}

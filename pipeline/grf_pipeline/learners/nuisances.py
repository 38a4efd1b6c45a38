"""E[column | covariates and controls] at each training row, from models blind to its unit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.base import Learner, OutOfFold, Predictor, Problem
from grf_pipeline.learners.forest import ForestLearner
from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.moments.mean import Mean
from grf_pipeline.moments.probability import Probability
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import Solution
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.partitions import Arrays, Partition, PartitionedTable
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.whole_table import AnyTable
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower
from grf_pipeline.weightings.forest.settings import ForestSettings, default_mtry

LEEWAY = 4.0


def _temper(refined: Floats, plain: Floats) -> Floats:
    """Keep the propensity of either arm within a factor of the paper's forest's.

    A trend can overshoot to 0 where both arms occur, and blur the region where one never does.
    """
    lowest = np.maximum(plain / LEEWAY, 1 - LEEWAY * (1 - plain))
    return np.clip(refined, lowest, np.minimum(LEEWAY * plain, 1 - (1 - plain) / LEEWAY))


def _key(grower: Grower, settings: ForestSettings, context: Context, *parts: Any) -> str:
    design = grower.sample.cluster, grower.sample.sample_weight, vars(settings), grower.seed
    return context.checkpoints.key(grower.sample.covariates, grower.allowed, design, *parts)


@dataclass(frozen=True)
class Centring(Predictor):
    """A forest's fit of the column with this `name`, which may be `tempered`."""

    forest: ForestPredictor
    name: str
    tempered: bool

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        fitted = self.forest.predict(queries, context, label=label).estimate
        if self.tempered:
            fitted = _temper(fitted, self._plain.predict(queries, context, label=label).estimate)
            if fitted.shape[1] > 1:
                fitted /= fitted.sum(axis=1, keepdims=True)
        if count := int(np.isnan(fitted).any(axis=1).sum()):
            raise InputError(
                f"{count:,} row(s) have no out-of-bag fit of the {self.name}, so it cannot be "
                "centred. Raise n_estimators, keep prune_leaves on, or give known nuisances."
            )
        return Solution.of(fitted)

    @cached_property
    def _plain(self) -> ForestPredictor:
        return self.forest.plain()

    def state(self) -> dict[str, Any]:
        return self.forest.state()


@dataclass(frozen=True)
class CentringForest(Learner):
    """The default learner of nuisances. `fit` keeps only its out-of-bag values."""

    settings: ForestSettings

    def grow(self, problem: Problem, context: Context) -> Centring:
        """The fit itself, which can also predict at the rows of a partition."""
        forest = ForestLearner(self.settings).fit(problem, context)
        is_chance = problem.name != "outcome" and problem.sample.is_discrete("outcome")
        return Centring(forest, problem.name, is_chance and bool(forest.learnt))

    def fit(self, problem: Problem, context: Context) -> OutOfFold:
        def out_of_bag() -> State:
            everyone, label = Queries.training(problem.sample), f"Centring the {problem.name}"
            solution = self.grow(problem, context).predict(everyone, context, label=label)
            return {"fitted": solution.estimate}

        values = problem.sample.roles["outcome"].values
        key = _key(problem.grower, self.settings, context, problem.name, values)
        return OutOfFold(context.checkpoints.remember(key, out_of_bag)["fitted"])


def on_confounders(sample: Sample) -> Sample:
    """With the controls among the covariates, as nuisance fits see them."""
    return replace(sample, covariates=sample.confounders, controls=None)


def _as_outcome(sample: Sample) -> Sample:
    roles = {"outcome": sample.roles["outcome"]}
    return replace(on_confounders(sample), roles=roles, nuisances={}, observed={}, flat=None)


def in_place_of_outcome(partition: Partition, key: str) -> Arrays:
    return {"outcome": partition.arrays[key]}


def fitted_at(sample: Sample, fit: Predictor, context: Context) -> Floats:
    """A nuisance's held-out values at the rows that it was fitted to, or those of a partition."""
    return fit.predict(Queries.training(on_confounders(sample)), context).estimate


def _centre_partition(partition: Partition, fit: Carried, key: str) -> Arrays:
    return {key: fitted_at(partition.sample, fit.value, partition.context)}


@dataclass
class Nuisances:
    """Fits on the covariates and the controls together: by forests, unless `learners` are given."""

    sample: Sample
    settings: ForestSettings  # of the forests
    seed: int
    context: Context
    learners: Mapping[str, Learner] = field(default_factory=dict)  # by role
    table: PartitionedTable | None = None  # if the sample is only the core of one

    def __post_init__(self) -> None:
        if self.sample.controls:
            self.sample = on_confounders(self.sample)
            mtry = default_mtry(len(self.sample.covariates.names))
            self.settings = replace(self.settings, mtry=mtry)
        self.grower = Grower(self.sample, self.seed)

    def remember(self, make: Callable[[], State], *inputs: Any) -> State:
        """Keep as a checkpoint what `make` gives from these fits and `inputs`."""
        key = _key(self.grower, self.settings, self.context, *inputs)
        return self.context.checkpoints.remember(key, make)

    def _problem(self, columns: Columns, name: str) -> Problem:
        sample = replace(self.sample, roles={"outcome": columns}, nuisances={})
        return Problem(self.grower.on(sample), Probability() if columns.labels else Mean(), name)

    def grow(self, columns: Columns, name: str) -> Centring:
        """A forest's fit of these columns, which can also predict at other rows."""
        return CentringForest(self.settings).grow(self._problem(columns, name), self.context)

    def fit(self, columns: Columns, name: str) -> Predictor:
        """A fit of the columns of the role `name`, or of others that it stands for.

        It predicts at the rows of any `table`, and else perhaps only at the training rows.
        """
        if self.table:
            return self.grow(columns, name)
        return OutOfFold(self.regress(columns, name))

    def regress(self, columns: Columns, name: str) -> Floats:
        """The out-of-fold values of such a fit."""
        sample = (problem := self._problem(columns, name)).sample
        learner = self.learners.get(name, CentringForest(self.settings))
        predictor = learner.fit(problem, self.context)
        fitted = predictor.predict(Queries.training(sample), self.context).estimate
        if not np.isfinite(fitted).all():
            raise InputError(f"nuisance_model predicts blank or infinite values of the {name}.")
        return fitted

    def _fit_table(
        self, table: PartitionedTable, columns: Columns, keys: tuple[str, str], name: str
    ) -> tuple[Centring, list[Any]]:
        """A forest that has seen all the rows of one array; and a layer with its fit as another."""
        problem = replace(self._problem(columns, name), is_core=True)
        seen = table.derive(self.context, in_place_of_outcome, keys[0])
        seen = seen.recoded(replace(table.core, roles={"outcome": columns}))
        fit = CentringForest(self.settings).grow(problem, self.context)
        seen = fit.forest.learn_more(replace(seen, view=_as_outcome), name, self.context)
        fit.forest.fill(seen, name, self.context)
        common, label = (Carried(fit), keys[1]), f"Centring the {name}"
        return fit, seen.store(self.context, _centre_partition, *common, label=label)

    def grow_in(
        self, table: AnyTable, key: str, like: Columns, name: str
    ) -> tuple[Predictor, AnyTable]:
        """A forest's fit of the array `key`; and the table, with its held-out values as "fit".

        The array's columns are `like` these.
        """
        columns = replace(like, values=table.in_core(self.context, key)[0])
        if isinstance(table, PartitionedTable):
            forest, layer = self._fit_table(table, columns, (key, "fit"), name)
            return forest, table.with_layer(layer)
        return (forest := self.grow(columns, name)), self.apply(forest, table)

    def apply(self, fit: Predictor, table: AnyTable) -> AnyTable:
        """The table, with the held-out values of a fit to its core as "fit"."""
        return table.derive(self.context, _centre_partition, Carried(fit), "fit")

    def _fit_role(self, columns: Columns, role: str) -> Floats:
        if not self.table:
            return self.regress(columns, role)
        fit, layer = self._fit_table(self.table, columns, (role, f"{role}_hat"), role)
        self.table = self.table.with_layer(layer)
        return fit.predict(Queries.training(self.sample), self.context).estimate

    def centre(self, sample: Sample, roles: Iterable[str]) -> Sample:
        """The sample with a nuisance fit for each of these roles. Any `table` gets them too."""
        fits = {role: self._fit_role(sample.roles[role], role) for role in roles}
        return replace(sample, nuisances=sample.nuisances | fits)


NuisancesOn = Callable[[Sample], Nuisances]  # a fit's own, for any sample

"""What to fit, before there are data. `sample` checks and encodes them, and `fit` gives a model."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.learners.base import MAIN, Learner, Problem
from grf_pipeline.learners.cross_fit import CrossFit
from grf_pipeline.learners.forest import ForestLearner, check_refinements
from grf_pipeline.learners.local import LocalLearner, LocalSettings
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.learners.predictors import why_not_adaptive
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.inputs import build_sample
from grf_pipeline.model.partitioning import Core, ToArguments, choose_core, partition, prepare_table
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError, suggest
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.strategies.base import blend_of, estimated_roles, strategy_of
from grf_pipeline.tables.arguments import count_rows, gather_arguments
from grf_pipeline.tables.columns import as_frame
from grf_pipeline.tables.features import as_terms
from grf_pipeline.tables.outliers import tame, tame_table
from grf_pipeline.tables.partitions import BadCellError, PartitionedTable, renumbered, renumbering
from grf_pipeline.tables.pieces import Pieces
from grf_pipeline.tables.pooled_sample import pooled_sample
from grf_pipeline.tables.row_labels import align_inputs, is_lazy
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.forest.filling import is_fillable
from grf_pipeline.weightings.forest.growth import Grower
from grf_pipeline.weightings.forest.settings import (
    PAPER_ROWS,
    ForestSettings,
    core_sizes,
    nuisance_settings,
    resolve,
    with_defaults,
)

FILLED_NUISANCE_TREES = 128  # full leaves have little noise of their own
MOST_HELD_UNASKED = 10_000_000  # rows of a table that turns out not to suit a core
_USED_BY = {"kernel": ("kernel", "knn"), "bandwidth": ("kernel",), "n_neighbors": ("knn",)}


@dataclass(frozen=True, kw_only=True)
class Specification(ABC):
    estimator: str  # these two are stored with the model
    options: dict[str, Any]
    moment: Moment
    seed: int

    @abstractmethod
    def sample(self, X: Any, given: Mapping[str, Any], context: Context) -> Sample:
        """Refuse what cannot work, before any tree grows. `given` is as for `build_sample`."""

    @abstractmethod
    def fit(self, sample: Sample, context: Context, table: PartitionedTable | None = None) -> Model:
        """If there is a `table`, the sample is its core."""

    @abstractmethod
    def core_sizes(self) -> list[int]:
        """The rows of a core, in the order in which to try them. A shorter table is held whole."""

    def why_whole(self) -> str | None:
        """What keeps any table from being partitioned."""
        return None

    def _why_not_core(self, sample: Sample) -> str | None:
        """What keeps this sample from serving as a core."""
        return None

    @property
    def _core_is_set(self) -> bool:
        return False

    def _rearranged(self, arguments: ToArguments, frame: pd.DataFrame) -> tuple[Any, Any]:
        """The arguments as `build_sample` gets them."""
        return arguments(frame)

    def is_large(self, rows: int) -> bool:
        """Whether to try to partition a table."""
        return rows > self.core_sizes()[0] and not self.why_whole()

    def warn_if_whole(self, rows: int, context: Context) -> None:
        if (reason := self.why_whole()) and rows > PAPER_ROWS:
            context.warn(f"One process holds all {rows:,} rows, because {reason}.")

    def _split(
        self, pieces: Pieces, arguments: ToArguments, size: int, context: Context
    ) -> tuple[Core, PartitionedTable]:
        rows, notes = choose_core(len(pieces), size, self.seed), list[str]()
        frame = pieces.take(rows, context, "Sampling").reset_index(drop=True)
        with renumbering(rows):
            sample = self.sample(*arguments(frame), replace(context, warnings=notes))
        if reason := self._why_not_core(sample):
            raise InputError(f"This table cannot be partitioned. {reason}")
        core, rearranged = Core(rows, frame, sample), functools.partial(self._rearranged, arguments)
        table = partition(pieces, core, rearranged, self.moment, self.seed, context)
        for note in notes:
            context.warn(renumbered(note, rows))
        return core, table

    def split(
        self, pieces: Pieces, arguments: ToArguments, context: Context
    ) -> tuple[Core, PartitionedTable] | None:
        """A large table's core and its partitions; or None, if it must be held whole after all."""
        for size in (sizes := [size for size in self.core_sizes() if size < len(pieces)]):
            try:
                return self._split(pieces, arguments, size, context)
            except InputError as error:
                stuck = size == sizes[-1] and len(pieces) > MOST_HELD_UNASKED
                if isinstance(error, BadCellError) or self._core_is_set or stuck:
                    raise
                if size == sizes[-1] and len(pieces) > PAPER_ROWS:
                    context.warn(f"One process holds all {len(pieces):,} rows. {error}")
        return None

    def _may_partition(self, given: Mapping[str, Any]) -> bool:
        if any(map(is_lazy, given.values())):
            return given["outcome"] is not None
        return self.is_large(count_rows(given["outcome"]) or 0)

    def fit_tables(self, X: Any, given: Mapping[str, Any], context: Context) -> Model:
        """Both steps, on inputs whose rows are matched by their index."""
        inputs, index = {"X": X, **given}, None
        if not (lazy := any(map(is_lazy, inputs.values()))):
            inputs, index = align_inputs(inputs)
        if self._may_partition(inputs):
            pieces, arguments = gather_arguments(inputs, context)
            self.warn_if_whole(len(pieces), context)
            if self.is_large(len(pieces)) and (found := self.split(pieces, arguments, context)):
                table = replace(found[1], named=arguments.named)
                return replace(self.fit(found[0].sample, context, table), index=index, lazy=lazy)
        if lazy:
            inputs, index = align_inputs(inputs)
        return replace(
            self.fit(self.sample(inputs.pop("X"), inputs, context), context), index=index
        )


def nuisance_learners(models: Any, moment: Moment) -> dict[str, Learner]:
    """By role, from `nuisance_model`: a learner or a scikit-learn model, or a dict of them."""
    if models is not None and not isinstance(models, Mapping):
        models = dict.fromkeys(moment.centred or ["outcome"], models)
    learners = {}
    for role, model in (models or {}).items():
        if role not in moment.centred:
            raise InputError(
                f"nuisance_model: the {moment.name} moment does not centre {role!r}. "
                f"{suggest(role, moment.centred)}"
            )
        learners[role] = model if isinstance(model, Learner) else CrossFit(model)
    return learners


@dataclass(frozen=True, kw_only=True)
class ForestSpecification(Specification):
    settings: ForestSettings
    learners: dict[str, Learner]  # of nuisances, by role; the others get forests

    def sample(self, X: Any, given: Mapping[str, Any], context: Context) -> Sample:
        sample = build_sample(self.moment, X, given, context)
        check_refinements(self.settings, self.moment, sample)
        resolve(self.settings, sample, self.moment.stabilize)
        return sample

    def __post_init__(self) -> None:
        if self._core_is_set and (reason := self.why_whole()):
            raise InputError(f"max_growing_rows cannot be kept, because {reason}. Remove one.")

    @property
    def _core_is_set(self) -> bool:
        return self.settings.max_growing_rows is not None

    def core_sizes(self) -> list[int]:
        return core_sizes(self.settings)

    def why_whole(self) -> str | None:
        settings = self.settings
        reasons = {
            "a nuisance_model needs all its rows at once": self.learners,
            "bootstrap samples need all the rows at once": settings.sampling == "bootstrap",
            "without honesty, the rows that fill a tree must also grow it": not settings.honesty,
            "equalize_cluster_weights needs whole clusters": settings.equalize_cluster_weights,
            "a linear_correction is not kept as sums": settings.linear_correction,
            "boost_steps are not kept as sums": settings.boost_steps,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def _why_not_core(self, sample: Sample) -> str | None:
        moment, strategy = self.moment, strategy_of(self.moment)
        estimated = estimated_roles(moment, sample)
        if strategy and strategy.find_strata(sample, moment, estimated).need_unseen_clusters:
            return "Strata of a few clusters need all their clusters. Raise max_growing_rows."
        if len(sample) < PAPER_ROWS and not (
            self._core_is_set or is_fillable(moment.equations(sample))
        ):
            return "Its moment is not kept as sums, and needs a larger core."
        return None

    def _prepare(
        self,
        sample: Sample,
        table: PartitionedTable | None,
        smaller: ForestSettings,
        context: Context,
    ) -> tuple[Sample, PartitionedTable | None]:
        """With the outcome that is to be compared, and any wild values tamed."""
        strategy, arguments = strategy_of(self.moment), (self.moment, smaller, self.seed, context)
        if strategy and table:
            sample, table = prepare_table(table, strategy.preparation(sample, *arguments), context)
        elif strategy:
            sample = strategy.prepare(sample, *arguments)
        if why_not_adaptive(self.settings, sample):
            return sample, table
        sample = tame(sample, (context.quiet() if table else context).warn)
        return sample, table and tame_table(table, sample, context)

    def fit(self, sample: Sample, context: Context, table: PartitionedTable | None = None) -> Model:
        """Prepare the outcome, centre, and grow."""
        moment, strategy = self.moment, strategy_of(self.moment)
        moment.equations(sample)  # refuses bad options
        settings = with_defaults(self.settings, sample, moment.stabilize)
        trees = moment.nuisance_trees(settings.n_estimators)
        smaller = nuisance_settings(settings, min(trees, FILLED_NUISANCE_TREES) if table else trees)
        sample, table = self._prepare(sample, table, smaller, context)

        def nuisances_on(seen: Sample) -> Nuisances:
            return Nuisances(seen, smaller, self.seed, context, self.learners, table)

        own_fit = "outcome" in estimated_roles(moment, sample) and "outcome" not in self.learners
        if strategy:
            grower, guards, table = strategy.centre(sample, moment, nuisances_on)
        else:
            nuisances, guards = nuisances_on(sample), None
            grower = nuisances.grower.on(nuisances.centre(sample, estimated_roles(moment, sample)))
            table = nuisances.table
        problem = Problem(grower, moment, MAIN, own_fit and not table)
        predictor = ForestLearner(settings, blend_of(moment)).fit(problem, context)
        rows, table = (len(table), predictor.fill(table, MAIN, context)) if table else (None, None)
        return Model(self.estimator, self.options, predictor, self.seed, guards, None, rows, table)


def _as_controls(frame: pd.DataFrame, context: Context) -> pd.DataFrame:
    """Covariates of any kind as regressors. Blanks get a level of their own."""
    terms = as_terms(frame.loc[:, frame.nunique() > 1], context.warn)
    blanks = terms.isna()
    blanks = blanks.iloc[:, np.sort(np.unique(blanks, axis=1, return_index=True)[1])]
    return terms.fillna(0).join(blanks.loc[:, blanks.any()].add_suffix(" is blank"))


@dataclass(frozen=True, kw_only=True)
class LocalSpecification(Specification):
    settings: LocalSettings

    def __post_init__(self) -> None:
        weighting, name = self.settings.weighting, self.moment.name
        for key, weightings in _USED_BY.items():
            if getattr(self.settings, key) is not None and weighting not in weightings:
                raise InputError(f"{key} has no effect under {weighting} weights. Remove it.")
        if weighting == "uniform" and self.moment.uses_points:
            raise InputError(f'Under uniform weights, use the moment "linear", not {name!r}.')
        if self.moment.forest_only:
            raise InputError(f'The {name} moment needs weighting = "forest".')

    def _regressors(self, X: Any, given: Mapping[str, Any], context: Context) -> Any:
        """Uniform weights can adjust for the covariates only as regressors."""
        if X is None or given.get("regressors") is not None:
            return given.get("regressors")
        if not (frame := as_frame(X, "x")).shape[1]:
            return None
        if self.moment.strategy:
            return controls if (controls := _as_controls(frame, context)).shape[1] else None
        if given.get("treatment") is not None and not self.moment.regression:
            context.warn(
                "Uniform weights ignore the covariates. To adjust for them, pass regressors."
            )
        return frame if self.moment.regression else None

    def sample(self, X: Any, given: Mapping[str, Any], context: Context) -> Sample:
        if (settings := self.settings).weighting == "uniform":
            X, given = None, {**given, "regressors": self._regressors(X, given, context)}
        sample = build_sample(self.moment, X, given, context)
        names = sample.covariates.names
        if sample.controls:
            raise InputError("Only forests centre on controls. Pass them as regressors instead.")
        if settings.weighting != "uniform" and not names:
            raise InputError(f"{settings.weighting} weights need covariates, and there are none.")
        sample.covariates.require_complete(sample.covariates.values())
        if (neighbors := settings.n_neighbors or 0) > len(sample):
            raise InputError(f"n_neighbors = {neighbors} exceeds the {len(sample)} rows.")
        if np.size(settings.bandwidth or 1) not in (1, len(names)):
            raise InputError(f"bandwidth needs one number, or one for each of {names}.")
        return sample

    def core_sizes(self) -> list[int]:
        return [PAPER_ROWS]

    def why_whole(self) -> str | None:
        weighting = self.settings.weighting
        return None if weighting == "uniform" else f"{weighting} weights search all of them at once"

    def _may_partition(self, given: Mapping[str, Any]) -> bool:
        """A table in memory would gain nothing."""
        return any(map(is_lazy, given.values())) and super()._may_partition(given)

    def _why_not_core(self, sample: Sample) -> str | None:
        if not isinstance(self.moment.equations(sample), LinearEquations):
            return f"The {self.moment.name} moment is not linear. Fit it on a sample."
        return None

    def _rearranged(self, arguments: ToArguments, frame: pd.DataFrame) -> tuple[Any, Any]:
        X, given = arguments(frame)
        return None, {**given, "regressors": self._regressors(X, given, Context(warnings=[]))}

    def fit(self, sample: Sample, context: Context, table: PartitionedTable | None = None) -> Model:
        sample = pooled_sample(table, context, centred=True) if table else sample
        problem = Problem(Grower(sample, self.seed), self.moment, MAIN)
        predictor, rows = (
            LocalLearner(self.settings).fit(problem, context),
            len(table) if table else None,
        )
        return Model(self.estimator, self.options, predictor, self.seed, None, None, rows, table)

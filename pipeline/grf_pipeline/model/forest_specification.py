"""The steps of a forest's fit: prepare, centre, grow and fill."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from grf_pipeline.learners import pooled
from grf_pipeline.learners.absorbing import absorb_and_centre
from grf_pipeline.learners.base import MAIN, Learner, Problem
from grf_pipeline.learners.cross_fit import CrossFit
from grf_pipeline.learners.forest import ForestLearner, check_refinements
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.learners.predictors import why_not_adaptive
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.inputs import build_sample
from grf_pipeline.model.partitioning import prepare_table
from grf_pipeline.model.specification import Specification
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError, suggest
from grf_pipeline.strategies.base import blend_of, estimated_roles, strategy_of
from grf_pipeline.tables.outliers import tame, tame_table
from grf_pipeline.tables.partitions import PartitionedTable
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.whole_table import WholeTable
from grf_pipeline.weightings.forest.filling import is_fillable
from grf_pipeline.weightings.forest.settings import (
    ADAPTIVE_ROWS,
    PAPER_ROWS,
    ForestSettings,
    core_sizes,
    first_trees,
    nuisance_settings,
    resolve,
    with_defaults,
)

NUISANCE_TREES = 128  # the most that full leaves need, and the fewest that a default fit has
# Of a core, for each row of the smallest node: few leaves fill quickly.
ROWS_PER_NUISANCE_NODE = 4000
FEWEST_CORE_UNITS = 30  # of a panel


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
    trees_by_need: bool  # whether an adaptive fit may have fewer than the settings say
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
        """A panel or a cutoff learns from a part of its rows, so it needs the larger core."""
        sizes = core_sizes(self.settings)
        return sizes[-1:] if self.moment.whole_design else sizes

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
        estimated = [] if "fixed_effects" in sample.roles else estimated_roles(moment, sample)
        if "unit" in sample.roles and sample.roles["unit"].values.max() < FEWEST_CORE_UNITS:
            return "Its core has too few units. Raise max_growing_rows."
        if strategy and strategy.find_strata(sample, moment, estimated).need_unseen_clusters:
            return "Strata of a few clusters need all their clusters. Raise max_growing_rows."
        if self._core_is_set or len(sample) >= PAPER_ROWS:
            return None
        if not is_fillable(moment.equations(sample)):
            return "Its moment is not kept as sums, and needs a larger core."
        return strategy.why_larger_core(sample, moment) if strategy else None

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

    def _nuisance_settings(
        self, settings: ForestSettings, table: PartitionedTable | None
    ) -> ForestSettings:
        trees = self.moment.nuisance_trees(settings.n_estimators)
        if not table:
            return nuisance_settings(settings, max(trees, NUISANCE_TREES * self.trees_by_need))
        smaller = nuisance_settings(settings, min(trees, NUISANCE_TREES))
        node_size = min(len(table.core_rows), ADAPTIVE_ROWS) // ROWS_PER_NUISANCE_NODE
        return replace(smaller, min_node_size=max(smaller.min_node_size, node_size))

    def fit(self, sample: Sample, context: Context, table: PartitionedTable | None = None) -> Model:
        """Prepare the outcome, centre, and grow."""
        moment, strategy = self.moment, strategy_of(self.moment)
        moment.equations(sample)  # refuses bad options
        settings = with_defaults(self.settings, sample, moment.stabilize)
        plain_trees = settings.n_estimators
        if self.trees_by_need and not why_not_adaptive(settings, sample):
            settings = replace(settings, n_estimators=first_trees(len(sample)))
            settings = with_defaults(settings, sample, moment.stabilize)
            if table:  # fuller leaves have less noise, but that of the splits stays
                plain_trees = int(plain_trees * max(0.25, 0.5 * len(sample) / len(table)))
        smaller = self._nuisance_settings(settings, table)

        def nuisances_on(seen: Sample) -> Nuisances:
            return Nuisances(seen, smaller, self.seed, context, self.learners, table)

        if "fixed_effects" in sample.roles:
            learner = ForestLearner(smaller, blend_of(moment, sample))
            absorbed = absorb_and_centre(
                table or WholeTable(sample), nuisances_on(sample), moment, learner
            )
            sample, table = absorbed.core, table and cast(PartitionedTable, absorbed)
        sample, table = self._prepare(sample, table, smaller, context)
        own_fit = "outcome" in estimated_roles(moment, sample) and "outcome" not in self.learners
        if strategy:
            grower, guards, table = strategy.centre(sample, moment, nuisances_on)
        else:
            nuisances, guards = nuisances_on(sample), None
            grower = nuisances.grower.on(nuisances.centre(sample, estimated_roles(moment, sample)))
            table = nuisances.table
        if self.trees_by_need and pooled.is_pooled(moment, grower.sample):
            settings = replace(settings, n_estimators=pooled.BAGS * (settings.bag_size or 1))
        problem = Problem(grower, moment, MAIN, own_fit and not table, is_core=bool(table))
        predictor = ForestLearner(settings, blend_of(moment, problem.sample)).fit(problem, context)
        table = table and predictor.learn_more(table, MAIN, context)
        predictor.top_up(problem, plain_trees, context)
        if table:
            predictor.fill(table, MAIN, context)
        rows = len(table) if table else None
        return Model(self.estimator, self.options, predictor, self.seed, guards, None, rows, table)

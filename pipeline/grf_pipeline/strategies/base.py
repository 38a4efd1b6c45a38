"""What a strategy owns: the nuisances that it needs, its scores, its averages and its checks."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.learners.base import Predictor
from grf_pipeline.learners.blend import Blend
from grf_pipeline.learners.intercept_blend import InterceptBlend
from grf_pipeline.learners.nuisances import Nuisances, on_confounders
from grf_pipeline.moments.base import Moment
from grf_pipeline.moments.linear import Linear
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import Solution
from grf_pipeline.strategies.design.checks import Check, check_overlap
from grf_pipeline.strategies.design.guards import Guards
from grf_pipeline.strategies.design.overlap import Overlap, by_arm, find_overlap
from grf_pipeline.strategies.design.partitioned import absorb_strata, extend_design
from grf_pipeline.strategies.design.strata import Strata
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.known_nuisances import contradiction
from grf_pipeline.tables.partitions import PartitionedTable
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower
from grf_pipeline.weightings.forest.settings import ForestSettings, resolve
from grf_pipeline.weightings.forest.weighting import ForestWeighting

AUXILIARY_TREES = 500
SHORT, FEWEST_AUXILIARY = 20_000, 128  # past so many rows, averages even out the trees' noise
FEWEST_IN_ARM = 1000  # rows of a default core; with fewer, trees could hardly split
STRATEGIES: dict[str, type["Strategy"]] = {}


def strategy_of(moment: Moment) -> type["Strategy"] | None:
    """None, if the moment's parameters are not effects."""
    return STRATEGIES[moment.strategy] if moment.strategy else None


def blend_of(moment: Moment, sample: Sample) -> type[Blend]:
    if strategy := strategy_of(moment):
        return strategy.blend_for(sample)
    return InterceptBlend if isinstance(moment, Linear) else Blend


def estimated_roles(moment: Moment, sample: Sample) -> list[str]:
    """Those that the moment centres, and for which the user gave no nuisance."""
    return [role for role in moment.centred if role in sample.roles.keys() - sample.nuisances]


def auxiliary_nuisances(
    forest: ForestWeighting, seed: int, context: Context, adaptive: bool = False
) -> Nuisances:
    """Further nuisances. They keep the weights and clusters, with default settings."""
    sample, equalize = forest.sample, forest.settings.equalize_cluster_weights
    settings = ForestSettings(
        n_estimators=max(
            FEWEST_AUXILIARY, AUXILIARY_TREES * min(len(sample), SHORT) // len(sample)
        ),
        bag_size=1,
        equalize_cluster_weights=equalize,
        adaptive=adaptive,
    )
    return Nuisances(sample, resolve(settings, sample, True), seed, context)


@dataclass
class Strategy(ABC):
    """The class methods come before the forest grows. An instance scores a grown one."""

    name: ClassVar[str]  # as a moment's `strategy` gives it
    any_dose: ClassVar[bool] = False  # whether overlap needs only one assigned column to vary
    calibrates: ClassVar[bool] = True  # whether the calibration test applies
    has_levels: ClassVar[bool] = True  # whether its outcome is still the user's own
    checks_strength: ClassVar[bool] = False  # whether it has any `strength_checks`

    moment: Moment
    forest: ForestWeighting
    guards: Guards | None  # a model of format 1 or 2 has none
    seed: int
    context: Context
    # For a partitioned table: the further nuisances that its core has fitted, by name.
    fits: dict[str, Predictor] | None = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):  # one that inherits its name must not displace its parent
            STRATEGIES[cls.name] = cls

    @classmethod
    def blend_for(cls, sample: Sample) -> type[Blend]:
        return Blend

    @classmethod
    def prepare(
        cls, sample: Sample, moment: Any, settings: ForestSettings, seed: int, context: Context
    ) -> Sample:
        """The sample, with the outcome that is to be compared. `settings` suit nuisance forests."""
        return sample

    @classmethod
    def preparation(
        cls, core: Sample, moment: Any, settings: ForestSettings, seed: int, context: Context
    ) -> Callable[[Sample], Sample]:
        """`prepare` for any rows of a partitioned table. Override it if `prepare` fits anything."""
        arguments = {"moment": moment, "settings": settings, "seed": seed, "context": Context()}
        return functools.partial(cls.prepare, **arguments)

    @classmethod
    def why_larger_core(cls, core: Sample, moment: Moment) -> str | None:
        """What keeps the default core of a partitioned table from showing how effects vary."""
        assigned = core.roles[moment.assigned].values
        if core.is_discrete(moment.assigned) and by_arm(assigned).sum(axis=0).min() < FEWEST_IN_ARM:
            return "One arm is so rare that it needs a larger core."
        return None

    @classmethod
    def find_strata(cls, sample: Sample, moment: Moment, estimated: list[str]) -> Strata:
        """Known propensities leave nothing to adjust for."""
        unknown = moment.assigned in estimated
        return Strata.find(sample, moment.assigned) if unknown else Strata(sample)

    @classmethod
    def _find_overlap(
        cls,
        sample: Sample,
        moment: Moment,
        nuisances: Nuisances,
        strata: Strata,
        estimated: list[str],
    ) -> tuple[Overlap, Sample]:
        """The overlap of a centred sample; and that sample, with any strata absorbed."""
        role, known = moment.assigned, moment.assigned not in estimated
        overlap = find_overlap(nuisances, role, sample.nuisances[role], strata, known, cls.any_dose)
        sample = strata.adjust(sample, estimated)
        inflation = sample.absorbed or strata.inflation(sample.residuals(role)[:, -1])
        off_support = overlap.off_support | overlap.decided
        return replace(overlap, off_support=off_support, inflation=inflation), sample

    @classmethod
    def centre(
        cls, sample: Sample, moment: Moment, nuisances_on: Callable[[Sample], Nuisances]
    ) -> tuple[Grower, Guards, PartitionedTable | None]:
        """Fit the nuisances. Gives a grower on the centred sample, its guards and any table."""
        estimated = estimated_roles(moment, sample)
        strata = cls.find_strata(sample, moment, estimated)
        nuisances = nuisances_on(strata.hidden())
        centred, seed, context = (
            nuisances.centre(sample, estimated),
            nuisances.seed,
            nuisances.context,
        )
        overlap, sample = cls._find_overlap(centred, moment, nuisances, strata, estimated)
        guards = Guards.learn(sample, moment, overlap, seed, context)
        if table := nuisances.table:
            table = absorb_strata(table, centred, sample, context)
            table = extend_design(table, guards, moment.assigned, seed, context)
        return nuisances.grower.on(guards.sample), guards, table

    @classmethod  # noqa: B027
    def judge_whole_sample(cls, solution: Solution, sample: Sample, effects: Counts) -> None:
        """Mend the intervals of a fit under uniform weights. `effects` numbers the parameters."""

    def auxiliary(self, adaptive: bool = False) -> Nuisances:
        return auxiliary_nuisances(self.forest, self.seed, self.context, adaptive)

    def regress(self, columns: Floats, name: str, adaptive: bool = False) -> Floats:
        """A further nuisance that a score needs: the out-of-bag means of columns (n, k)."""
        if self.fits is None:
            return self.auxiliary(adaptive).regress(Columns([], columns), name)
        if name not in self.fits:
            assert not self.sample.links, "the core must ask first"
            self.fits[name] = self.auxiliary(adaptive).grow(Columns([], columns), name)
        queries = Queries.training(on_confounders(self.sample))
        return self.fits[name].predict(queries, self.context).estimate

    def on(self, sample: Sample, overlap: Overlap, population: Population) -> Self:
        """For other rows of the table whose core this has scored."""
        other = replace(self, context=Context())
        vars(other).update(_design=(overlap, sample.as_observed()), population=population)
        return other

    @cached_property
    def _design(self) -> tuple[Overlap, Sample]:
        sample = self.forest.sample
        if self.guards:
            return self.guards.overlap, sample.as_observed()
        varying = [role for role, fit in sample.nuisances.items() if np.ptp(fit, axis=0).any()]
        strata = self.find_strata(sample, self.moment, varying)
        return self._find_overlap(sample, self.moment, self.auxiliary(), strata, varying)

    @property
    def overlap(self) -> Overlap:
        return self._design[0]

    @property
    def sample(self) -> Sample:
        """Centred, and with any wild values as they were given."""
        return self._design[1]

    @cached_property
    def population(self) -> Population:
        weights = self.forest.target_weights
        return Population.of(weights, self.sample.cluster, self.overlap.inflation)

    def contrasts(self, estimates: Floats, parameters: list[str]) -> list[Contrast]:
        """One for each effect, from held-out `estimates` (n, parameters)."""
        sample, moment = self.sample, self.moment
        if (
            self.overlap.known
            and not sample.links
            and (fault := contradiction(sample, moment.assigned))
        ):
            raise InputError(f"{fault} An average needs the true chances. Correct or remove it.")
        limits, bounded = moment.largest_effects(sample), sample.is_discrete("treatment")
        contrasts = []
        for outcome, columns in enumerate(moment.effect_columns(sample, len(parameters))):
            names = [parameters[k] for k in columns]
            for contrast in self.contrasts_on(outcome, estimates[:, columns], names):
                contrasts.append(replace(contrast, largest=limits[outcome] if bounded else np.inf))
        return contrasts

    def residuals_by_treatment(
        self, outcome: int, effects: Floats, names: list[str]
    ) -> Iterator[dict[str, Any]]:
        """The fields of each treatment's `Contrast` that the local regression alone gives."""
        y, w = self.sample.residuals("outcome")[:, outcome], self.sample.residuals("treatment")
        shared = {"outcome": y, "residual": y - (effects * w).sum(axis=1), "overlap": self.overlap}
        raw = self.sample.roles["treatment"].values
        for name, effect, centred, uncentred in zip(names, effects.T, w.T, raw.T, strict=True):
            yield dict(shared, name=name, effect=effect, treatment=centred, uncentred=uncentred)

    @abstractmethod
    def contrasts_on(self, outcome: int, effects: Floats, names: list[str]) -> Sequence[Contrast]:
        """Those of one outcome, whose held-out `effects` (n, k) have these names."""

    @abstractmethod
    def unadjusted(self, sample: Sample, contrasts: Sequence[Contrast]) -> Iterator[SummaryRow]:
        """What ignoring the covariates gives. `sample` is uncentred, with the averages' weights."""

    def checks(self) -> Iterator[Check]:
        """Those of the design. Every fit makes them."""
        return check_overlap(self.overlap, self.sample, self.moment.assigned)

    def fitted_checks(self) -> Iterator[Check]:
        """Those that the fit made on all the rows, even of a partitioned table."""
        yield from ()

    def strength_checks(self) -> Iterator[Check]:
        """Those that a sample of the rows could not make, as they depend on their number."""
        yield from ()

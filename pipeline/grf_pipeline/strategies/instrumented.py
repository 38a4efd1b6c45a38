"""An instrument that is as good as random given the covariates: effects on compliers."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats
from grf_pipeline.learners.instrumented_blend import InstrumentedBlend
from grf_pipeline.moments.base import Moment, variables
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import Solution, Status
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE, LinearEquations
from grf_pipeline.strategies.base import AUXILIARY_TREES, Strategy
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.design.overlap import by_arm
from grf_pipeline.strategies.scores.comparison import arm_contrasts
from grf_pipeline.strategies.scores.compliers import Instrument
from grf_pipeline.strategies.scores.contrast import ARM_OF, NO_VARIATION, Contrast
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries

COMPLIANCE_GROUPS = 5, 20  # the fewest and the most in which the first stage must hold
STRONG_IN_CORE = 3 * WEAK_FIRST_STAGE  # an F without the covariates, which may yet lower it
_TABLES = "treatments", "instruments", "regressors", "uncentred"  # of an `Instrument`


def _no_average_over_everyone() -> Floats:
    raise InputError(
        "A partitioned table gives no average over everyone under an instrument. Leave the target "
        "out, for the compliers, or raise max_growing_rows."
    )


@dataclass(frozen=True, kw_only=True)
class ComplierContrast(Contrast):
    """An effect that an instrument identifies. Its scores describe compliers.

    Its `debias` leads to the average over everyone instead, and fails if that is not identified.
    """

    role = "instrument"
    is_scaled = True

    instrument: Instrument
    everyone: Population

    @cached_property
    def _terms(self) -> Floats:
        """Each row's reduced form and first stage, both over the mean first stage."""
        inside = self.everyone.reweight(self.has_score)
        ratio = self.instrument.ratio(inside, np.arange(len(self.effect)))
        terms = np.array([ratio.numerator, ratio.denominator]) / inside.average(ratio.denominator)
        return np.where(self.has_score, terms, np.nan)

    @cached_property
    def scores(self) -> Floats:
        """Their mean is the effect on compliers. They divide by no row's own compliance."""
        late = self.everyone.reweight(self.has_score).average(self._terms[0])
        return late + self.net(np.array(late))

    @property
    def has_score(self) -> Flags:
        return ~self.overlap.outside

    def net(self, cost: Floats) -> Floats:
        """Only those who comply bear the cost."""
        return self._terms[0] - cost * self._terms[1]

    def require_variation(self, population: Population) -> None:
        super().require_variation(population)
        if not np.ptp(self.instrument.uncentred[population.rows], axis=0).any():
            raise InputError(f"The instrument does not vary in these rows, {NO_VARIATION}")

    def require_strength(self, population: Population) -> None:
        if (strength := self.instrument.strength(population)) < WEAK_FIRST_STAGE:
            raise InputError(
                f"The instrument is too weak for this result: its F is {strength:.3g}, below 10. "
                "Only average_effect has an interval that allows for that."
            )

    def widest(self, population: Population) -> str:
        self.require_variation(population)
        return "compliers"

    def average_within(self, population: Population, quantity: str, term: str) -> SummaryRow:
        self.require_variation(population)
        return self.instrument.ratio(population, population.rows).solve(population, quantity, term)

    def average(self, population: Population, target: str, term: str) -> SummaryRow:
        if target in ARM_OF:
            self.require_arms("This target")
        inside, ending = self.trim(population)
        if target == "overlap":
            return self.instrument.two_stage(inside, "ato", term)
        if target in ("compliers", "trimmed"):
            return self.average_within(inside, f"late{ending}", term)
        assert target == "all"
        if ending:
            raise InputError(f"{self.why_unidentified(population)} Leave the target out.")
        weights = self.debias()
        scores = self.effect + weights * self.residual
        if not np.isfinite(scores[inside.rows]).all():
            raise InputError(
                "Some rows have no first stage. Leave the target out, for the compliers."
            )
        return inside.mean(scores, weights, self.residual).row("average_clate", term)

    def calibration_outcome(self) -> Floats:
        raise InputError("With an instrument, test heterogeneity by rank_average_effect().")

    def project(self, population: Population, design: Floats) -> tuple[Floats, Floats, int]:
        """Solve Σ ω A (reduced form − first stage × A′β) = 0, which weighs x by its compliance."""
        super().project(population, design)  # refuses collinear columns
        design, omega = design[population.rows], population.omega
        reduced, first_stage = (terms[population.rows] for terms in self._terms)
        exposed = design * first_stage[:, None]
        inverse = np.linalg.inv(np.einsum("i,ia,ib->ab", omega, design, exposed))
        slopes = inverse @ np.einsum("i,ia,i->a", omega, design, reduced)
        residual = reduced - np.einsum("ia,a->i", exposed, slopes)
        covariance = inverse @ population.covariance(design * residual[:, None]) @ inverse.T
        return slopes, covariance, population.count - len(slopes)

    def columns(self) -> dict[str, Any]:
        tables = {key: getattr(self.instrument, key) for key in _TABLES}
        if self.instrument.robust:
            tables["robust"] = self.instrument.robust().T
        own = {
            f"{key} {k}": column
            for key, table in tables.items()
            for k, column in enumerate(table.T)
        }
        return super().columns() | own

    def scaled_columns(self) -> dict[str, Any]:
        return {
            "scores": self.scores,
            "reduced form": self._terms[0],
            "first stage": self._terms[1],
        }

    def at(self, columns: dict[str, Any], everyone: Any) -> "ComplierContrast":
        def table(key: str) -> Floats:
            own = [column for name, column in columns.items() if name.startswith(f"{key} ")]
            return np.array(own).reshape(len(own), len(columns["effect"])).T

        robust = functools.partial(np.asarray, table("robust").T) if "robust 0" in columns else None
        instrument = Instrument(
            columns["outcome"], **{key: table(key) for key in _TABLES}, robust=robust
        )
        other = replace(
            self,
            **self._fields_at(columns),
            debias=_no_average_over_everyone,
            instrument=instrument,
            everyone=everyone,
        )
        if "scores" in columns:
            terms = np.array([columns["reduced form"], columns["first stage"]])
            vars(other).update(scores=columns["scores"], _terms=terms)
        return other


class Instrumented(Strategy):
    name = "instrumented"
    any_dose = True
    calibrates = False
    checks_strength = True

    @classmethod
    def blend_for(cls, sample: Sample) -> type[InstrumentedBlend]:
        return InstrumentedBlend

    @classmethod
    def why_larger_core(cls, core: Sample, moment: Moment) -> str | None:
        """Where the core shows no first stage, every row would get the pooled estimate."""
        everyone = Population.of(core.weights, core.cluster)
        if Instrument.of(core, 0).strength(everyone) < STRONG_IN_CORE:
            return "The instrument is so weak that it needs a larger core."
        return super().why_larger_core(core, moment)

    @cached_property
    def _robust_scores(self) -> Floats:
        """Those of the instrument's effect on the outcome and on the treatment, then γ: (3, n)."""
        sample, roles = self.sample, ("outcome", "treatment")
        z, everyone = variables(sample, "instrument"), Queries.training(sample)
        core = self.forest.sample.as_observed() if sample.links else sample
        reduced = LinearEquations(
            variables(core, *roles), variables(core, "instrument"), core.weights
        )
        local = self.forest.first(AUXILIARY_TREES).solve(reduced, everyone, self.context)
        arms, contrasts = (by_arm(z.values), by_arm(sample.nuisances["instrument"])), []
        for role, effect in zip(roles, local.estimate.T, strict=True):
            effect = np.nan_to_num(effect, nan=np.nanmean(effect))[:, None]
            outcome = sample.roles[role].values[:, 0], sample.nuisances[role][:, 0]
            contrasts += arm_contrasts(outcome, arms, self.overlap, effect, ([role], ["0", "1"]))
        return np.array([contrasts[0].scores, contrasts[1].scores, contrasts[0].debias()])

    def _instrument(self, treatment: int) -> Instrument:
        sample, instrument = self.sample, Instrument.of(self.sample, treatment)
        binary = all(sample.is_discrete(role) for role in ("treatment", "instrument"))
        if binary and "regressors" not in sample.roles:
            return replace(instrument, robust=lambda: self._robust_scores)
        return instrument

    @cached_property
    def _everyones_weights(self) -> Floats:
        """γ that divides by the compliance, which is its mean in groups ranked by a forest."""
        inside = self.population.reweight(~self.overlap.outside)
        ratio = self._instrument(0).ratio(inside, np.arange(len(self.sample)))
        first, remedy = np.nan_to_num(ratio.denominator), "Leave the target out, for the compliers."
        if not ratio.alone:
            raise InputError(f"The average over everyone needs a single treatment. {remedy}")
        adaptive = self.forest.settings.adaptive
        ranked = self.regress(first[:, None], "compliance", adaptive)[inside.rows, 0]
        strength = np.prod(inside.mean(first)[:2] ** np.array([2.0, -2.0]))
        count = int(np.clip(strength / (5 * WEAK_FIRST_STAGE), *COMPLIANCE_GROUPS))
        compliance = np.full(len(first), np.nan)
        for positions in np.array_split(np.argsort(ranked, kind="stable"), count):
            group = inside.take(positions).mean(first)
            if not group.value**2 >= WEAK_FIRST_STAGE * group.error**2:
                raise InputError(
                    f"The instrument shows no clear effect on the treatment in {len(positions):,} "
                    f"rows, so the average over everyone is not identified. {remedy}"
                )
            compliance[inside.rows[positions]] = group.value
        return ratio.loading / compliance

    def contrasts_on(self, outcome: int, effects: Floats, names: list[str]) -> Sequence[Contrast]:
        return [
            ComplierContrast(
                **parts,
                debias=lambda: self._everyones_weights,
                instrument=self._instrument(treatment),
                everyone=self.population,
            )
            for treatment, parts in enumerate(self.residuals_by_treatment(outcome, effects, names))
        ]

    def strength_checks(self) -> Iterator[Check]:
        """The F of the instruments, given the covariates."""
        names = [] if self.overlap.decided else self.sample.names("treatment")
        for treatment, name in enumerate(names):
            strength = self._instrument(treatment).strength(self.population)
            which = f" of {name}" * (len(names) > 1)
            concern = Caution(
                "weak_instrument",
                f"The instrument is weak: given the covariates, the first-stage F{which} is "
                f"{strength:.3g}, below 10. The interval of the average allows for that, and may "
                "be unbounded.",
            )
            weak = strength < WEAK_FIRST_STAGE
            yield Check(f"overall first-stage F{which}", strength, concern.only_if(weak))

    def unadjusted(self, sample: Sample, contrasts: Sequence[Contrast]) -> Iterator[SummaryRow]:
        for treatment, contrast in enumerate(contrasts):
            yield Instrument.of(sample, treatment).two_stage(self.population, "2sls", contrast.name)

    @classmethod
    def judge_whole_sample(cls, solution: Solution, sample: Sample, effects: Counts) -> None:
        """A weak instrument gets Anderson–Rubin intervals."""
        if (solution.status == Status.WEAK_INSTRUMENT).any():
            solution.interval = np.stack(solution.bounds()[1:], axis=-1)
            everyone = Population.of(sample.weights, sample.cluster)
            for treatment, column in enumerate(effects[0]):
                summary = Instrument.of(sample, treatment).two_stage(everyone, "", "")
                solution.interval[:, column] = summary.ci_low, summary.ci_high

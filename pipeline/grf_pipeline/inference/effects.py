"""Everything that follows from fitted effects and nuisances, whoever fitted them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.errors import InputError, suggest
from grf_pipeline.feedback import warn
from grf_pipeline.inference import averages, diagnostics
from grf_pipeline.inference.contrast import Contrast, arm_contrasts
from grf_pipeline.inference.population import Population
from grf_pipeline.inference.projection import calibration, projection
from grf_pipeline.inference.ranking import SHARES, Ranking, with_errors
from grf_pipeline.inference.results import Curve, Estimates, RankAverage, Row, row
from grf_pipeline.tables.columns import as_frame, as_numbers, finite_columns, to_codes
from grf_pipeline.tables.sample import check_weights

MOST_GROUPS = 1000


@dataclass(frozen=True)
class Effects:
    """Arguments given per row are in the order of the training rows. `subset` is a mask of them."""

    contrasts: list[Contrast]
    population: Population
    seed: int = 0

    @classmethod
    def from_fitted(
        cls,
        outcome: Any,
        treatment: Any,
        *,
        outcome_hat: Any,
        treatment_hat: Any,
        effect: Any,
        cluster: Any = None,
        sample_weight: Any = None,
    ) -> "Effects":
        """For a treatment of 0 or 1, from any method's held-out fits."""
        given = np.broadcast_arrays(outcome, outcome_hat, treatment, treatment_hat, effect)
        names = ["outcome", "outcome_hat", "treatment", "treatment_hat", "effect"]
        y, m, w, e, tau = finite_columns(
            pd.DataFrame(dict(zip(names, given, strict=True))), "argument"
        ).values.T
        if set(w) != {0, 1}:
            raise InputError("The treatment must hold both 0 and 1, and nothing else.")
        arms = np.column_stack([1 - w, w]), np.column_stack([1 - e, e])
        contrasts = arm_contrasts((y, m), arms, tau[:, None], ["treatment"], ["0", "1"])
        weights = np.ones(len(y)) if sample_weight is None else check_weights(sample_weight)
        units = None if cluster is None else to_codes(as_frame(cluster, "cluster"), "cluster")[0]
        return cls(contrasts, Population.of(weights, units))

    def per_row(self, data: Any, name: str) -> pd.DataFrame:
        size = len(self.contrasts[0].effect)
        frame = as_frame(np.full(size, data) if np.ndim(data) == 0 else data, name)
        if len(frame) != size:
            raise InputError(
                f"{name} has {len(frame):,} rows, but the model was fitted on {size:,}."
            )
        return frame

    def within(self, subset: Any) -> Population:
        if subset is None:
            return self.population
        mask = self.per_row(subset, "subset").iloc[:, 0]
        if not pd.api.types.is_bool_dtype(mask):
            raise InputError("subset must hold True or False for each training row.")
        return self.population.tilt(mask.to_numpy(bool, na_value=False))

    def _complete(self, data: Any, name: str, subset: Any) -> tuple[Population, pd.DataFrame]:
        """Numeric columns, and the rows in which none is blank."""
        frame, population = as_numbers(self.per_row(data, name)), self.within(subset)
        usable = np.isfinite(frame.to_numpy()).all(axis=1)
        if lacking := int((~usable[population.rows]).sum()):
            warn(
                f"{lacking:,} row(s) are blank or infinite in {list(frame)}, and left out "
                "of what uses them."
            )
        return population.tilt(usable), frame

    def prefix(self, contrast: Contrast) -> str:
        return f"{contrast.name}: " if len(self.contrasts) > 1 else ""

    def scores(self) -> pd.DataFrame:
        """The doubly robust score Γ of each row: a column per effect."""
        return pd.DataFrame({contrast.name: contrast.scores for contrast in self.contrasts})

    def _groups(self, by: Any, population: Population) -> Iterator[tuple[str, Any]]:
        frame = self.per_row(by, "group").iloc[population.rows].reset_index(drop=True)
        groups = frame.groupby(list(frame), dropna=False, observed=True)
        if groups.ngroups > MOST_GROUPS:
            raise InputError(
                f"{list(frame)} make {groups.ngroups:,} groups; the limit is {MOST_GROUPS:,}."
            )
        for values, part in groups:
            shown = (
                "blank" if pd.isna(v) else f"{v:.15g}" if isinstance(v, float) else v
                for v in values
            )
            yield ", ".join(map("{} = {}".format, frame, shown)), part.index.to_numpy()

    def _warn_of_overlap(self, population: Population, target: str) -> None:
        """A target leans on the arms that stand in for its rows."""
        needed = {"all": (0, 1), "treated": (0,), "control": (1,), "overlap": ()}[target]
        count = 1 + len({c.arms.names[1].rpartition(":")[2] for c in self.contrasts if c.arms})
        for arms in (c.arms for c in self.contrasts if c.arms):
            for arm, check in enumerate(diagnostics.overlap(arms, population, count)):
                if arm in needed and check.concern:
                    warn(check.concern)

    def average_effect(self, target: str = "all", subset: Any = None, by: Any = None) -> Estimates:
        """The average effect over all, treated or control rows, or weighted by overlap.

        With `by`, one for each of its values. Poor overlap turns the quantity into `ato`.
        """
        if target not in averages.TARGETS:
            raise InputError(f"target = {target!r}. {suggest(str(target), averages.TARGETS)}")
        population = self.within(subset)
        self._warn_of_overlap(population, target)
        if by is None:
            return Estimates.of(
                averages.average(c, population, target, c.name) for c in self.contrasts
            )
        rows = []
        for label, positions in self._groups(by, population):
            try:
                group = population.take(positions)
                rows += [
                    averages.average(c, group, target, self.prefix(c) + label)
                    for c in self.contrasts
                ]
            except InputError as error:
                warn(f"The group {label} is left out. {error}")
        if not rows:
            raise InputError("No group has enough clusters for an average. Use coarser groups.")
        return Estimates.of(rows)

    def outcome_levels(self, subset: Any = None) -> Estimates:
        """The mean outcome if everyone were in each arm, and each arm's relative lift."""
        rows = (row for c in self.contrasts for row in averages.levels(c, self.within(subset)))
        return Estimates.of({row[:2]: row for row in rows}.values())

    def calibration_test(self) -> Estimates:
        """Whether the effects are right on average (`mean`) and in spread (`differential`)."""
        rows = []
        for c in self.contrasts:
            if c.instrument is not None:
                raise InputError("With an instrument, test heterogeneity by rank_average_effect().")
            outcome = c.outcome if c.alone else c.residual + c.effect * c.treatment
            population = self.population
            if not np.isfinite(outcome + c.effect)[population.rows].all():
                population = averages.identified(c, population)
            rows += calibration(population, outcome, c.effect, c.treatment, self.prefix(c))
        return Estimates.of(rows)

    def best_linear_projection(
        self, A: Any = None, target: str = "all", subset: Any = None
    ) -> Estimates:
        """The linear function of the columns A that is closest to the effect."""
        if target not in ("all", "overlap"):
            raise InputError(f'target = {target!r}. A projection takes "all" or "overlap".')
        nothing = np.empty((len(self.contrasts[0].effect), 0))
        everyone, frame = self._complete(nothing if A is None else A, "A", subset)
        rows = []
        for c in self.contrasts:
            population = averages.identified(c, everyone)
            if target == "overlap":
                chance = averages.require_arms(c, "The overlap projection").chance
                population = population.tilt(chance.prod(axis=0) / (chance.sum(axis=0) + 1e-300))
            names = [self.prefix(c) + name for name in ("intercept", *frame)]
            rows += projection(population, c.scores, frame.to_numpy(), names)
        return Estimates.of(rows)

    def rank_average_effect(self, priority: Any, subset: Any = None) -> RankAverage:
        """AUTOC, Qini and the TOC curve of treating high priorities first.

        Two columns are also compared, on the same half-samples. A priority must not have been
        fitted on these rows' outcomes.
        """
        population, frame = self._complete(priority, "priority", subset)
        if not 1 <= frame.shape[1] <= 2:
            raise InputError(f"priority must be one column or two, not {frame.shape[1]}.")
        rules = {name: frame[name].to_numpy() for name in frame}
        return self.rank(population, [rules] * len(self.contrasts), one_sided=False)

    def rank(
        self, everyone: Population, rules: list[dict[str, Floats]], one_sided: bool
    ) -> RankAverage:
        """`rules` has each contrast's priorities by name."""
        rows, curve = list[Row](), list[Row]()
        for c, own in zip(self.contrasts, rules, strict=True):
            population = averages.identified(c, everyone)
            rankings = [Ranking(population, c.scores, priority) for priority in own.values()]
            names = [*own, " − ".join(own)][: 2 * len(own) - 1]
            found = with_errors(population, functools.partial(_compare, rankings), self.seed)
            for name, values, errors in zip(names, *found, strict=True):
                quantities, term = ["autoc", "qini", *["toc"] * len(SHARES)], self.prefix(c) + name
                every = [
                    row(q, term, value, error, population.degrees, one_sided)
                    for q, value, error in zip(quantities, values, errors, strict=True)
                ]
                rows, curve = rows + every[:2], curve + every[2:]
        shares = np.resize(SHARES, len(curve))
        return RankAverage.of(
            rows, toc=Curve.of(shares, curve, "share treated", "effect above the average")
        )

    def gain(self, costs: list[Floats]) -> Curve:
        """Each contrast's mean gain against the mean spend per row, by effect per cost."""
        places, rows = [], []
        for c, cost in zip(self.contrasts, costs, strict=True):
            population = averages.identified(c, self.population)
            budgets = np.append(0, SHARES) * population.average(cost)
            gains = functools.partial(
                Ranking(population, c.scores, c.effect / cost).gains, cost, budgets
            )
            found = zip(*with_errors(population, gains, self.seed), strict=True)
            places += budgets.tolist()
            rows += [row("gain", c.name, gain, error, population.degrees) for gain, error in found]
        return Curve.of(places, rows, "spend per row", "gain per row")


def _compare(rankings: list[Ranking], units: Flags | None) -> Floats:
    found = [ranking.rank_averages(units) for ranking in rankings]
    return np.array(found if len(found) == 1 else [*found, found[0] - found[1]])

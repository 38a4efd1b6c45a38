"""Everything that follows from fitted effects and nuisances, whoever fitted them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.inference import averages
from grf_pipeline.inference.projection import calibration, projection
from grf_pipeline.inference.ranking import SHARES, Ranking, with_errors
from grf_pipeline.inference.results import Curve, Estimates, RankAverage
from grf_pipeline.inference.training_rows import TrainingRows
from grf_pipeline.runtime.errors import InputError, Warn, issue_warning, suggest
from grf_pipeline.strategies.design.overlap import ROUNDING, Overlap, by_arm
from grf_pipeline.strategies.scores.comparison import arm_contrasts
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.identification import identified, who_is_left_out
from grf_pipeline.strategies.scores.intervals import Row, row
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.columns import as_frame, as_numbers, finite_columns, to_codes
from grf_pipeline.tables.features import as_terms
from grf_pipeline.tables.row_labels import label_rows
from grf_pipeline.tables.sample import check_weights

MOST_GROUPS, MOST_WARNINGS = 1000, 10


@dataclass(frozen=True)
class Effects:
    """Arguments given per row follow the training rows, or their index. `subset` is a mask."""

    contrasts: Sequence[Contrast]
    population: Population
    rows: TrainingRows
    seed: int = 0
    baseline: str | None = None  # if the arms have names
    warn: Warn = issue_warning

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
        member, chance = by_arm(w[:, None]), by_arm(e[:, None])
        overlap, terms = (
            Overlap(chance <= ROUNDING, chance, known=True),
            (["treatment"], ["0", "1"]),
        )
        contrasts = arm_contrasts((y, m), (member, chance), overlap, tau[:, None], terms)
        weights = np.ones(len(y)) if sample_weight is None else check_weights(sample_weight)
        units = None if cluster is None else to_codes(as_frame(cluster, "cluster"), "cluster")[0]
        return cls(contrasts, Population.of(weights, units), TrainingRows(len(y)))

    def within(self, subset: Any) -> Population:
        if subset is None:
            return self.population
        mask = self.rows.frame(subset, "subset").iloc[:, 0]
        if not pd.api.types.is_bool_dtype(mask):
            raise InputError("subset must hold True or False for each training row.")
        return self.population.tilt(mask.to_numpy(bool, na_value=False))

    def _complete(self, frame: pd.DataFrame, subset: Any) -> Population:
        """The rows in which none of these numeric columns is blank."""
        population = self.within(subset)
        usable = np.isfinite(frame.to_numpy()).all(axis=1)
        if lacking := int((~usable[population.rows]).sum()):
            self.warn(
                f"{lacking:,} row(s) are blank or infinite in {list(frame)}, and left out "
                "of what uses them."
            )
        return population.tilt(usable)

    def prefix(self, contrast: Contrast) -> str:
        return f"{contrast.name}: " if len(self.contrasts) > 1 else ""

    def scores(self) -> pd.DataFrame:
        """The doubly robust score Γ of each row: a column per effect."""
        scores = pd.DataFrame({contrast.name: contrast.scores for contrast in self.contrasts})
        return label_rows(scores, self.rows.index)

    def _groups(self, by: Any, population: Population) -> Iterator[tuple[str, Any]]:
        frame = self.rows.frame(by, "group").iloc[population.rows].reset_index(drop=True)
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

    def average_effect(
        self, target: str | None = None, subset: Any = None, by: Any = None
    ) -> Estimates:
        """The average effect for a target population."""
        if target is not None and target not in averages.TARGETS:
            raise InputError(f"target = {target!r}. {suggest(str(target), averages.TARGETS)}")
        population = self.within(subset)
        if by is None:
            rows = self._each(lambda c: [averages.average(c, population, target, c.name)])
            for sentence in self.left_out(population) if target is None else ():
                self.warn(sentence)
        else:
            rows = self._by_group(by, population, target)
        return Estimates.of(rows).against(self.baseline)

    def _each(self, make: Callable[[Contrast], list[Row]]) -> list[Row]:
        """The rows of every effect that has some. One arm's fault does not hide the others."""
        rows, faults = [], []
        for contrast in self.contrasts:
            try:
                rows += make(contrast)
            except InputError as error:
                faults.append((contrast.name, error))
        if len(faults) == len(self.contrasts):
            raise faults[0][1]
        for name, fault in faults:
            self.warn(f"The effect of {name} is left out. {fault}")
        return rows

    def left_out(self, population: Population) -> list[str]:
        """For each headline that leaves rows out, a sentence on who they are."""
        sentences = []
        for contrast in self.contrasts:
            with suppress(InputError):  # it has no headline
                sentences.append(who_is_left_out(contrast, population))
        return list(filter(None, sentences))

    def _by_group(self, by: Any, population: Population, target: str | None) -> list[Row]:
        rows, faults = [], []
        for label, positions in self._groups(by, population):
            for c in self.contrasts:
                term = self.prefix(c) + label
                try:
                    rows.append(averages.average(c, population.take(positions), target, term))
                except InputError as error:
                    faults.append(f"The group {term} is left out. {error}")
        if not rows:
            raise InputError(f"No group has an average. {faults[0]}")
        for fault in faults[:MOST_WARNINGS]:
            self.warn(fault)
        if more := faults[MOST_WARNINGS:]:
            self.warn(f"{len(more):,} more groups are left out.")
        return rows

    def outcome_levels(self, subset: Any = None) -> Estimates:
        """The mean outcome if everyone were in each arm, and each arm's relative lift."""
        rows = self._each(lambda c: averages.levels(c, self.within(subset), self.warn))
        return Estimates.of({row[:2]: row for row in rows}.values()).against(self.baseline)

    def calibration_test(self) -> Estimates:
        """Whether the effects are right on average (`mean`) and in spread (`differential`)."""
        rows = []
        for c in self.contrasts:
            outcome, population = c.calibration_outcome(), self.population
            if not np.isfinite(outcome + c.effect)[population.rows].all():
                population = identified(c, population, self.warn)[0]
            rows += calibration(population, outcome, c.effect, c.treatment, self.prefix(c))
        return Estimates.of(rows).against(self.baseline)

    def best_linear_projection(
        self, A: Any = None, target: str = "all", subset: Any = None
    ) -> Estimates:
        """The linear function of the columns A that is closest to the effect."""
        if target not in ("all", "overlap"):
            raise InputError(f'target = {target!r}. A projection takes "all" or "overlap".')
        frame = as_terms(
            self.rows.frame(np.empty((self.rows.count, 0)) if A is None else A, "A"), self.warn
        )
        everyone, rows = self._complete(frame, subset), []
        for c in self.contrasts:
            population, ending = identified(c, everyone, self.warn)
            if target == "overlap":
                chance, ending = c.require_arms("The overlap projection").chance, ""
                population = population.tilt(chance.prod(axis=0) / (chance.sum(axis=0) + 1e-300))
            names = [self.prefix(c) + name for name in ("intercept", *frame)]
            rows += projection(population, c, frame.to_numpy(), f"projection{ending}", names)
        return Estimates.of(rows).against(self.baseline)

    def priorities(self, priority: Any, subset: Any) -> tuple[Population, dict[str, Floats]]:
        """The rows that have every priority, and the priorities by name."""
        frame = as_numbers(self.rows.frame(priority, "priority"))
        if not 1 <= frame.shape[1] <= 2:
            raise InputError(f"priority must be one column or two, not {frame.shape[1]}.")
        return self._complete(frame, subset), {name: frame[name].to_numpy() for name in frame}

    def rank_average_effect(self, priority: Any, subset: Any = None) -> RankAverage:
        """AUTOC, Qini and the TOC curve of treating high priorities first.

        Two columns are also compared, on the same half-samples. A priority must not have been
        fitted on these rows' outcomes.
        """
        population, rules = self.priorities(priority, subset)
        return self.rank(population, [rules] * len(self.contrasts), one_sided=False)

    def rank(
        self, everyone: Population, rules: list[dict[str, Floats]], one_sided: bool
    ) -> RankAverage:
        """`rules` has each contrast's priorities by name."""
        rows, curve = list[Row](), list[Row]()
        for c, own in zip(self.contrasts, rules, strict=True):
            population = identified(c, everyone, self.warn)[0]
            rankings = [Ranking(population, c.scores, priority) for priority in own.values()]
            names = [*own, " − ".join(own)][: 2 * len(own) - 1]
            found = with_errors(population, functools.partial(_compare, rankings), self.seed)
            for name, values, errors in zip(names, *found, strict=True):
                quantities, term = ["autoc", "qini", *["toc"] * len(SHARES)], self.prefix(c) + name
                every = [
                    row(q, term, value, error, population.degrees, one_sided=one_sided)
                    for q, value, error in zip(quantities, values, errors, strict=True)
                ]
                rows, curve = rows + every[:2], curve + every[2:]
        shares = np.resize(SHARES, len(curve))
        toc = Curve.of(shares, curve, "share treated", "effect above the average")
        return RankAverage.of(rows, toc=toc).against(self.baseline)

    def gain(self, costs: list[Floats]) -> Curve:
        """Each contrast's mean gain against the mean spend per row, by effect per cost."""
        places, rows = [], []
        for c, cost in zip(self.contrasts, costs, strict=True):
            population = identified(c, self.population, self.warn)[0]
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

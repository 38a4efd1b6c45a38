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
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.docstrings import Documented
from grf_pipeline.runtime.errors import InputError, issue_warning, suggest
from grf_pipeline.strategies.design.overlap import ROUNDING, Overlap, by_arm
from grf_pipeline.strategies.scores.comparison import arm_contrasts
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import Estimate, SummaryRow
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.columns import as_frame, as_numbers, finite_columns, to_codes
from grf_pipeline.tables.features import as_terms
from grf_pipeline.tables.row_labels import align_inputs, label_rows
from grf_pipeline.tables.sample_weights import check_weights

MOST_GROUPS, MOST_WARNINGS = 1000, 10


@dataclass(frozen=True)
class Effects(Documented):
    """Averages, regressions and rankings of treatment effects, whatever method fitted them.

    Make one with `from_fitted`. Its methods are then those of a `CausalForest`, but it holds no
    covariates: pass columns where a forest also takes their names.

    Attributes
    ----------
    contrasts : sequence of Contrast
        For each effect, the rows' estimates and doubly robust scores.
    population : Population
        The rows' weights and clusters.
    rows : TrainingRows
        What reads the arguments that are given for each row.
    seed : int
        The seed of the half-samples in `rank_average_effect`.
    baseline : str or None
        The baseline arm, if the arms have names.
    warn : callable
        What receives the text of each warning.
    among_others : bool
        Whether the fit has further effects, so that terms must name theirs.

    Examples
    --------
    A trial whose effect is 1 in the country and 3 in towns, with the true values as the fits:

    >>> from grf_pipeline.inference import Effects
    {example covariates}
    {example trial}
    >>> effect = 1 + 2 * X.urban
    >>> fits = {"outcome_hat": X.age / 20 + effect / 2, "treatment_hat": 0.5, "effect": effect}
    >>> effects = Effects.from_fitted(y, treated, **fits)
    >>> round(effects.average_effect().estimate)
    2
    """

    contrasts: Sequence[Contrast]
    population: Population
    rows: TrainingRows
    seed: int = 0
    baseline: str | None = None
    warn: Warn = issue_warning
    among_others: bool = False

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
        """Gather any method's held-out fits, for a treatment of 0 or 1.

        A row's fits must not have seen that row's cluster. pandas inputs are matched by their
        index, and arrays by position.

        Parameters
        ----------
        outcome : array of shape (n,)
            The outcome Y.
        treatment : array of shape (n,)
            The treatment W. It must hold both 0 and 1.
        outcome_hat : float or array of shape (n,)
            The fit of E[Y | X], over both arms together.
        treatment_hat : float or array of shape (n,)
            The propensity P(W = 1 | X). It is taken as known, and is not clipped.
        effect : float or array of shape (n,)
            The fit of E[Y(1) − Y(0) | X].
        {cluster and sample_weight}

        Returns
        -------
        Effects
            The summaries of those fits.

        Examples
        --------
        With the right propensity, even poor fits give the right average:

        >>> poor = Effects.from_fitted(y, treated, outcome_hat=3, treatment_hat=0.5, effect=0)
        >>> round(poor.average_effect().estimate)
        2
        """
        fits = {"outcome_hat": outcome_hat, "treatment_hat": treatment_hat, "effect": effect}
        columns = {"outcome": outcome, "treatment": treatment, **fits}
        given, index = align_inputs(columns | {"cluster": cluster, "sample_weight": sample_weight})
        cluster, sample_weight = given.pop("cluster"), given.pop("sample_weight")
        frame = pd.DataFrame(dict(zip(given, np.broadcast_arrays(*given.values()), strict=True)))
        y, w, y_hat, w_hat, tau = finite_columns(frame, "argument").values.T
        if set(w) != {0, 1}:
            raise InputError("The treatment must hold both 0 and 1, and nothing else.")
        member, propensity = by_arm(w[:, None]), by_arm(w_hat[:, None])
        overlap = Overlap(propensity <= ROUNDING, propensity, known=True)
        terms = ["treatment"], ["0", "1"]
        contrasts = arm_contrasts((y, y_hat), (member, propensity), overlap, tau[:, None], terms)
        weights = np.ones(len(y)) if sample_weight is None else check_weights(sample_weight)
        units = None if cluster is None else to_codes(as_frame(cluster, "cluster"), "cluster")[0]
        return cls(contrasts, Population.of(weights, units), TrainingRows(len(y), index))

    def within(self, subset: Any) -> Population:
        """The population of the rows in the mask `subset`, or of all rows if it is None."""
        if subset is None:
            return self.population
        return self.population.reweight(as_mask(self.rows.frame(subset, "subset")))

    def _complete(self, frame: pd.DataFrame, subset: Any) -> Population:
        """The rows in which none of these numeric columns is blank."""
        population = self.within(subset)
        usable = np.isfinite(frame.to_numpy()).all(axis=1)
        if lacking := population.tally(~usable):
            self.warn(
                Caution(
                    "blank_in_summary",
                    f"{lacking:,} row(s) are blank or infinite in {list(frame)}, and left out "
                    "of what uses them.",
                )
            )
        return population.reweight(usable)

    def prefix(self, contrast: Contrast) -> str:
        """What leads a term's name, to tell several effects apart."""
        return f"{contrast.name}: " if len(self.contrasts) > 1 or self.among_others else ""

    def scores(self) -> pd.DataFrame:
        """The doubly robust score of each row.

        {scores}

        Examples
        --------
        >>> effects.scores().shape
        (1000, 1)
        """
        scores = pd.DataFrame({contrast.name: contrast.scores for contrast in self.contrasts})
        return label_rows(scores, self.rows.index)

    def _groups(self, by: Any, population: Population) -> Iterator[tuple[dict[str, str], Any]]:
        frame = self.rows.frame(by, "group").iloc[population.rows].reset_index(drop=True)
        groups = frame.groupby(list(frame), dropna=False, observed=True)
        if groups.ngroups > MOST_GROUPS:
            raise InputError(
                f"{list(frame)} make {groups.ngroups:,} groups; the limit is {MOST_GROUPS:,}."
            )
        for values, part in groups:
            yield dict(zip(frame, map(_shown, values), strict=True)), part.index.to_numpy()

    def average_effect(
        self, target: str | None = None, subset: Any = None, by: Any = None
    ) -> Estimates:
        """The doubly robust average effect, with its standard error, 95% interval and p-value.

        {average_effect}
        {subset}
        {average_effect, after subset}

        Examples
        --------
        >>> effects.average_effect(by=X.urban).estimate.round().to_dict()
        {'urban = 0': 1.0, 'urban = 1': 3.0}
        """
        if target is not None and target not in averages.TARGETS:
            raise InputError(f"target = {target!r}. {suggest(str(target), averages.TARGETS)}")
        population = self.within(subset)
        if by is not None:
            return self._by_group(by, population, target).against(self.baseline)
        rows = self._each(
            lambda contrast: [averages.average(contrast, population, target, contrast.name)]
        )
        for sentence in self.left_out(population) if target is None else ():
            self.warn(Caution("no_overlap", sentence))
        return Estimates.of(rows).against(self.baseline)

    def _each(self, make: Callable[[Contrast], list[SummaryRow]]) -> list[SummaryRow]:
        names = [contrast.name for contrast in self.contrasts]
        return each_of(self, names, lambda number: make(self.contrasts[number]))

    def left_out(self, population: Population) -> list[str]:
        """For each headline that leaves rows out, a sentence on who they are."""
        sentences = []
        for contrast in self.contrasts:
            with suppress(InputError):  # it has no headline
                sentences.append(contrast.who_is_left_out(population))
        return list(filter(None, sentences))

    def _by_group(self, by: Any, population: Population, target: str | None) -> Estimates:
        rows, groups, faults = [], [], []
        for values, positions in self._groups(by, population):
            label = ", ".join(f"{name} = {value}" for name, value in values.items())
            for contrast in self.contrasts:
                term = self.prefix(contrast) + label
                try:
                    group = population.take(positions)
                    rows.append(averages.average(contrast, group, target, term))
                    groups.append((contrast.name, values))
                except InputError as error:
                    faults.append(f"The group {term} is left out. {error}")
        if not rows:
            raise InputError(f"No group has an average. {faults[0]}")
        for fault in faults[:MOST_WARNINGS]:
            self.warn(Caution("group_left_out", fault))
        if more := faults[MOST_WARNINGS:]:
            self.warn(Caution("group_left_out", f"{len(more):,} more groups are left out."))
        return Estimates.of(rows).grouped(groups)

    def outcome_levels(self, subset: Any = None) -> Estimates:
        """The mean outcome if everyone were in each arm, and each arm's relative lift.

        Parameters
        ----------
        {subset}

        Returns
        -------
        {outcome_levels result}

        Examples
        --------
        >>> effects.outcome_levels().estimate.round().tolist()  # untreated, treated and the lift
        [2.0, 4.0, 1.0]
        """
        population = self.within(subset)
        rows = self._each(lambda contrast: averages.levels(contrast, population, self.warn))
        return Estimates.of({row[:2]: row for row in rows}.values()).against(self.baseline)

    def calibration_test(self) -> Estimates:
        """Test whether the fitted effects are right in their mean and in their spread.

        {calibration_test}

        Returns
        -------
        {calibration_test result}

        Examples
        --------
        >>> effects.calibration_test().estimate.round().to_dict()
        {'mean': 1.0, 'differential': 1.0}
        """
        return calibration_with(self, None)

    def best_linear_projection(
        self, A: Any = None, target: str = "all", subset: Any = None
    ) -> Estimates:
        """The linear function of the columns A that is closest to the effect.

        {best_linear_projection}
        {subset}

        Returns
        -------
        {best_linear_projection result}

        Examples
        --------
        >>> effects.best_linear_projection(X.urban).estimate.round().to_dict()
        {'intercept': 1.0, 'urban': 2.0}
        """
        if target not in ("all", "overlap"):
            raise InputError(f'target = {target!r}. A projection takes "all" or "overlap".')
        columns = np.empty((self.rows.count, 0)) if A is None else A
        frame = as_terms(self.rows.frame(columns, "A"), self.warn)
        everyone, rows = self._complete(frame, subset), []
        for contrast in self.contrasts:
            population, ending = contrast.scored_part(everyone, self.warn)
            if target == "overlap":
                weights = contrast.require_arms("The overlap projection").overlap_weights
                population, ending = population.reweight(weights), ""
            names = [self.prefix(contrast) + name for name in ("intercept", *frame)]
            rows += projection(population, contrast, frame.to_numpy(), f"projection{ending}", names)
        return Estimates.of(rows).against(self.baseline)

    def priorities(self, priority: Any, subset: Any) -> tuple[Population, dict[str, Floats]]:
        """The rows that have every priority, and the priorities by name."""
        frame = as_numbers(self.rows.frame(priority, "priority"))
        if not 1 <= frame.shape[1] <= 2:
            raise InputError(f"priority must be one column or two, not {frame.shape[1]}.")
        return self._complete(frame, subset), {name: frame[name].to_numpy() for name in frame}

    def rank_average_effect(self, priority: Any, subset: Any = None) -> RankAverage:
        """How well a ranking of the rows finds the large effects.

        {rank_average_effect}

        Parameters
        ----------
        priority : one or two columns
            Rows of high priority are treated first. It must not have been fitted on these rows'
            outcomes.
        {subset}

        Returns
        -------
        {rank_average_effect result}

        Examples
        --------
        >>> (effects.rank_average_effect(X.urban).ci_low > 0).to_dict()
        {'autoc': True, 'qini': True}
        """
        population, rules = self.priorities(priority, subset)
        return self.rank(population, [rules] * len(self.contrasts), one_sided=False)

    def rank(
        self, everyone: Population, rules: list[dict[str, Floats]], one_sided: bool
    ) -> RankAverage:
        """`rank_average_effect`, where `rules` has each contrast's priorities by name."""
        rows, curve = list[SummaryRow](), list[SummaryRow]()
        for contrast, by_name in zip(self.contrasts, rules, strict=True):
            population = contrast.scored_part(everyone, self.warn)[0]
            rankings = [Ranking(population, contrast.scores, values) for values in by_name.values()]
            names = [*by_name, " − ".join(by_name)][: 2 * len(by_name) - 1]
            quantities = ["autoc", "qini", *["toc"] * len(SHARES)]
            results = with_errors(population, functools.partial(_compare, rankings), self.seed)
            for name, values, errors in zip(names, *results, strict=True):
                term = self.prefix(contrast) + name
                estimates = [
                    Estimate(value, error, population.degrees).row(
                        quantity, term, one_sided=one_sided
                    )
                    for quantity, value, error in zip(quantities, values, errors, strict=True)
                ]
                rows, curve = rows + estimates[:2], curve + estimates[2:]
        shares = np.resize(SHARES, len(curve))
        toc = Curve.of(shares, curve, "share treated", "effect above the average")
        return RankAverage.of(rows, toc=toc).against(self.baseline)

    def gain(self, costs: list[Floats], priorities: list[Floats]) -> Curve:
        """Each contrast's mean gain against the mean spend per row, in order of priority."""
        spends, rows = [], []
        for contrast, cost, priority in zip(self.contrasts, costs, priorities, strict=True):
            population = contrast.scored_part(self.population, self.warn)[0]
            budgets = np.append(0, SHARES) * population.average(cost)
            ranking = Ranking(population, contrast.scores, priority)
            gains = functools.partial(ranking.gains, cost, budgets)
            spends += budgets.tolist()
            for gain, error in zip(*with_errors(population, gains, self.seed), strict=True):
                rows.append(Estimate(gain, error, population.degrees).row("gain", contrast.name))
        return Curve.of(spends, rows, "spend per row", "gain per row")


def each_of(effects: Effects, names: list[str], make: Callable[[int], list[Any]]) -> list[Any]:
    """The results of each named effect that has some. One's fault does not hide the others."""
    results, faults = [], []
    for number, name in enumerate(names):
        try:
            results += make(number)
        except InputError as error:
            faults.append((name, error))
    if len(faults) == len(names):
        raise faults[0][1]
    for name, fault in faults:
        effects.warn(Caution("effect_left_out", f"The effect of {name} is left out. {fault}"))
    return results


def calibration_with(effects: Effects, product: Floats | None) -> Estimates:
    """`calibration_test`, given any `product` of the centred treatment and the effect."""
    rows = []
    for contrast in effects.contrasts:
        outcome, population = contrast.calibration_outcome(), effects.population
        effect, prefix = contrast.effect, effects.prefix(contrast)
        if not np.isfinite(outcome + effect)[population.rows].all():
            population = contrast.scored_part(population, effects.warn)[0]
        rows += calibration(population, outcome, effect, contrast.treatment, prefix, product)
    return Estimates.of(rows).against(effects.baseline)


def by_percentile(effects: Effects, percentiles: list[Floats], groups: int) -> Estimates:
    """Each contrast's average in equal groups of its rows' percentiles."""
    rows, labels = [], []
    for contrast, places in zip(effects.contrasts, percentiles, strict=True):
        population, ending = contrast.scored_part(effects.population, effects.warn)
        member = np.floor(places * groups)
        for group in np.unique(member[population.rows]):
            term = f"{effects.prefix(contrast)}group {group + 1:.0f} of {groups}"
            part = population.reweight(member == group)
            rows.append(contrast.average_within(part, f"group_effect{ending}", term))
            labels.append((contrast.name, {"predicted effect": f"{group + 1:.0f}"}))
    return Estimates.of(rows).grouped(labels).against(effects.baseline)


def as_mask(subset: pd.DataFrame) -> Flags:
    if not pd.api.types.is_bool_dtype(mask := subset.iloc[:, 0]):
        raise InputError("subset must hold True or False for each training row.")
    return mask.to_numpy(bool, na_value=False)


def _shown(value: Any) -> str:
    return (
        "blank" if pd.isna(value) else f"{value:.15g}" if isinstance(value, float) else str(value)
    )


def _compare(rankings: list[Ranking], units: Flags | None) -> Floats:
    areas = [ranking.rank_averages(units) for ranking in rankings]
    return np.array(areas if len(areas) == 1 else [*areas, areas[0] - areas[1]])

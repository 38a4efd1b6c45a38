"""Judge models' estimates against the scores of a trial that they have not seen."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.inference.effects import Effects, by_percentile
from grf_pipeline.inference.held_out import fold_percentiles
from grf_pipeline.inference.projection import calibration
from grf_pipeline.inference.results import Estimates
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.scoring.allocation import choose_actions, of_chosen, usable_effects
from grf_pipeline.scoring.scorer import Scorer, WholeScorer
from grf_pipeline.strategies.scores.intervals import SummaryRow

MODEL, AGAINST, RULE = "model", "other", "rule"  # in terms
DIFFERENCE = f"{MODEL} − {AGAINST}"
SEEN_SHARE = 0.05  # of the rows, beyond those that training rows repeat among themselves


class Judged(NamedTuple):
    """One model's effects, (rows, contrasts)."""

    estimates: Floats
    usable: Floats  # blank outside its overlap

    @classmethod
    def of(cls, scorer: Scorer, X: Any, arms: list[str]) -> "Judged":
        """`arms` are the trial's effects, by which named arms are matched."""
        facts, solution = scorer.facts, scorer.solution(X)
        columns = {facts.parameters[column]: column for column in facts.effects}
        if len(columns) != len(arms) or (facts.baseline and columns.keys() != set(arms)):
            raise InputError(
                f"The model has the effects {list(columns)}, but the trial has {arms}. Select "
                "the same arms with data.filter."
            )
        order = np.array([columns[arm] for arm in arms] if facts.baseline else facts.effects)
        return cls(solution.estimate[:, order], usable_effects(solution, order))


def seen_in_training(scorer: Scorer, X: Any, outcomes: Floats) -> Caution | None:
    """Whether many rows have a training row's covariates and outcome. An export cannot tell."""
    if not isinstance(scorer, WholeScorer) or scorer.facts.moment == "causal_survival":
        return None
    sample = scorer.model.sample.as_observed()
    tables = (
        (sample.covariates.values(), sample.roles["outcome"].values),
        (scorer.points(X), outcomes),
    )
    old, new = (pd.util.hash_pandas_object(pd.DataFrame(np.hstack(own)), False) for own in tables)
    seen, by_chance = new.isin(old).mean(), old.duplicated(keep=False).mean()
    return Caution(
        "evaluated_on_training_rows",
        f"{seen:.0%} of these rows were among the training rows, so the results flatter the model. "
        "Evaluate on rows that it has not seen.",
    ).only_if(seen > by_chance + SEEN_SHARE)


@dataclass(frozen=True)
class Evaluation:
    """`judged` has the MODEL, and perhaps another to compare it AGAINST on the same rows."""

    effects: Effects
    judged: dict[str, Judged]

    @classmethod
    def of(cls, effects: Effects, judged: dict[str, Judged]) -> "Evaluation":
        solved = np.isfinite(np.hstack([own.estimates for own in judged.values()])).all(axis=1)
        return cls(replace(effects, population=effects.population.reweight(solved)), judged)

    def ranking(self) -> Estimates:
        effects = self.effects
        rules = [
            {name: own.estimates[:, number] for name, own in self.judged.items()}
            for number in range(len(effects.contrasts))
        ]
        return effects.rank(effects.population, rules, one_sided=False)

    def calibration(self) -> Estimates:
        effects, rows = self.effects, []
        for contrast, own in zip(effects.contrasts, self.judged[MODEL].estimates.T, strict=True):
            population = contrast.scored_part(effects.population, effects.warn)[0]
            prefix = effects.prefix(contrast)
            rows += calibration(population, contrast.scores, own, np.ones(len(own)), prefix)
        return Estimates.of(rows).against(effects.baseline)

    def groups(self, count: int) -> Estimates:
        """The trial's effect in each group, beside the mean that was `predicted`."""
        effects, estimates = self.effects, self.judged[MODEL].estimates.T
        places = [fold_percentiles(own, np.zeros(len(own), int)) for own in estimates]
        table, predicted = by_percentile(effects, places, count).table, []
        names = [contrast.name for contrast in effects.contrasts]
        for number, group in zip(map(names.index, table["parameter"]), table["group"], strict=True):
            inside = np.floor(places[number] * count) == int(group) - 1
            population = effects.population.reweight(inside & effects.contrasts[number].has_score)
            predicted.append(population.average(estimates[number]))
        return Estimates(table.assign(predicted=predicted))

    def error_reduction(self) -> Estimates:
        """In mean squared error. The scores' own noise cancels between the two models."""
        effects, rows = self.effects, []
        for number, contrast in enumerate(effects.contrasts):
            population = contrast.scored_part(effects.population, effects.warn)[0]
            new, old = (
                (contrast.scores - own.estimates[:, number]) ** 2 for own in self.judged.values()
            )
            rows.append(population.mean(old - new).row("error_reduction", contrast.name))
        return Estimates.of(rows).against(effects.baseline)

    def policy_values(
        self, actions: list[str], costs: Floats, budget: float | None, rule: Counts | None
    ) -> Estimates:
        """Gains per row of acting on each model, and of the actions of any stored `rule`.

        Under a budget they are before cost. Otherwise a row is treated if that pays, net of cost.
        """
        effects, population = self.effects, self.effects.population
        for contrast in effects.contrasts:
            population = contrast.scored_part(population, effects.warn)[0]
        charged = costs if budget is None else 0 * costs
        rewards = np.column_stack(
            [own.net(c) for own, c in zip(effects.contrasts, charged.T, strict=True)]
        )

        def choose(usable: Floats) -> Counts:
            if budget is None:
                return choose_actions(usable - costs, 0 * costs, np.inf)
            return choose_actions(usable, costs, budget)

        earned = {name: of_chosen(rewards, choose(own.usable)) for name, own in self.judged.items()}
        if rule is not None and budget is None:
            earned[RULE] = of_chosen(rewards, rule)
        for_all = [np.zeros(len(rewards)), *(rewards.T if budget is None else ())]
        gains = {
            f"{name} over {action} for all": own - reward
            for name, own in earned.items()
            for action, reward in zip(actions, for_all, strict=False)
        }
        if AGAINST in earned:
            gains[DIFFERENCE] = earned[MODEL] - earned[AGAINST]
        rows: list[SummaryRow] = [
            population.mean(gain).row("policy_value", term) for term, gain in gains.items()
        ]
        return Estimates.of(rows).against(effects.baseline)

"""Warnings, each with a code for programs to match. A message may be reworded, but never a code."""

from collections.abc import Callable
from typing import Any, Literal, Self

# docs/warnings.md explains each.
Code = Literal[
    "analysis_left_out",
    "analysis_on_core",
    "blank_in_summary",
    "columns_left_out",
    "covariate_jump",
    "covariates_change",
    "covariates_ignored",
    "density_jump",
    "doses_left_out",
    "drift",
    "earlier_trends",
    "effect_left_out",
    "evaluated_on_training_rows",
    "extrapolation",
    "failed_replications",
    "few_clusters",
    "group_left_out",
    "headline_changed",
    "heavy_censoring",
    "heavy_weight",
    "held_whole",
    "imbalance",
    "looks_like_panel",
    "missing_column",
    "monte_carlo_error",
    "new_blanks",
    "no_neighbours",
    "no_overlap",
    "no_std_error",
    "not_converged",
    "own_priority",
    "rows_dropped",
    "singular",
    "totals_left_out",
    "treated_left_out",
    "two_digit_years",
    "uneven_attrition",
    "unit_spelt_twice",
    "unseen_levels",
    "unsplit_trees",
    "weak_instrument",
    "wild_values",
]


class Caution(str):
    """The text of a warning."""

    code: Code

    def __new__(cls, code: Code, message: str) -> Self:
        caution = super().__new__(cls, message)
        caution.code = code
        return caution

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.code, str(self)

    def reworded(self, message: str) -> "Caution":
        return Caution(self.code, message)

    def only_if(self, applies: Any) -> "Caution | None":
        return self if applies else None


Warn = Callable[[Caution], None]

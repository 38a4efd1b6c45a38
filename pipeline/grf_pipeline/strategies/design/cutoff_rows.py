"""The rows that a cutoff's forest sees: those near it, weighted by the kernel.

Their outcome, treatment and side come less a line with a kink at the cutoff, so that only the jump
is left to explain.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.learners.base import Predictor
from grf_pipeline.learners.nuisances import NuisancesOn, fitted_at
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.context import Context
from grf_pipeline.strategies.design.cutoff import Bandwidths, kernel
from grf_pipeline.strategies.scores.jumps import Jump, Steps
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.partitions import Arrays, Partition, add_up
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.whole_table import AnyTable

ROLES = "outcome", "treatment", "instrument"  # the last is the side


def roles_at_cutoff(sample: Sample, moment: Any) -> dict[str, Columns]:
    """The side is the instrument, and also the treatment if there is no other."""
    return dict.fromkeys(("treatment", "instrument"), moment.side(sample)) | sample.roles


def design_columns(partition: Partition, moment: Any) -> Arrays:
    sample = partition.sample
    columns = {"weight": sample.weights, "distance": moment.distances(sample)}
    roles = roles_at_cutoff(sample, moment)
    return {"cutoff": columns | {role: roles[role].values[:, 0].copy() for role in ROLES}}


def _count_strays(partition: Partition) -> int:
    columns = partition.arrays["cutoff"]
    return int((columns["treatment"] != columns["instrument"]).sum())


def _kinked_terms(distances: Floats, reach: float) -> Floats:
    """Those of a line that may bend at the cutoff, but not jump."""
    return np.array([np.ones(len(distances)), distances / reach, (distances / reach).clip(0)])


@dataclass(frozen=True)
class _Lines:
    """Each column's kinked line within the `reach` of the kernel."""

    reach: float
    coefficients: dict[str, Floats]

    @classmethod
    def of(cls, columns: dict[str, Floats], weights: Floats, reach: float) -> "_Lines":
        near = np.flatnonzero(weights := weights * kernel(columns["distance"], reach))
        weighted = (terms := _kinked_terms(columns["distance"][near], reach)) * weights[near]
        loadings = np.einsum(
            "ab,bi->ai", np.linalg.inv(np.einsum("ai,bi->ab", weighted, terms)), weighted
        )
        names = (name for name in (*ROLES, "mean fit") if name in columns)
        return cls(
            reach, {name: np.einsum("ai,i->a", loadings, columns[name][near]) for name in names}
        )

    def residuals(self, columns: dict[str, Floats]) -> dict[str, Floats]:
        """0 out of reach. The outcome's is also less that of any fit on the covariates."""
        distances = columns["distance"]
        terms, near = _kinked_terms(distances, self.reach), abs(distances) < self.reach
        found = {
            name: near * (columns[name] - np.einsum("a,ai->i", line, terms))
            for name, line in self.coefficients.items()
        }
        found["outcome"] -= found.pop("mean fit", 0)
        return found


def _fit_sides(
    values: Floats, above: Flags, near: Sample, nuisances_on: NuisancesOn
) -> list[tuple[Predictor, float]]:
    """Each side's fit on the covariates, and its mean over the rows of both sides."""
    fits = []
    for side in (~above, above):
        nuisances = nuisances_on(replace(near, sample_weight=near.weights * side))
        fit = nuisances.fit(Columns(["outcome"], values[:, None]), "outcome")
        fitted = fitted_at(near, fit, nuisances.context)[:, 0]
        fits.append((fit, float(np.average(fitted, weights=near.weights))))
    return fits


def _with_side_fits(partition: Partition, fits: Carried) -> Arrays:
    columns, (sample, context) = partition.arrays["cutoff"], (partition.sample, partition.context)
    below, above = (fitted_at(sample, fit, context)[:, 0] - mean for fit, mean in fits.value)
    own = np.where(columns["distance"] < 0, below, above)
    return {"cutoff": columns | {"own fit": own, "mean fit": (below + above) / 2}}


def _rewritten_rows(partition: Partition, lines: _Lines, shift: float) -> Arrays:
    columns = partition.arrays["cutoff"]
    roles = lines.residuals(columns)
    roles["outcome"] += shift * roles["treatment"]
    weights = columns["weight"] * kernel(columns["distance"], lines.reach)
    return {role: own[:, None] for role, own in roles.items()} | {"sample_weight": weights}


def _wide_effect(jump: Jump, columns: dict[str, Floats], lines: _Lines) -> float:
    """That which the rows within the lines' reach would show the forest."""
    roles = lines.residuals(columns)
    lever = jump.weights * kernel(jump.distances, lines.reach) * roles["instrument"]
    return float((lever * roles["outcome"]).sum() / (lever * roles["treatment"]).sum())


class PooledRows(NamedTuple):
    """A table's rows, or their stand-ins in some `steps`."""

    steps: Steps
    jump: Jump
    columns: dict[str, Floats]
    in_core: dict[str, Floats]  # the same columns at the core's own rows

    @classmethod
    def of(cls, table: AnyTable, moment: Any, context: Context) -> "PooledRows":
        """The table has the `design_columns`."""
        in_core = design_columns(Partition({}, table.core), moment)["cutoff"]
        sharp = not table.total(context, _count_strays, add_up)
        steps = Steps.of(in_core["distance"][in_core["weight"] > 0], sharp)
        return cls(steps, *steps.pool(table, context), in_core)


def rewrite_rows(
    table: AnyTable,
    pooled: PooledRows,
    bandwidths: Bandwidths,
    nuisances_on: NuisancesOn,
    context: Context,
) -> tuple[list[Any], float]:
    """A layer with the new roles and weights; and the robust error of the effect that they show.

    The table has the `design_columns`.
    """
    (steps, jump, columns, in_core), core, reach = pooled, table.core, max(bandwidths)
    effect = jump.summary(bandwidths, "", "").estimate
    if core.confounders.varies:
        roles = _Lines.of(columns, jump.weights, reach).residuals(in_core)
        distances = in_core["distance"]
        near = replace(core, roles={}, sample_weight=core.weights * kernel(distances, reach))
        unexplained = roles["outcome"] - effect * roles["treatment"]
        fits = _fit_sides(unexplained, distances >= 0, near, nuisances_on)
        table = table.derive(context, _with_side_fits, Carried(fits))
        jump, columns = steps.pool(table, context)
        jump = replace(jump, outcome=jump.outcome - columns["own fit"])
        effect = jump.summary(bandwidths, "", "").estimate
    # The wide window shows how the effect varies. Its level is that of the narrow one.
    kinked = _Lines.of(columns, jump.weights, reach)
    shift = np.nan_to_num(effect - _wide_effect(jump, columns, kinked), posinf=0, neginf=0)
    return table.store(context, _rewritten_rows, kinked, shift), jump.robust_error(bandwidths)

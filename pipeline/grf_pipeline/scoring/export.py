"""Write a model for scoring only, and open one. docs/export-format.schema.json lays it down."""

import functools
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.model.schema import covariates_state, restore_covariates
from grf_pipeline.runtime import storage
from grf_pipeline.runtime.backend import lazy_property
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.scoring.allocation import GainCurve
from grf_pipeline.scoring.compact import CompactModel, why_not_compact
from grf_pipeline.scoring.flat_trees import Precision
from grf_pipeline.scoring.scorer import Facts, Scorer, WholeScorer, compact_estimates
from grf_pipeline.scoring.shapley import Explainer
from grf_pipeline.solvers.base import Solution
from grf_pipeline.tables.covariates import Covariates

EXPORT = "export"  # its key in model.json, and the kind of its folder
PRECISIONS = Precision(2048, 2**8 - 1), Precision(2**16, 2**16 - 1), Precision(2**32, 2**32 - 1)
MOST_ERROR = 0.001  # of the estimates' variance
TRIED_ROWS, ROWS_PER_TASK = 10_000, 2048


def _solve(points: Floats, compact: CompactModel) -> Solution:
    return compact.solve(points)


def _solve_in_tasks(compact: CompactModel, points: Floats, context: Context) -> Solution:
    if len(points) <= ROWS_PER_TASK:
        return compact.solve(points)
    blocks = np.split(points, range(ROWS_PER_TASK, len(points), ROWS_PER_TASK))
    return Solution.concatenate(list(context.map(_solve, blocks, compact, label="Estimating")))


def _without_rows(covariates: Covariates) -> Covariates:
    """Reading new rows needs each column's range, and whether it had blanks."""
    ends = [levels[[0, -1]] if len(levels) else levels for levels in covariates.levels]
    return replace(covariates, ranks=covariates.is_complete[:, None].astype(np.uint8), levels=ends)


def _rounded(scorer: WholeScorer, compact: CompactModel) -> tuple[State, float]:
    """The smallest state that is close enough; and its squared error, over the variance."""
    points = scorer.covariates.values(scorer.model.sample.spaced_rows(TRIED_ROWS))
    context = scorer.context.silent()
    exact = _solve_in_tasks(compact, points, context).estimate
    solved = np.isfinite(exact).all(axis=1)
    points, exact = points[solved], exact[solved]
    if not len(points):
        raise InputError("This model has no estimates, so there is nothing to export.")
    variances = exact.var(axis=0) + 1e-18 * (exact**2).mean(axis=0) + 1e-300

    def error_of(other: CompactModel) -> float:
        gaps = _solve_in_tasks(other, points, context).estimate - exact
        return float(np.max((gaps**2).mean(axis=0) / variances))

    smaller = (own for own in compact.with_fewer_trees() if error_of(own) <= MOST_ERROR / 2)
    compact = next(smaller)
    for precision in PRECISIONS:
        state = compact.state(precision)
        if (error := error_of(CompactModel.restore(scorer.covariates, state))) <= MOST_ERROR:
            break
    return state, error


def require_exportable(scorer: Scorer) -> WholeScorer:
    if not isinstance(scorer, WholeScorer):
        raise InputError("This model is an export already. Copy its folder.")
    if reason := why_not_compact(scorer.model):
        raise InputError(f"This model cannot be exported, because {reason}. Score with it whole.")
    return scorer


def write_export(scorer: Scorer, folder: Path) -> float:
    """Gives the share of the estimates' variance that its approximations add."""
    scorer = require_exportable(scorer)
    compact = scorer.explainer.compact
    assert compact
    (rounded, error), curves = _rounded(scorer, compact), None
    with suppress(InputError):  # the scores identify no gain
        curves = [curve.state() for curve in scorer.gain_curves] if scorer.facts.actions else None
    state = {
        "facts": asdict(scorer.facts),
        "covariates": covariates_state(_without_rows(scorer.covariates)),
        "model": rounded,
        "error": error,
        "references": scorer.explainer.references,
        "profile": scorer.profile,
        "gain_curves": curves,
    }
    storage.write_state(folder, {EXPORT: state})
    return error


class ExportScorer(Scorer):
    def __init__(self, state: State, context: Context) -> None:
        self._state, self.context = state, context
        self.covariates = restore_covariates(state["covariates"])
        self._compact = CompactModel.restore(self.covariates, state["model"])

    @lazy_property
    def facts(self) -> Facts:
        return Facts(**self._state["facts"])

    def points(self, X: Any) -> Floats:
        if X is None:
            raise InputError("An export has no training rows. Pass the rows to score.")
        return self.covariates.match(X, self.context.warn)

    def solve(self, points: Floats, context: Context, errors: bool = False) -> Solution:
        return _solve_in_tasks(self._compact, points, context)

    def warn_of_errors(self) -> None:
        message = "An export gives no standard errors or intervals. The full model does."
        self.context.warn(Caution("no_std_error", message))

    @property
    def profile(self) -> State:
        return self._state["profile"]

    @property
    def gain_curves(self) -> list[GainCurve]:
        if not self._state["gain_curves"]:
            raise InputError("The training data could not show what the estimates are worth.")
        return [GainCurve(**curve) for curve in self._state["gain_curves"]]

    @lazy_property
    def explainer(self) -> Explainer:
        estimate = functools.partial(compact_estimates, self._compact)
        return Explainer(estimate, self._compact, np.array(self._state["references"]))

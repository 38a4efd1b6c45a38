"""Smooth non-linear moments, solved from α by damped Gauss–Newton."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from grf_kernels.alpha.assembly import Sparse
from grf_kernels.arrays import Floats
from grf_kernels.moments import smooth
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import Callbacks, Equations, Solution, Splitting, Status
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods

CALIBRATION_ROUNDS = 3
MOST_HALVINGS = 20
STEP = 1e-5  # of a finite difference, in a parameter's own scale
# In the order of the kernel's own codes.
_STATUSES = Status.OK, Status.NO_NEIGHBOURS, Status.SINGULAR, Status.NOT_CONVERGED


@dataclass(frozen=True)
class Score:
    """ψ as the solver sees it (see grf_kernels.moments.smooth)."""

    load: Callable[[], Callable[..., None]]  # called wherever the compiled function is needed
    values: Floats  # (n, columns)
    start: Floats  # (parameters)
    equations: int
    analytic: bool
    constants: tuple[float, ...] = ()
    balanced: tuple[int, ...] = ()
    kinked: bool = False  # whether the last constant scales a smoothing bandwidth


def _callbacks(load: Callable[[], Callable[..., None]], exact: bool) -> Callbacks:
    if exact:
        return Callbacks(smooth.relabel_smooth, smooth.exact_smooth, load())
    return Callbacks(smooth.relabel_smooth, score=load())


class SmoothEquations(Equations):
    """Reports readout·θ + offset. Splits target the parameters listed in `targets`.

    The whole-sample solution starts every local solve, and its spread sets the tolerances, the
    finite-difference steps and the weight matrix. So none of them depends on units.
    """

    def __init__(
        self,
        score: Score,
        weights: Floats,
        parameters: list[str],
        readout: tuple[Floats, Floats],
        targets: list[int],
    ) -> None:
        self.score, self.weights, self.parameters = score, weights, parameters
        self.readout, self.offset = readout
        self.start, self.scale = score.start, np.ones(len(score.start))
        self.whitening = self._whiten()
        for _ in range(CALIBRATION_ROUNDS):
            self.start, influence = self._solve_everyone()
            self.scale = np.sqrt(np.mean(influence**2, axis=1))
            self.scale = np.maximum(self.scale, 1e-6 * np.abs(self.start))
            self.scale[self.scale == 0] = 1.0
            self.whitening = self._whiten()
        self._targets = (np.eye(len(self.start)) / self.scale)[targets]

    def fingerprint(self) -> Floats:
        return np.append(self.start / self.scale, np.log(self.scale))

    def _theta(self) -> Floats:
        return np.append(self.start, self.score.constants)

    def _whiten(self) -> Floats:
        """Ω^(−1/2) for the second moment Ω of ψ over the whole sample."""
        rows = np.arange(len(self.weights), dtype=np.uint32)
        psi, shares = np.zeros((self.score.equations, len(rows))), self.weights / len(rows)
        self.score.load()(self._theta(), self.score.values, rows, shares, psi, np.zeros((0, 0)))
        if not (finite := np.isfinite(psi).all(axis=0)).all():
            raise InputError(
                f"The moment raises an error or is not finite for {np.sum(~finite):,} row(s) at "
                f"θ = {self.start.tolist()}. Check its formula, or give other start values."
            )
        second = np.einsum("ai,bi,i->ab", psi, psi, shares)
        units = np.sqrt(np.where(np.diag(second) > 0, np.diag(second), 1.0))
        correlation = second / np.outer(units, units)
        np.fill_diagonal(correlation, 1 + 1e-10)  # repeated equations must not break it
        return np.linalg.inv(np.linalg.cholesky(correlation)) / units

    def _solve_everyone(self) -> tuple[Floats, Floats]:
        """The whole-sample solution, and each row's influence on it."""
        n = len(self.weights)
        alpha = Sparse(np.array([0, n]), np.arange(n, dtype=np.uint32), np.full(n, 1 / n))
        result = self._run(alpha, np.eye(len(self.start)), errors=True)
        if result.status[0] == smooth.SINGULAR:
            raise InputError(
                "The moment's Jacobian is singular on the whole sample. Drop collinear columns; "
                "a moment of your own must be smooth in every parameter at its start values."
            )
        if result.status[0] != smooth.SOLVED:
            raise InputError(
                "The moment equations did not converge on the whole sample. They may have no "
                "solution, as when a regressor predicts the outcome perfectly; a moment of your "
                "own may need other start values."
            )
        return result.estimate[0], result.influence

    def _settings(self, readout: Floats) -> tuple[Floats, tuple[int, int]]:
        """The packed settings, and the scratch that they need."""
        theta, equations = self._theta(), self.score.equations
        width = max(smooth.LEAST_WIDTH, len(theta), equations)
        sizes = smooth.Sizes(width, len(self.start), equations, len(readout), self.score.analytic)
        parts = [np.array(sizes), theta, self.scale, *self.whitening, *readout]
        packed = np.concatenate([np.pad(part, (0, width - len(part))) for part in parts])
        return packed, smooth.work_size(sizes)

    def _run(self, alpha: Sparse, readout: Floats, errors: bool) -> smooth.Results:
        settings, (fixed, per_row) = self._settings(readout)
        work = np.zeros(fixed + per_row * np.diff(alpha.starts).max(initial=0))
        data = smooth.Data(self.score.values, self.weights, settings, work)
        queries = len(alpha.starts) - 1
        out = smooth.Results(
            np.zeros(queries, np.uint8),
            np.full((queries, len(readout)), np.nan),
            np.zeros((len(readout) * errors, len(alpha.rows))),
        )
        smooth.solve_smooth(self.score.load(), data, alpha, out)
        return out

    def splitting(self, exact: bool) -> Splitting:
        settings, (fixed, per_row) = self._settings(self._targets)
        work = fixed, per_row + smooth.copy_size(self.score.values.shape[1])
        callbacks = functools.partial(_callbacks, self.score.load, exact)
        outputs, balanced = len(self._targets), self.score.balanced
        return Splitting(callbacks, self.score.values, outputs, settings, work, balanced)

    def pilot(self) -> tuple[Floats, Floats]:
        """The pseudo-outcomes of the whole sample: θ(x) ≈ θ + E[ρ | x]."""
        influence = self._targets @ self._solve_everyone()[1]
        pseudo = np.zeros_like(influence)
        np.divide(influence, self.weights, out=pseudo, where=self.weights > 0)
        return pseudo.T, np.empty((len(self.weights), 0))

    def _sharpen(self, alpha: Sparse) -> Floats:
        """Halve the smoothing while the solve converges. Standard errors keep the smooth slope."""
        sharper = copy.copy(self)
        for halvings in range(1, MOST_HALVINGS):
            constants = (*self.score.constants[:-1], 0.5**halvings)
            sharper.score = replace(self.score, constants=constants)
            result = sharper._run(alpha, np.eye(len(self.start)), errors=False)
            if result.status[0] != smooth.SOLVED:
                break
            sharper.start = result.estimate[0]
        return self.readout @ sharper.start

    def solve(self, local: Neighbourhoods, errors: bool) -> Solution:
        result = self._run(local.sparse, self.readout, errors)
        solution = Solution(
            result.estimate + self.offset, np.array(_STATUSES, np.uint8)[result.status]
        )
        if self.score.kinked and local.whole_sample:
            solution.estimate[:] = self._sharpen(local.sparse) + self.offset
        if errors:
            spread = np.sqrt(local.variance(result.influence, fitted=len(self.start)))
            solution.std_error = np.where(np.isnan(result.estimate), np.nan, spread)
        return solution

    def unabridged(self) -> "SmoothEquations":
        """The same equations, reporting all of θ as ψ takes it."""
        whole = copy.copy(self)
        whole.readout, whole.offset = np.eye(len(self.start)), np.zeros(len(self.start))
        whole.parameters = list(map(str, range(len(self.start))))
        return whole

    def by_row(self, thetas: Floats) -> tuple[Floats, Floats]:
        """Each row's whitened ψ at its own θ, and its slopes in θ/scale: (n, equations, θ)."""
        count, score, values = len(self.start), self.score.load(), self.score.values
        shifts = STEP * self.scale * np.vstack([np.zeros(count), np.eye(count), -np.eye(count)])
        rows = np.flatnonzero(np.isfinite(thetas).all(axis=1)).astype(np.uint32)
        points = np.tile(self._theta(), (len(rows), 1))
        psi = np.full((len(thetas), len(shifts), self.score.equations), np.nan)
        for number, shift in enumerate(shifts):
            points[:, :count] = thetas[rows] + shift
            found = np.full((len(rows), self.score.equations, 1), np.nan)
            smooth.score_rows(score, points, values, rows, np.ones(1), found)
            psi[rows, number] = found[..., 0] @ self.whitening.T
        slopes = (psi[:, 1 : 1 + count] - psi[:, 1 + count :]) / (2 * STEP)
        return psi[:, 0], slopes.transpose(0, 2, 1)

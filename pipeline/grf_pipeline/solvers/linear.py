"""The linear moment ψ = (1, z)(y − θ₀ − θ′w), solved from local means of products."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_kernels.moments import linear, scalar
from grf_pipeline.solvers.base import Callbacks, Equations, Solution, Splitting, Status, standardise
from grf_pipeline.solvers.local_fit import LocalFit, LocalMoments, form
from grf_pipeline.solvers.neighbourhoods import Influence, Neighbourhoods, Products

WeightMatrix = Literal["efficient", "2sls", "identity"]
Parameter = tuple[Floats, Callable[[], Influence]]  # its estimates, and what makes its influence
WEAK_FIRST_STAGE = 10.0  # Staiger and Stock's rule of thumb


@dataclass(frozen=True)
class Variables:
    """Columns (n, k), and their nuisance fits if they were centred."""

    values: Floats
    fitted: Floats | None = None

    def columns(self, centred: bool) -> Floats:
        return self.values - self.fitted if centred and self.fitted is not None else self.values


class _Layout:
    """Collects standardised columns after a leading constant."""

    def __init__(self, rows: int) -> None:
        self._parts = [(np.ones((rows, 1)), np.zeros(1), np.ones(1))]
        self.given: list[Variables] = []
        self.sources: list[tuple[int, bool]] = []  # of each part: which was given; is it centred

    def _append(self, centred: bool) -> Counts:
        start, variables = sum(len(means) for _, means, _ in self._parts), self.given[-1]
        self._parts.append(standardise(variables.columns(centred)))
        self.sources.append((len(self.given) - 1, centred))
        return np.arange(start, start + variables.values.shape[1])

    def add(self, variables: Variables, keep_raw: bool) -> tuple[Counts, Counts]:
        """The positions of the centred columns and of the raw ones, which may be the same."""
        self.given.append(variables)
        # The local intercept absorbs a constant nuisance.
        if variables.fitted is None or not np.ptp(variables.fitted, axis=0).any():
            return (raw := self._append(centred=False)), raw
        centred = self._append(centred=True)
        return centred, self._append(centred=False) if keep_raw else centred

    def finish(self) -> tuple[Floats, ...]:
        """The columns, their means and their scales."""
        return tuple(np.hstack(parts) for parts in zip(*self._parts, strict=True))


def _callbacks(single: bool, exact: bool) -> Callbacks:
    if exact:
        return Callbacks(linear.relabel_linear, linear.exact_linear)
    return Callbacks(scalar.relabel_effect if single else linear.relabel_linear)


class LinearEquations(Equations):
    """Parameters are listed by outcome: the intercept if wanted, then `reported` coefficients.

    Splits target the first `targets` regressors. With `instruments`, those are endogenous, and
    the other regressors instrument themselves. Whoever builds this sets `parameters`.
    """

    # What a solve from given sums needs, by its key in `state`.
    _stored: ClassVar[dict[str, str]] = {
        key: key
        for key in (
            *("y", "w", "z", "raw_y", "raw_w", "raw_z", "shift", "scale"),
            *("targets", "reported", "intercept"),
        )
    }

    def __init__(
        self,
        outcomes: Variables,
        regressors: Variables,
        weights: Floats,
        *,
        instruments: Variables | None = None,
        targets: int | None = None,
        reported: int | None = None,
        intercept: bool = False,
        weight_matrix: WeightMatrix = "efficient",
    ) -> None:
        layout = _Layout(len(weights))
        self.y, self.raw_y = layout.add(outcomes, keep_raw=intercept)
        self.w, self.raw_w = self.z, self.raw_z = layout.add(regressors, keep_raw=True)
        self.targets = len(self.w) if targets is None else targets
        self.reported = self.targets if reported is None else reported
        self.instrumented = self.diagnoses = instruments is not None
        if instruments is not None:
            centred, raw = layout.add(instruments, keep_raw=True)
            self.z = np.append(centred, self.w[self.targets :])
            self.raw_z = np.append(raw, self.raw_w[self.targets :])
        self.intercept, self.weight_matrix = intercept, weight_matrix
        columns, self.shift, self.scale = layout.finish()
        self._given, self._sources = layout.given, layout.sources
        squares = ((raw, raw) for raw in (self.w, self.raw_w, self.raw_z))
        cross = self.z, [*self.y, *self.w, *self.z]
        self.products = Products.of(columns, weights, cross, *squares)
        # Extra instruments need the moments' covariance, and so α itself.
        self.sufficient = self.products if len(self.z) == len(self.w) else None

    def state(self) -> dict[str, Any]:
        """Without the rows."""
        stored = {key: getattr(self, name) for key, name in self._stored.items()}
        return stored | {"pairs": self.products.pairs}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self:
        """Equations that can only be solved from given sums, without standard errors."""
        equations, no_rows = cls.__new__(cls), np.empty((0, len(state["scale"])))
        vars(equations).update({name: state[key] for key, name in cls._stored.items()})
        equations.products = Products(no_rows, no_rows[:, 0], state["pairs"])
        return equations

    def columns_of(self, other: "LinearEquations") -> Floats:
        """The columns of the same equations on `other` rows, laid out and scaled as these are."""
        parts = [other._given[which].columns(centred) for which, centred in self._sources]
        return (np.hstack([np.ones((len(parts[0]), 1)), *parts]) - self.shift) / self.scale

    def splitting(self, exact: bool) -> Splitting:
        chosen = np.concatenate([self.y, self.w, self.z if self.instrumented else []]).astype(int)
        first_z, excluded = len(chosen) - len(self.z), len(self.z) - len(self.w) + self.targets
        return Splitting(
            functools.partial(_callbacks, len(self.y) == len(self.z) == 1, exact),
            np.ascontiguousarray(self.products.columns[:, chosen]),
            outputs=len(self.y) * self.targets,
            settings=np.array([len(self.y), len(self.w), self.targets], float),
            work=linear.work_size(len(chosen)),
            balanced=tuple(range(first_z, first_z + excluded)),
        )

    def working_width(self) -> tuple[int, int]:
        return len(self.products.pairs), 1

    def pilot(self) -> tuple[Floats, Floats]:
        """The reduced form: unlike the structural residual, its error is a fair loss."""
        return self.products.columns[:, self.y], self.products.columns[:, self.z]

    def anchor(self, local: Neighbourhoods) -> Floats | float:
        """The regressors' values at which the intercept is read."""
        return 0.0

    def solve(self, local: Neighbourhoods, errors: bool) -> Solution:
        return self.solve_from(LocalMoments(local, self.products), errors)

    def solve_from(self, moments: LocalMoments, errors: bool) -> Solution:
        fit = LocalFit(moments, self.y, self.w, self.z)
        # Centring can lend a column variation that the data lack here, as where nobody is treated.
        for raw in {tuple(self.raw_w), tuple(self.raw_z)} - {tuple(self.z)}:
            fit.solved &= moments.independent(np.array(raw))
        diagnostics = self._reweigh(fit) if len(self.z) > len(self.w) else {}
        estimates, variances = [], []
        for outcome in range(len(self.y)):
            parameters = self._parameters(fit, outcome)
            estimates += [estimate for estimate, _ in parameters]
            if errors:
                influences, fitted = [influence() for _, influence in parameters], len(self.w) + 1
                variances += moments.local.linear_variances(moments.products, influences, fitted)
        status = np.where(moments.mass > 0, Status.SINGULAR.value, Status.NO_NEIGHBOURS.value)
        status[fit.solved] = Status.OK
        if errors and self.instrumented:
            strength = np.min([fit.first_stage(k) for k in range(self.targets)], axis=0)
            diagnostics = {"first_stage_f": strength} | diagnostics
            status[fit.solved & (strength < WEAK_FIRST_STAGE)] = Status.WEAK_INSTRUMENT
        blank = np.where(fit.solved, 1.0, np.nan)
        return Solution(
            np.column_stack(estimates) * blank[:, None],
            status.astype(np.uint8),
            np.sqrt(np.column_stack(variances)) * blank[:, None] if errors else None,
            diagnostics={name: values * blank for name, values in diagnostics.items()},
        )

    def _reweigh(self, fit: LocalFit) -> dict[str, Floats]:
        """Apply the chosen weight matrix. Hansen's J always uses the efficient one."""
        two_stage = fit.projection
        diagnostics, usable = fit.weigh_efficiently()
        if self.weight_matrix == "efficient":
            fit.solved &= usable
        elif self.weight_matrix == "2sls":
            fit.project(two_stage)
        else:  # the identity, on the moments in the user's own units
            root = np.tile(np.diag([1.0, *self.scale[self.z]]), (len(fit.solved), 1, 1))
            root[:, 1:, 0] = self._level(fit, self.z)
            fit.weigh(root)
        return diagnostics

    def _level(self, fit: LocalFit, columns: Counts) -> Floats:
        """Local means in the user's units."""
        return self.shift[columns] + self.scale[columns] * fit.moments.means(columns)

    def _parameters(self, fit: LocalFit, outcome: int) -> list[Parameter]:
        """One outcome's, in the user's units."""
        unit = self.scale[self.y[outcome]] / self.scale[self.w]
        slopes = fit.theta[:, 1:, outcome] * unit
        listed: list[Parameter] = [
            (
                slopes[:, k],
                functools.partial(fit.influence, outcome, fit.projection[:, k + 1] * unit[k]),
            )
            for k in range(self.reported)
        ]
        return [self._intercept(fit, outcome, slopes, unit), *listed] if self.intercept else listed

    def _intercept(self, fit: LocalFit, outcome: int, slopes: Floats, unit: Floats) -> Parameter:
        """E[Y | x] − θ′(E[W | x] − anchor), from the raw columns even if θ is from centred ones."""
        y, raw_y = self.y[[outcome]], self.raw_y[[outcome]]
        distance = self._level(fit, self.raw_w) - self.anchor(fit.moments.local)
        excess = self.scale[y] * (fit.theta[:, :1, outcome] - fit.moments.means(y))
        estimate = (self._level(fit, raw_y) + excess)[:, 0] - (slopes * distance).sum(axis=1)
        mix = np.column_stack([np.full(len(slopes), self.scale[y[0]]), -distance * unit])
        influence = fit.influence(outcome, (mix[:, :, None] * fit.projection).sum(axis=1))
        if raw_y != y or not np.array_equal(self.raw_w, self.w):
            ones = np.ones((len(slopes), 1))
            columns = np.concatenate([raw_y, self.raw_w, y, self.w])
            difference = np.hstack([ones, -slopes, -ones, slopes]) * self.scale[columns]
            constant = form([0], ones / fit.moments.mass[:, None])
            influence.append((constant, fit.moments.centred(columns, difference)))
        return estimate, lambda: influence

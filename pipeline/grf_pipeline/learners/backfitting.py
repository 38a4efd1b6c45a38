"""Fit a sum of smooth terms to a `ScalarMoment`, leaving out those that the data do not support."""

from dataclasses import dataclass

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.learn import backfit
from grf_kernels.learn.backfit import Basis, Fit, Terms
from grf_pipeline.learners.scalar_moment import ScalarMoment, total
from grf_pipeline.tables.covariates import task_spans

LEVELS = np.array([0.002, 0.02, *np.linspace(0.07, 0.93, 12), 0.98, 0.998])  # of the knots
KNOTS = len(LEVELS)
SIZE = KNOTS + 1
STRENGTHS = 3.0 * 5.0 ** np.arange(8)  # a term's variance, over that of one coefficient's estimate
SHAPES = 3
PRIOR_TERMS = 3.0  # how many terms' worth of weight the first guess at the prior has
SWEEPS = 8


class Diverged(ArithmeticError):
    """The trend cannot be fitted."""


def choose_knots(inputs: Floats) -> Floats:
    """(terms, KNOTS), for `inputs` (terms, rows). A term without values gets zeros."""
    knots = np.zeros((len(inputs), KNOTS))
    for term, values in enumerate(inputs):
        if len(seen := np.sort(values[np.isfinite(values)])):
            distinct = np.unique(seen[(LEVELS * len(seen)).astype(int)])
            knots[term] = np.pad(distinct, (0, KNOTS - len(distinct)), "edge")
    return knots


def make_basis(inputs: Floats, knots: Floats) -> Basis:
    """`inputs` is (terms, rows)."""
    basis = Basis(np.empty(inputs.shape, np.uint8), np.empty(inputs.shape, np.float32))
    for values, *rest in zip(np.ascontiguousarray(inputs), knots, *basis, strict=True):
        backfit.locate(values, *rest)
    return basis


def evaluate(basis: Basis, values: Floats) -> Floats:
    out = np.zeros(basis.cells.shape[1])
    backfit.add_terms(basis, np.ascontiguousarray(values), out)
    return out


def _standardised(knots: Floats, mass: Floats) -> Floats:
    """The knots in standard deviations of the input, with 0 for the blank."""
    seen = mass[:, :-1] / np.maximum(mass[:, :-1].sum(axis=1, keepdims=True), 1e-300)
    span = np.ptp(knots, axis=1, keepdims=True)
    centred = (knots - knots[:, :1]) / np.where(span > 0, span, 1)
    centred = centred - (seen * centred).sum(axis=1, keepdims=True)
    spread = np.sqrt((seen * centred**2).sum(axis=1, keepdims=True))
    return np.pad(centred / np.where(spread > 0, spread, 1), ((0, 0), (0, 1)))


def _noise_along(basis: Basis, values: Floats, scalar: ScalarMoment, scores: Floats) -> Floats:
    """The scores' noise in the direction of each term, were it to have these `values`."""
    noise = np.empty(len(values))
    for start, end in task_spans(*basis.cells.shape):
        directions = np.empty((end - start, len(scores)))
        part = Basis(basis.cells[start:end], basis.shares[start:end])
        backfit.read_terms(part, values[start:end], directions)
        noise[start:end] = scalar.noise(scores, directions)
    exact_fit = max(1e-20 * total(scalar.weights, scalar.y, scalar.y) / len(scores), 1e-100)
    return noise.clip(exact_fit)


def _shapes(x: Floats, mass: Floats) -> Floats:
    """Prior covariances (T, SHAPES, K, K): a straight line, a gentle curve and a rough one."""
    rank = np.cumsum(mass, axis=1) - mass / 2
    straight = x[:, :, None] * x[:, None, :]
    gentle = straight + 3 * np.exp(-((x[:, :, None] - x[:, None, :]) ** 2) / 4)
    first, second = rank[:, :, None], rank[:, None, :]
    rough = np.exp(-((first - second) ** 2) / 0.05) + 2 * np.minimum(first, second)
    shapes = np.stack([straight, gentle, rough], axis=1)
    shapes[:, :, -1, :] = shapes[:, :, :, -1] = 0
    shapes[:, 1:, -1, -1] = 1
    return shapes


def _diagonalise(shapes: Floats, precision: Floats) -> tuple[Floats, Floats]:
    """Each shape's axes (T, S, K, K), and the data's precision over each prior's along them.

    One eigendecomposition for each shape serves all its strengths.
    """
    jitter = 1e-13 * np.einsum("tsaa->ts", shapes) + 1e-300  # shapes are singular
    root = np.linalg.cholesky(shapes + jitter[:, :, None, None] * np.eye(SIZE))
    gains, turn = np.linalg.eigh(root.mT @ precision[:, None] @ root)
    return turn.mT @ root.mT, gains.clip(0)[:, :, None] * STRENGTHS[:, None]


@dataclass
class Group:
    """Terms that share a prior, which is learnt from them all."""

    basis: Basis
    terms: Terms
    fit: Fit
    occam: Floats
    guess: Floats  # (M): the prior over priors, before the data

    @classmethod
    def of(
        cls,
        basis: Basis,
        knots: Floats,
        scalar: ScalarMoment,
        scores: Floats,
        expected: float,
        curved: bool = False,
    ) -> "Group":
        """About `expected` terms are present. `curved` ones have no straight part."""
        count, curvature = len(knots), scalar.curvature
        gram = np.zeros((count, SIZE, SIZE))
        backfit.add_grams(basis, curvature, gram)
        gram += np.triu(gram, 1).mT
        whole = curvature.sum()
        mass = gram.sum(axis=2) / whole
        gram -= whole * mass[:, :, None] * mass[:, None, :]
        x = _standardised(knots, mass)
        noise = _noise_along(basis, x, scalar, scores)
        project = np.eye(SIZE) - mass[:, None, :]
        if curved:
            pull = np.einsum("tab,tb->ta", gram, x)
            length = np.maximum((pull * x).sum(axis=1), 1e-300)
            project = project - x[:, :, None] * (pull / length[:, None])[:, None, :]
        shapes = project[:, None] @ _shapes(x, mass) @ project[:, None].mT
        sizes = np.einsum("tab,tsab->ts", gram, shapes)
        shapes *= (noise[:, None] / np.where(sizes > 1e-9 * whole, sizes, np.inf))[:, :, None, None]
        axes, gains = _diagonalise(shapes, gram / noise[:, None, None])
        occam = np.log1p(gains).sum(axis=3).reshape(count, SHAPES * len(STRENGTHS)) / 2
        occam = np.pad(occam, ((0, 0), (1, 0)))
        present = min(expected / max(count, 1), 0.5)
        strength = np.tile(STRENGTHS**-0.25, SHAPES)
        guess = np.append(1 - present, present * strength / strength.sum())
        variances = STRENGTHS[:, None] / (1 + gains)
        terms = Terms(gram, mass, axes, variances, np.log(guess) - occam, noise)
        fit = Fit(np.zeros((count, SIZE)), np.zeros((count, SIZE)), np.zeros(occam.shape))
        return cls(basis, terms, fit, occam, guess)

    def sweep(self, scores: Floats, slopes: Floats) -> None:
        scratch = np.empty((SHAPES + 1, SIZE))
        backfit.sweep(self.basis, self.terms, (scores, slopes), self.fit, scratch)
        # Each term's prior learns from the others only, so that noise cannot vouch for itself.
        others = self.fit.weights.sum(axis=0) - self.fit.weights
        count = len(others)
        absent = (others[:, 0] + count * self.guess[0]) / (2 * count - 1)
        kinds = others[:, 1:] + PRIOR_TERMS * self.guess[1:] / self.guess[1:].sum()
        kinds *= ((1 - absent) / kinds.sum(axis=1))[:, None]
        self.terms.log_odds[:] = np.log(np.column_stack([absent, kinds])) - self.occam

    def posterior(self) -> Floats:
        """Each coefficient's mean and variance, (2, T, K)."""
        axes, variances, values = self.terms.axes, self.terms.variances, self.fit.values
        means = variances * (axes @ self.fit.evidence[:, None, :, None]).mT @ axes
        spread = variances @ axes**2 + (means - values[:, None, None]) ** 2
        absent, present = np.split(self.fit.weights, [1], axis=1)
        mixed = np.einsum("tsr,tsra->ta", present.reshape(spread.shape[:3]), spread)
        return np.array([values, absent * values**2 + mixed])

    @property
    def presence(self) -> Floats:
        return 1 - self.fit.weights[:, 0]

    @property
    def sizes(self) -> Floats:
        """Each term's variance over the rows, in units of one coefficient's."""
        values = self.fit.values
        return np.einsum("ta,tab,tb->t", values, self.terms.gram, values) / self.terms.noise


def fit_groups(groups: list[Group], scalar: ScalarMoment, scores: Floats) -> None:
    """Sweep, keeping `scores` current.

    An instrument far from the true first stage makes the sweeps overshoot.
    """
    slopes, start = scalar.slopes, total(scores, scores)
    for _ in range(SWEEPS):
        for group in groups:
            group.sweep(scores, slopes)
        scores -= slopes * (scores.sum() / slopes.sum())
        if not total(scores, scores) <= 4 * start:
            raise Diverged

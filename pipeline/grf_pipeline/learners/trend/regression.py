"""A moment as a regression with varying coefficients: y = Σ basis × part(x) + noise.

A mean has one part. An effect has a part for the outcome's own level, which also reads the
controls, and a part for each dose. Arms share one part, and each adds one of its own, so that they
borrow strength from each other.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from grf_kernels.arrays import Counts, Floats, Indices
from grf_pipeline.learners.linear_moment import LinearMoment, multiplying_columns, multiplying_role
from grf_pipeline.moments.base import Moment
from grf_pipeline.tables.sample import Sample

Form = Literal["mean", "doses", "arms", "instrument"]


class Kind(NamedTuple):
    """A part's priors."""

    trees: int
    usual_scale: float  # of their sum, in standard deviations of the outcome
    thrift: float  # past 1, the trees stay switched off unless the data call for them
    root_splits: float  # the first guess at the share of trees that split at all
    sparsity: float  # what each term adds to the odds against a curve


LEVEL = Kind(trees=60, usual_scale=1.0, thrift=0.0, root_splits=0.8, sparsity=0.0)
EFFECT = Kind(trees=30, usual_scale=0.5, thrift=2.3, root_splits=0.3, sparsity=1.0)
ARM = Kind(trees=20, usual_scale=0.3, thrift=2.3, root_splits=0.2, sparsity=2.0)
CENTRED_LEVEL = LEVEL._replace(trees=4)  # on many rows, the centring leaves it little to do
LEAST_BASIS = 1e-3  # a residual is divided by its basis, in single precision


@dataclass(frozen=True)
class Regression:
    outcomes: Floats  # (n, outcomes)
    bases: Floats  # (parts, n)
    expected: Floats  # (parts, n): E[basis | x]
    kinds: list[Kind]
    readout: Floats  # (coefficients, parts)
    pilot: Floats  # (n, outcomes): first residuals, which show how clusters raise the noise
    weights: Floats
    leverage: Floats  # (n): how much each row counts in the level
    cluster: Indices | None

    @property
    def is_mean(self) -> bool:
        return len(self.bases) == 1

    @property
    def first_stored(self) -> int:
        """The parts from this one on make up the coefficients."""
        return int(not self.is_mean)

    def take(self, rows: Counts) -> "Regression":
        by_row = {
            key: getattr(self, key)[rows] for key in ("outcomes", "pilot", "weights", "leverage")
        }
        bases, expected = self.bases.take(rows, axis=1), self.expected.take(rows, axis=1)
        cluster = None if self.cluster is None else self.cluster[rows]
        return replace(self, bases=bases, expected=expected, cluster=cluster, **by_row)


def _of_doses(doses: Floats, reported: int) -> tuple[Floats, list[Kind], Floats]:
    """How to make the bases of (1, doses), their kinds, and the readout of the first doses."""
    scales = 2 * doses.std(axis=0)  # as of an even split into two arms
    mixing = np.diag(1 / np.append(1.0, np.where(scales > 0, scales, 1.0)))
    return mixing, [LEVEL] + [EFFECT] * len(scales), mixing[1 : 1 + reported]


def _of_arms(shares: Floats, centred: bool) -> tuple[Floats, list[Kind], Floats]:
    """The same for the arms but the baseline, whose indicators come less their `shares`."""
    arms = len(shares)
    level, shared = np.eye(1, 1 + arms), np.append(0.0, np.ones(arms))
    baseline = np.append((not centred) - shares.sum(), -np.ones(arms))
    mixing = np.vstack([level, shared, baseline, np.column_stack([shares, np.eye(arms)])])
    return mixing, [LEVEL, EFFECT] + [ARM] * (1 + arms), mixing[:, 1:].T


def form_of(sample: Sample) -> Form:
    if not (role := multiplying_role(sample)):
        return "mean"
    if "instrument" in sample.roles:
        return "instrument"
    return "arms" if sample.is_discrete(role) else "doses"


def uncentred(sample: Sample, moment: Moment) -> tuple[Floats, Floats] | None:
    """The outcomes and the columns that multiply the coefficients, as they were given."""
    if not (role := multiplying_role(sample)):
        return None
    columns = sample.roles[role].values[:, multiplying_columns(sample, moment, role)]
    return sample.roles["outcome"].values, columns


def as_regression(
    linear: LinearMoment, form: Form, given: tuple[Floats, Floats] | None = None, lean: bool = False
) -> Regression:
    """Of what the centring fits leave; or of the `uncentred` columns, if they are `given`.

    With an instrument, the dose is the fitted first stage. The rest of the treatment gets a part
    too, which takes up noise and the confounding. A `lean` one trusts the centring, and takes two
    arms for a dose.
    """
    weights, ones = linear.weights, np.ones((1, len(linear.y)))
    by_row = linear.residuals(linear.level()), weights, linear.curvature, linear.cluster
    if form == "mean":
        return Regression(linear.y, ones, ones, [LEVEL], ones[:, :1], *by_row)
    outcomes, doses, shares = linear.y, linear.w, np.zeros(linear.w.shape[1])
    if given:
        shares = np.average(given[1], axis=0, weights=weights)
        outcomes, doses = given[0], given[1] - shares
    expected = doses - linear.w
    if form == "instrument":
        doses = np.hstack([linear.instrument, linear.w - linear.instrument])
        (mixing, kinds, readout), expected = _of_doses(doses, 1), 0 * doses
    elif form == "arms" and not (lean and len(shares) == 1):
        mixing, kinds, readout = _of_arms(shares, centred=not given)
    else:
        mixing, kinds, readout = _of_doses(doses, len(shares))
    bases, expected = (
        np.einsum("fa,ai->fi", mixing, np.vstack([ones, own.T])) for own in (doses, expected)
    )
    kinds[0] = CENTRED_LEVEL if lean else LEVEL
    bases[abs(bases) < LEAST_BASIS] = 0
    return Regression(outcomes, bases, expected, kinds, readout, *by_row)

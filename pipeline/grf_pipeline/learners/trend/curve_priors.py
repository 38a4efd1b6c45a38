"""What a curve may look like before the data: absent, straight, bent or rough, at any strength."""

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.learn.curves import orthonormalise
from grf_kernels.learn.state import KNOTS, SIZE, Priors

LINE = 0  # the first axis. Then come the blank, the square, and ever quicker waves
_ORDERS = np.array([1, 1, *range(2, KNOTS)])
_SHAPES = np.array(
    [np.arange(KNOTS) == LINE, 4.0 ** (1 - _ORDERS), _ORDERS**-2.0, 1 / (1 + (_ORDERS / 8) ** 6)]
)
_STRENGTHS = 3.0 * 5.0 ** np.arange(10)  # a curve's variance, over that of one coefficient's error
_VARIANCES = (_STRENGTHS[:, None, None] * _SHAPES / _SHAPES.sum(axis=1)[:, None]).reshape(-1, KNOTS)
_GUESS = np.repeat(_STRENGTHS**-0.15, len(_SHAPES))
PRIORS = Priors(_VARIANCES / (1 + _VARIANCES), _GUESS / _GUESS.sum())
ROWS_PER_AXIS = 10
MOST_REACH = 4.0  # an axis's mean square over all rows, if it is 1 over those that show it


def unit_places(knots: Floats) -> Floats:
    """The knots from 0 to 1. They are rounded, so that a change of units changes no bit."""
    span = np.ptp(knots, axis=1, keepdims=True)
    return np.floor((knots - knots[:, :1]) / np.where(span > 0, span, 1) * 2**14 + 0.5001) / 2**14


def make_axes(places: Floats, gram: Floats, overall: Floats, rows: float) -> Floats:
    """(terms, KNOTS, SIZE), centred and orthonormal under each term's `gram`.

    A part that rests on few effective `rows`, such as a rare arm's, gets few axes; and none that
    swings widely where only the `overall` gram has rows.
    """
    mass = gram.sum(axis=2)[:, :KNOTS]
    mass /= mass.sum(axis=1, keepdims=True) + 1e-300
    # Waves in a mix of value and rank suit both a skewed input and one with thin tails.
    mixed = (places + np.cumsum(mass, axis=1) - mass / 2) / 2
    shapes = np.zeros((len(places), 1 + KNOTS, SIZE))
    shapes[:, 0], shapes[:, 2, KNOTS] = 1, 1
    shapes[:, 1, :KNOTS] = places - (mass * places).sum(axis=1, keepdims=True)
    shapes[:, 3, :KNOTS] = shapes[:, 1, :KNOTS] ** 2
    shapes[:, 4:, :KNOTS] = np.cos(np.pi * _ORDERS[3:, None] * mixed[:, None]).round(6)
    orthonormalise(gram, shapes)
    axes, share = shapes[:, 1:], gram.sum(axis=(1, 2)) / (overall.sum(axis=(1, 2)) + 1e-300)
    reach = share[:, None] * np.einsum(
        "tka,tka->tk", np.einsum("tab,tkb->tka", overall, axes), axes
    )
    axes[(reach > MOST_REACH) & (np.arange(KNOTS) != LINE)] = 0
    axes[:, max(1, int(rows / ROWS_PER_AXIS)) :] = 0
    return axes


def occam_factors(axes: Floats) -> Floats:
    """(terms, priors), as logarithms."""
    return np.einsum("ta,pa->tp", axes.any(axis=2).astype(float), np.log1p(_VARIANCES)) / 2

"""How far to trust each candidate, by its loss on rows that it has not seen."""

import itertools

import numpy as np
import scipy.special

from grf_kernels.arrays import Floats
from grf_pipeline.learners.linear_moment import LinearMoment, along

# Of the forest, the trend with the forest on its residual, and the trend. Forests shrink towards
# the mean, so they may sum to more than 1.
_WEIGHTS = np.array([mix for mix in itertools.product(range(15), repeat=3) if sum(mix) < 15]) / 10
_BLENDS = _WEIGHTS @ [[1, 0, 0], [1, 1, 1], [0, 0, 1]]  # forest, offset, trend
# Log odds: for each candidate left out, against a sum above 1, and for the constant, the forest
# and the trend as they are. The trend is judged by one chain on four folds, but used with five
# chains on all rows. So it is better than it looks, and needs less mending by the forest.
_PRIOR = (
    2.5 * (_WEIGHTS == 0).sum(axis=1)
    - 3 * (_WEIGHTS.sum(axis=1) - 1).clip(0)
    - _WEIGHTS[:, 1]
    + (_WEIGHTS == [0, 0, 0]).all(axis=1)
    + (_WEIGHTS == [1, 0, 0]).all(axis=1)
    + 2 * (_WEIGHTS == [0, 0, 1]).all(axis=1)
)


def _noise(residuals: Floats, levers: Floats, moment: LinearMoment) -> float:
    """The variance of Σ s × lever × residual per unit of curvature, averaged over (3, n) levers.

    It is never below the average over rows; clusters and uneven noise can raise it.
    """
    scores = moment.weights * residuals
    sizes = np.einsum("ai,ai,i->a", levers, levers, moment.weights)
    found = (moment.by_cluster((levers * scores).T) ** 2).sum(axis=0)
    usual = (moment.curvature * scores * residuals).sum() / moment.curvature.sum()
    return float(np.maximum(found / np.where(sizes > 0, sizes, np.inf), usual).mean())


def choose_weights(held_out: Floats, moment: LinearMoment) -> Floats:
    """The posterior mean of (forest, offset, trend), given F[y], −F[gw] and g: (3, n, parameters).

    The prior favours leaving candidates out, so weak evidence gives nearly a constant.
    """
    centred = held_out - np.average(held_out, axis=1, weights=moment.curvature)[:, None]
    by_outcome = zip(
        moment.residuals(moment.level()).T,
        along(moment.instrument, centred).transpose(2, 0, 1),
        along(moment.w, centred).transpose(2, 0, 1),
        strict=True,
    )
    evidence = np.zeros(len(_BLENDS))
    for residuals, levers, fits in by_outcome:
        gram = np.einsum("ai,bi,i->ab", levers, fits, moment.weights)
        gains = np.einsum(
            "ka,a->k", _BLENDS, np.einsum("ai,i->a", levers, moment.weights * residuals)
        )
        gains -= np.einsum("ka,ab,kb->k", _BLENDS, gram, _BLENDS) / 2
        left = residuals - np.einsum("a,ai->i", _BLENDS[gains.argmax()], fits)
        exact_fit = 1e-12 * np.average(residuals**2, weights=moment.weights)
        evidence += gains / max(_noise(left, levers, moment), exact_fit, 1e-300)
    return np.einsum("k,ka->a", scipy.special.softmax(evidence + _PRIOR), _BLENDS)

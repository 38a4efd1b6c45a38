"""What the scores show along each term by itself: which terms to keep, and how noisy they are."""

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Floats, Indices
from grf_pipeline.learners.trend.regression import Regression
from grf_pipeline.tables.covariates import task_spans

MOST_TERMS = 250  # in a chain


def _centred(values: Bytes | Floats, weights: Floats) -> Floats:
    return values - np.einsum("ti,i->t", values, weights / (weights.sum() or 1.0))[:, None]


def screen(codes: Bytes, regression: Regression, outcome: int, weights: Floats) -> Counts:
    """The terms along which any part's scores slope or bend the most, in order of position."""
    if len(codes) <= MOST_TERMS:
        return np.arange(len(codes))
    scores = weights * regression.bases * regression.pilot[:, outcome]
    scores[0] = weights * _centred(regression.outcomes.T[[outcome]], weights)
    scores /= np.linalg.norm(scores, axis=1, keepdims=True) + 1e-300
    strengths = np.zeros((2, len(codes)))
    for start, end in task_spans(*codes.shape):
        lines = _centred(codes[start:end], weights)
        for shapes, out in zip((lines, _centred(lines**2, weights)), strengths, strict=True):
            pulls = abs(np.einsum("ti,fi->tf", shapes, scores)).max(axis=1)
            out[start:end] = pulls / (shapes.std(axis=1) + 1e-9)
    return np.sort(np.argsort(-strengths.max(axis=0).round(6), kind="stable")[:MOST_TERMS])


def inflation(codes: Bytes, scores: Floats, curvature: Floats, cluster: Indices | None) -> Floats:
    """By how much clusters and uneven variances raise the noise along each term. At least 1."""
    usual = np.einsum("i,i->", scores, scores) / (curvature.sum() or 1.0)
    ratios = np.ones(len(codes))
    for start, end in task_spans(*codes.shape):
        lines = _centred(codes[start:end], curvature)
        sums = lines * scores
        if cluster is not None:
            sums = np.array([np.bincount(cluster, own) for own in sums])
        expected = usual * np.einsum("ti,ti,i->t", lines, lines, curvature)
        ratios[start:end] = np.einsum("tg,tg->t", sums, sums) / (expected + 1e-30)
    return ratios.clip(1.0)

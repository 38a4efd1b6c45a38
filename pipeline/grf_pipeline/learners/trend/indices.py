"""Find further terms for a chain. Each is an index: a sum of curves, which may itself be bent."""

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.learn.evaluate import CurveList
from grf_kernels.learn.state import ABSENT, KNOTS, SIZE
from grf_pipeline.learners.trend.chain import Chain
from grf_pipeline.learners.trend.draws import sum_curves
from grf_pipeline.learners.trend.recording import DRAWS
from grf_pipeline.learners.trend.terms import from_codes

SETTLING = 10  # sweeps, after curves are let in
MOST_PAIRS = 3  # that one part adds
MOST_PRODUCTS = 100_000_000  # rows × terms², in one search for a pair
ROWS_FOR_CURVES = 30_000  # with fewer, a curve is too uncertain to serve as a factor
MARGIN = 1.0  # standard errors by which a pair must beat the best that chance would give


def add_link(chain: Chain, part: int, sweeps: float) -> None:
    """If the part has several curves, their mean sum becomes a term."""
    curves, kept = chain.parts.curves, len(chain.kept)
    values, presence = np.zeros((kept, SIZE)), np.zeros(kept)
    chain.run(SETTLING)
    for _ in range(DRAWS):
        chain.run(sweeps / DRAWS)
        values += curves.values[part, :kept] / DRAWS
        presence += (curves.priors[part, :kept] != ABSENT) / DRAWS
    size = np.einsum("ta,tab,tb->", values, curves.gram[part, :kept], values)
    noise = chain.sampler.level_noise[0] * chain.parts.settings["inflation"][part]
    if (presence > 0.5).sum() > 1 and size > 3 * noise * presence.sum():
        chain.add_index(values, shared=True)
        chain.run(SETTLING)


def _factors(chain: Chain, part: int) -> Floats:
    """(kept terms, SIZE), each with the mean 0 and the variance 1.

    They are lines, which are 0 at a blank. With many rows, a term that has a curve takes that: the
    curves of a product f(a)g(b) are multiples of f and g.
    """
    kept, curves = len(chain.kept), chain.parts.curves
    gram, places = curves.gram[0, :kept], chain.places[:kept]
    mass = gram.sum(axis=2)[:, :KNOTS] + 1e-300
    lines = np.pad(places - np.average(places, 1, mass)[:, None], [(0, 0), (0, 1)])
    curved = (curves.priors[part, :kept] != ABSENT) & (chain.rows >= ROWS_FOR_CURVES)
    lines[curved] = curves.values[part, :kept][curved]
    variances = np.einsum("ta,tab,tb->t", lines, gram, lines) / mass.sum(axis=1)
    return lines / np.sqrt(np.where(variances > 1e-12, variances, np.inf))[:, None]


def add_pairs(chain: Chain, part: int) -> int:
    """Where the scores follow a product ab, a + b and a − b become terms. Gives how many pairs.

    Trees need many rows to follow a product, but it is just ((a + b)² − (a − b)²) / 4.
    """
    if (kept := len(chain.kept)) < 2:
        return 0
    lines, terms = _factors(chain, part), np.arange(kept, dtype=np.uint32)
    rows = slice(0, chain.rows, -(-chain.rows * kept**2 // MOST_PRODUCTS))
    basis = from_codes(np.ascontiguousarray(chain.codes[:kept, rows]))
    values = sum_curves(basis, CurveList(terms, terms, lines), kept)
    squares, untried = values**2, np.triu(np.ones((kept, kept)), 1)
    for found in range(MOST_PAIRS):
        weighted = values * chain.scores(part)[rows]
        errors = np.sqrt(np.einsum("ai,bi->ab", weighted**2, squares)) + 1e-30
        strengths = untried * abs(np.einsum("ai,bi->ab", weighted, values)) / errors
        if strengths.max() < 2 * np.sqrt(np.log(kept)) + MARGIN:
            return found
        first, second = np.unravel_index(strengths.argmax(), strengths.shape)
        untried[first, second] = 0
        for sign in (1, -1):
            index = np.zeros_like(lines)
            index[first], index[second] = lines[first], sign * lines[second]
            chain.add_index(index, shared=part >= chain.regression.first_stored)
        chain.run(2 * SETTLING)
    return MOST_PAIRS

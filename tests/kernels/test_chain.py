"""The trend's kernels against NumPy twins, and its chain against closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grf_kernels.learn.curves import add_grams
from grf_kernels.learn.evaluate import NodeList, add_trees
from grf_kernels.learn.state import CODES, KNOTS, LEAF, SIZE, STEPS
from grf_pipeline.learners.trend.chain import Chain, Job
from grf_pipeline.learners.trend.curve_priors import make_axes, unit_places
from grf_pipeline.learners.trend.draws import list_curves, sum_curves
from grf_pipeline.learners.trend.recording import record
from grf_pipeline.learners.trend.regression import EFFECT, LEVEL, Regression
from grf_pipeline.learners.trend.terms import choose_knots, from_codes, make_basis, to_codes

SEEDED = settings(max_examples=20, deadline=None, derandomize=True)


def hats(codes):
    """(rows, SIZE): each row's share in each of a curve's values."""
    return (1 - abs(codes[:, None] / STEPS - np.arange(SIZE))).clip(0)


@SEEDED
@given(st.integers(0, 999), st.integers(2, 200))
def test_a_curve_interpolates_between_its_knots_and_is_flat_beyond(seed, distinct):
    random = np.random.default_rng(seed)
    knots = choose_knots(random.integers(0, distinct, (1, 300)).astype(float))
    inputs, values = random.uniform(-5, distinct + 5, (1, 50)), random.normal(size=SIZE)
    inputs[0, :3], places = np.nan, np.unique(knots)
    expected = np.interp(inputs[0], places, values[: len(places)])
    found = sum_curves(make_basis(inputs, knots), list_curves(values[None, None]), 1)[0]
    np.testing.assert_allclose(found, np.nan_to_num(expected, nan=values[KNOTS]), atol=1e-6)


@SEEDED
@given(st.integers(0, 999))
def test_the_axes_are_centred_and_orthonormal_in_the_rows(seed):
    random = np.random.default_rng(seed)
    codes, weights = random.integers(0, CODES, (1, 400), np.uint8), random.random(400, np.float32)
    gram, design = np.zeros((1, SIZE, SIZE)), hats(codes[0])
    add_grams(codes, weights, np.empty(CODES), gram)
    np.testing.assert_allclose(gram[0], design.T * weights @ design, atol=1e-9)
    axes = make_axes(np.linspace(0, 1, KNOTS)[None], gram, gram, 400)[0] @ design.T
    np.testing.assert_allclose(axes @ weights, 0, atol=1e-6)
    np.testing.assert_allclose(axes * weights @ axes.T, np.eye(KNOTS), atol=1e-6)


def test_stored_trees_send_high_codes_right():
    codes = np.random.default_rng(0).integers(0, CODES, (2, 99), np.uint8)
    nodes = np.array([1, 2, 3, 6, 7, 1], np.uint8)
    terms, values = np.array([1, LEAF, 0, LEAF, LEAF, LEAF]), np.float32([80, -1, 200, 2, 4, 0.5])
    trees, out = NodeList(np.zeros(6, np.uint32), nodes, terms, values), np.zeros((1, 99), "f4")
    add_trees(codes, trees, np.empty(99, np.uint8), out)
    expected = np.select([codes[1] <= 80, codes[0] <= 200], [-1, 2], 4) + 0.5
    np.testing.assert_array_equal(out[0], expected)


def start(inputs, y, dose, with_trees):
    ones, knots = np.ones(len(y)), choose_knots(inputs)
    bases, kinds, y = np.array([ones, dose]), [LEVEL, EFFECT], y[:, None]
    regression = Regression(y, bases, bases, kinds, np.eye(2)[1:], y - y.mean(), ones, ones, None)
    codes, folds = to_codes(make_basis(inputs, knots)), np.zeros(len(y), np.uint8)
    job = Job(regression, codes, unit_places(knots), len(inputs), folds, (0, 0), False)
    chain = Chain(job, 0, ones, np.uint64(1))
    chain.set_tree_priors(0.0, 0.8, 5.0)
    for part in range(2):
        chain.admit(part, with_trees)
    chain.run(100)
    chain.inflate(chain.residuals)
    return chain


def test_the_residuals_and_the_stored_draw_follow_the_chain():
    random = np.random.default_rng(0)
    x, dose = random.normal(size=(4, 1003)), random.choice([-0.5, 0.5], 1003)
    x[2, ::7] = np.nan
    y = x[0] + dose * (4 * (x[0] > 0) * (x[1] > 0) + np.sin(x[3])) + random.normal(size=1003) / 3
    chain = start(x, y, dose, with_trees=True)
    stored = record(chain, 20).draws.at(from_codes(chain.job.codes))[0][-1, 0]
    level, effect = chain.unit * chain.parts.fitted[:, :1003]
    residuals = chain.unit * chain.residuals[:1003]
    np.testing.assert_allclose(level + dose * effect + residuals, y - y.mean(), atol=1e-3)
    np.testing.assert_allclose(stored, effect - effect.mean(), atol=1e-3)
    assert residuals.std() == pytest.approx(1 / 3, rel=0.15)


def test_the_posterior_of_a_clear_contrast_is_that_of_least_squares():
    random = np.random.default_rng(0)
    group, dose = random.integers(0, 2, 2000), random.choice([-0.5, 0.5], 2000)
    y = 3 * group + dose * (1 + 3 * group) + random.normal(size=2000)
    design = np.column_stack([np.ones(2000), group, dose, dose * group])
    coefficients, squares = np.linalg.lstsq(design, y)[:2]
    error = np.sqrt(squares[0] / 1996 * np.linalg.inv(design.T @ design)[3, 3])
    chain, contrasts = start(group[None] * 1.0, y, dose, with_trees=False), []
    for _ in range(600):
        chain.run(5)
        effect = chain.unit * chain.parts.fitted[1]
        contrasts.append(effect[group.argmax()] - effect[group.argmin()])
    assert np.mean(contrasts) == pytest.approx(coefficients[3], abs=error / 4)
    assert np.std(contrasts) == pytest.approx(error, rel=0.15)

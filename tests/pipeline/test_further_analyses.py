"""Doses, quantiles, sensitivity, attrition and averages of parameters, against known truth."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, ndtri

from grf_pipeline import (
    CausalForest,
    CustomMoment,
    EstimationWarning,
    InputError,
    LinearModelForest,
    MomentForest,
)
from grf_pipeline.inference.attrition import attrition
from grf_pipeline.studies.designs.quasi_experiments import confounded_dose

ROWS = 4000


def near(result, truth, widest):
    table = result.to_frame()
    return (
        (abs(table.estimate - truth) < 3.5 * table.std_error) & (table.std_error < widest)
    ).all()


def test_the_dose_curve_is_unconfounded_and_stops_where_the_doses_do():
    draw = confounded_dose(ROWS, np.random.default_rng(0))
    model = CausalForest(n_estimators=100).fit(draw["X"], draw["y"], treatment=draw["treatment"])
    with pytest.warns(EstimationWarning, match=r"left out \(7: too few rows"):
        curve = model.dose_response([*draw["curve"], 7])
    assert near(curve, list(draw["curve"].values()), 0.12)


def test_quantile_effects_compare_the_whole_distributions():
    random = np.random.default_rng(0)
    X = random.normal(size=(ROWS, 3))
    treated = random.random(ROWS) < expit(X[:, 0])
    y = X[:, 0] + treated + np.where(treated, 3, 1) * random.normal(size=ROWS)
    model, levels = CausalForest(n_estimators=100).fit(X, y, treatment=treated), [0.1, 0.5, 0.8]
    assert near(model.quantile_effects(levels), 1 + (10**0.5 - 2**0.5) * ndtri(levels), 0.25)
    with pytest.raises(InputError, match="strictly between 0 and 1"):
        model.quantile_effects([50.0])


def test_the_bound_at_a_hidden_confounders_true_strength_is_the_true_effect():
    random = np.random.default_rng(0)
    X, hidden = random.normal(size=(ROWS, 2)), random.normal(size=ROWS) / 2
    dose = X[:, 0] / 2 + hidden + random.normal(size=ROWS)
    y = X[:, 0] + dose + hidden + random.normal(size=ROWS)
    model = CausalForest(n_estimators=100).fit(X, y, treatment=dose)
    assert model.average_effect().ci_low > 1.1
    found = model.sensitivity(1 / 6, 1 / 5, yardsticks="x0").to_frame()
    own, yardstick = (part.set_index("quantity").estimate for part in (found[:4], found[4:]))
    assert own["lower_bound"] == pytest.approx(1, abs=0.06)
    assert yardstick["treatment_share"] == pytest.approx(0.2, abs=0.04)
    tipping = model.sensitivity(own["robustness_value"], own["robustness_value"])
    assert tipping.estimate["lower_bound"] == pytest.approx(0, abs=1e-6)


@given(st.integers(0, 1000), st.booleans())
def test_lee_bounds_trim_the_fuller_arm(seed, swap):
    random = np.random.default_rng(seed)
    y, treated = random.integers(0, 6, 200).astype(float), np.arange(200) < 100
    y[90:130] = np.nan
    ordered, other = np.sort(y[:90]), y[130:].mean()
    bounds = np.array([ordered[:70].mean(), ordered[-70:].mean()]) - other
    expected = [0.2, *-bounds[::-1]] if swap else [-0.2, *bounds]
    assert attrition(y, treated ^ swap).estimate.tolist() == pytest.approx(expected)


def test_lee_bounds_have_the_errors_that_repeated_trials_show():
    def trial(seed):
        random, treated = np.random.default_rng(seed), np.arange(1000) % 2
        seen = random.random(1000) < 0.7 + 0.2 * treated
        return attrition(np.where(seen, random.normal(size=1000), np.nan), treated).to_frame()

    trials = pd.concat(map(trial, range(300))).groupby("quantity")
    assert np.allclose(trials.std_error.mean(), trials.estimate.std(), rtol=0.12)


def test_a_linear_models_average_slopes_are_not_those_of_least_squares():
    random = np.random.default_rng(0)
    X = random.random((ROWS, 3))
    prices = X[:, [1]] + random.normal(size=(ROWS, 2)) * (0.5 + X[:, [0]])
    y = 2 + X[:, 1] + 4 * X[:, 0] * prices[:, 0] - prices[:, 1] + random.normal(size=ROWS)
    model = LinearModelForest(n_estimators=200).fit(X, y, regressors=prices)
    assert near(model.average_effect(), [2.5, 2, -1], 0.05)


def test_an_own_moments_average_is_debiased():
    def psi(theta, obs):
        residual = obs[0] - math.exp(theta[0] + theta[1] * obs[1])
        return residual, residual * obs[1]

    random = np.random.default_rng(0)
    X = random.random((ROWS, 3))
    treated = random.random(ROWS) < 0.25 + X[:, 1] / 2
    y = random.poisson(np.exp(1 + X[:, 1] + X[:, 0] * treated))
    moment = CustomMoment(psi, parameters=["level", "log_ratio"], interest=["log_ratio"])
    model = MomentForest(moment, n_estimators=200).fit(X, y, treatment=treated)
    assert near(model.average_effect(), 0.5, 0.025)

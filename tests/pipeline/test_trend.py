"""What the trend finds, in each kind of forest, against known truth."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy.special import expit, softmax
from sklearn.base import clone

from grf_pipeline import (
    CausalForest,
    CausalSurvivalForest,
    LinearModelForest,
    MultiArmCausalForest,
    ProbabilityForest,
    RegressionForest,
    load,
)


def covariates(n, seed=0, columns=6):
    random = np.random.default_rng(seed)
    return pd.DataFrame(random.normal(size=(n, columns))).add_prefix("x"), random


def arms(X, random):
    arm, truth = random.integers(0, 3, len(X)), np.column_stack([X.x0, X.x0 + (X.x1 > 0)])
    y = X.x2 + np.choose(arm, [0, *truth.T]) + random.normal(size=len(X))
    return MultiArmCausalForest(), {"y": y, "treatment": arm}, truth


def classes(X, random):
    truth = softmax(np.column_stack([0 * X.x0, X.x0 + X.x1, X.x2 - X.x3]), axis=1)
    y = (random.random((len(X), 1)) > truth.cumsum(axis=1)).sum(axis=1)
    return ProbabilityForest(), {"y": y}, truth


def slopes(X, random):
    regressors = 1 + random.normal(size=(len(X), 2))
    truth = np.column_stack([X.x2, X.x0 + X.x1, np.ones(len(X))])
    y = truth[:, 0] + (regressors * truth[:, 1:]).sum(axis=1) + random.normal(size=len(X))
    return LinearModelForest(), {"y": y, "regressors": regressors}, truth


def outcomes(X, random):
    treated, truth = random.random(len(X)) < 0.5, np.column_stack([X.x0 + X.x1, 100 * X.x2])
    y = treated[:, None] * truth + random.normal(size=truth.shape) * [1, 100]
    return CausalForest(), {"y": y, "treatment": treated}, truth


def lifetimes(X, random):
    treated, effect = random.random(len(X)) < 0.5, -2 * expit(X.x0 + X.x1).to_numpy()
    life, lost = random.uniform(2, 4, len(X)) + treated * effect, random.exponential(15, len(X))
    roles = {"y": np.minimum(life, lost), "event": life <= lost, "treatment": treated}
    return CausalSurvivalForest(horizon=3.9), roles, effect[:, None]


KINDS = [arms, classes, slopes, outcomes, lifetimes]


@pytest.mark.parametrize("kind", KINDS)
def test_every_parameter_is_found_better_than_by_the_forest_and_is_covered(kind):
    X, random = covariates(2000)
    forest, roles, truth = kind(X, random)
    found, plain = (
        clone(forest).set_params(n_estimators=200, adaptive=on).fit(X, **roles)
        for on in (True, False)
    )
    errors = [
        ((own.predict().reshape(truth.shape) - truth) ** 2).mean(axis=0) for own in (found, plain)
    ]
    assert (errors[0] < 0.7 * errors[1]).all()
    table = found.estimate()
    assert ((table.ci_low <= truth.ravel()) & (truth.ravel() <= table.ci_high)).mean() > 0.9
    assert found.feature_importances_[4:].sum() < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_same_bits_on_a_cluster_and_after_storage(kind, client, tmp_path):
    X, random = covariates(500)
    forest, roles, _ = kind(X, random)
    X = X.assign(x3=X.x3.mask(X.x4 > 1), x5=pd.cut(X.x5, 3, labels=list("pqr")))
    roles |= {"cluster": np.arange(500) // 2, "sample_weight": np.arange(500) % 4}
    forest.set_params(n_estimators=60, n_jobs=1).fit(X, **roles).save(tmp_path / "model")
    assert forest.refinement_["method"] == "adaptive"
    on_cluster = clone(forest).set_params(client=client).fit(X, **roles)
    for other in (load(tmp_path / "model"), on_cluster):
        assert_frame_equal(other.estimate(), forest.estimate(), check_exact=True)
        assert_frame_equal(other.estimate(X[:3]), forest.estimate(X[:3]), check_exact=True)


def test_the_chances_of_classes_are_chances_even_far_from_the_data():
    X, random = covariates(600)
    forest, roles, _ = classes(3 * X, random)
    chances = forest.set_params(n_estimators=60).fit(X, **roles).predict_proba(5 * X)
    assert chances.min() >= 0
    np.testing.assert_allclose(chances.sum(axis=1), 1)


@pytest.mark.parametrize("factor", [np.sign, np.positive], ids=["steps", "lines"])
def test_a_pure_interaction_goes_to_the_trend(factor):
    X, random = covariates(1500)
    truth = factor(X.x0) * factor(X.x1)
    forest = RegressionForest(n_estimators=200).fit(X, truth + random.normal(size=1500))
    assert forest.refinement_["trend_covariates"] == ["x0", "x1"]
    assert np.mean((forest.trend(X) - truth) ** 2) < 0.1
    assert set(forest.feature_importances_.argsort()[-2:]) == {0, 1}


def test_confounding_through_a_product_is_removed():
    X, random = covariates(3000)
    treated = random.random(3000) < 0.1 + 0.8 * expit(1.5 * X.x0 * X.x1)
    y = 1.5 * X.x0 * X.x1 + treated + random.normal(size=3000)
    found = CausalForest(n_estimators=400).fit(X, y, treatment=treated).average_effect()
    assert abs(found.estimate - 1) < 3 * found.std_error < 0.2


def test_a_small_arm_borrows_from_a_large_one():
    X, random = covariates(2000)
    arm = random.choice(3, 2000, p=[0.48, 0.48, 0.04])
    y = (arm > 0) * X.x0 / 2 + random.normal(size=2000)
    together = MultiArmCausalForest(n_estimators=200).fit(X, y, treatment=arm).predict(X)[:, 1]
    kept = arm != 1
    alone = CausalForest(n_estimators=200).fit(X[kept], y[kept], treatment=arm[kept] > 0).predict(X)
    assert np.var(together - X.x0 / 2) < np.var(alone - X.x0 / 2) / 2


def test_one_covariate_is_found_among_hundreds():
    X, random = covariates(500, columns=400)
    forest = RegressionForest(n_estimators=60).fit(X, X.x399**2 + random.normal(size=500))
    assert forest.refinement_["trend_covariates"] == ["x399"]


def test_intervals_shrink_as_rows_are_added():
    def width(n):
        X, random = covariates(n)
        forest = RegressionForest(n_estimators=200).fit(X, np.sin(X.x0) + random.normal(size=n))
        return forest.estimate(X[:500]).std_error.mean()

    assert width(16_000) < width(1000) / 1.5


def test_many_rows_show_a_product_of_two_curves():
    random = np.random.default_rng(0)
    X, treated = random.random((60_000, 4)), random.integers(0, 2, 60_000)
    effect = 2 * np.sin(3 * X[:, 0]) * X[:, 1]  # its factors' lines have no product
    forest = CausalForest(n_estimators=50, n_jobs=1)
    y = treated * effect + random.normal(size=60_000)
    forest.fit(X, y, treatment=treated, outcome_hat=effect / 2, treatment_hat=0.5)
    assert np.mean((forest.predict(X[:2000]) - effect[:2000]) ** 2) < 0.003

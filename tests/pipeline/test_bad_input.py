"""Bad input is refused by name, before any tree grows."""

import numpy as np
import pandas as pd
import pytest

from grf_pipeline import CausalForest, InputError, LocalGMM, MomentForest, RegressionForest
from grf_pipeline.moments import make_moment

random = np.random.default_rng(0)
X = pd.DataFrame(random.normal(size=(60, 2)), columns=["age", "income"])
Y, W = pd.Series(random.normal(size=60), name="score"), pd.Series(np.arange(60) % 2, name="treated")


def spoil(column, value):
    return column.astype(object if isinstance(value, str) else float).mask(column.index == 6, value)


@pytest.fixture
def no_growth(monkeypatch):
    monkeypatch.setattr(
        "grf_pipeline.weightings.forest.growth.Grower.grow", lambda *_: pytest.fail("a tree grew")
    )


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({}, {"y": spoil(Y, np.nan)}, "outcome 'score' is blank in data row 7"),
        ({}, {"y": spoil(Y, np.inf)}, "outcome 'score' is infinite"),
        ({}, {"y": Y[:50]}, "has 60 rows, but the outcome has 50"),
        ({}, {"y": Y[::-1]}, "in another order"),
        ({}, {"X": X.assign(age=spoil(X.age, "old"))}, "'age' must hold numbers.*row 7: 'old'"),
        ({}, {"X": X[[]]}, "at least one covariate"),
        ({}, {"treatment": 0 * W}, "treatment 'treated' is constant"),
        ({}, {"treatment": None}, "needs the treatment"),
        ({}, {"treatment": pd.concat([W, (1 - W).rename("no")], axis=1)}, "'no' is collinear"),
        ({}, {"instrument": W}, "no use for instrument"),
        ({}, {"sample_weight": W}, "constant.*every row that has weight"),
        ({}, {"sample_weight": spoil(W, -1)}, "negative in data row 7"),
        ({}, {"sample_weight": spoil(W, np.inf)}, "infinite"),
        ({}, {"sample_weight": 0 * W}, "zero in every row"),
        ({}, {"cluster": spoil(W, np.nan)}, "cluster 'treated' is blank"),
        ({}, {"cluster": np.arange(60) % 3}, "Too few clusters"),
        ({}, {"treatment_hat": 50}, "between 0 and 1"),
        ({}, {"outcome_hat": np.zeros(5)}, "outcome_hat has shape"),
        ({"n_estimators": 0}, {}, "n_estimators = 0 is not valid"),
        ({"mtry": 3}, {}, "mtry = 3 exceeds the 2"),
        ({"sample_fraction": 1.0}, {}, "bag_size = 1"),
        ({"sampling": "bootstrap", "bag_size": 2}, {}, "rules out the half-samples"),
        ({"honesty_fraction": 0.999}, {}, "none to fill its leaves"),
        ({"equalize_cluster_weights": True}, {}, "needs a cluster"),
        ({"random_state": -1}, {}, "random_state = -1 is not valid"),
    ],
)
def test_a_forest_refuses(no_growth, parameters, arguments, message):
    with pytest.raises(InputError, match=message):
        CausalForest(**parameters).fit(**{"X": X, "y": Y, "treatment": W} | arguments)


@pytest.mark.parametrize(
    ("estimator", "arguments", "message"),
    [
        (MomentForest("casual"), {}, "Did you mean 'causal'"),
        (MomentForest(make_moment("multi_arm", {"baseline": 7})), {"treatment": W}, "not an arm"),
        (MomentForest(make_moment("quantile", {"quantiles": [0.5, 0.5]})), {}, "distinct levels"),
        (MomentForest("instrumental"), {"treatment": X, "instrument": W}, "as many instruments"),
        (MomentForest("logistic"), {}, "between 0 and 1"),
        (MomentForest("poisson"), {}, "must not be negative"),
        (LocalGMM("mean", bandwidth=1), {}, "bandwidth has no effect"),
        (LocalGMM("mean", weighting="kernel", bandwidth=[1, 2, 3]), {}, "one for each"),
        (
            LocalGMM("mean", weighting="knn"),
            {"X": spoil(X.age, np.nan)},
            "covariate 'age' is blank",
        ),
    ],
)
def test_other_estimators_refuse(no_growth, estimator, arguments, message):
    with pytest.raises(InputError, match=message):
        estimator.fit(**{"X": X, "y": Y} | arguments)


def test_queries_need_every_covariate():
    forest = RegressionForest(n_estimators=4).fit(X, Y)
    with pytest.raises(InputError, match=r"no column 'income'. Did you mean 'incomes'"):
        forest.predict(X.rename(columns={"income": "incomes"}))
    with pytest.raises(InputError, match="X has 3 features"):
        forest.predict(np.zeros((1, 3)))
    assert forest.estimate(X[:0]).shape == (0, 7)


def test_a_saved_causal_model_is_small(tmp_path):
    X, w = random.random((4000, 10)), random.integers(0, 2, 4000)
    CausalForest(n_estimators=500).fit(X, w * X[:, 0] + random.normal(size=4000), treatment=w).save(
        tmp_path
    )
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2.5 * 4000 * 500

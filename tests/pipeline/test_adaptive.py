"""The adaptive fit, the local linear correction, boosting and tuning."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.base import clone

from grf_pipeline import (
    CausalForest,
    EstimationWarning,
    InputError,
    InstrumentalForest,
    QuantileForest,
    RegressionForest,
    load,
)
from grf_pipeline.learners.blend_weights import choose_weights
from grf_pipeline.learners.linear_moment import LinearMoment

KINDS = [RegressionForest, CausalForest, InstrumentalForest]
OPTIONS = [{}, {"linear_correction": True}, {"boost_steps": 3}, {"tune": ["min_node_size", "mtry"]}]


def problem(kind, n=1500, shape=lambda X: X.a + X.b.clip(0) - X.c / 2, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.normal(size=(n, 6)), columns=list("abcdef"))
    theta, (z, hidden, noise) = shape(X).to_numpy(), random.normal(size=(3, n))
    if kind is RegressionForest:
        return X, theta + noise, {}, theta
    if kind is CausalForest:
        return X, X.d + theta * (z > 0) + noise / 2, {"treatment": z > 0}, theta
    w = z + hidden / 2
    return X, X.d + theta * w + hidden, {"treatment": w, "instrument": z}, theta


def error(kind, options, **design):
    X, y, roles, theta = problem(kind, **design)
    forest = kind(n_estimators=200, **options).fit(X, y, **roles)
    return np.mean((forest.predict() - theta) ** 2), forest


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "ratio"), list(zip(OPTIONS, [0.3, 0.5, 0.7], strict=False)), ids=str
)
def test_a_smooth_truth_is_found_better(kind, options, ratio):
    assert error(kind, options)[0] < ratio * error(kind, {"adaptive": False})[0]


def test_a_step_is_found_better_than_by_the_forest_and_noise_is_left_to_a_constant():
    box = {"shape": lambda X: 5.0 * (X.a > 0.3) * (X.b > 0)}
    adaptive, plain = (
        sum(error(CausalForest, {"adaptive": on}, seed=seed, **box)[0] for seed in range(5))
        for on in (True, False)
    )
    assert adaptive < plain
    flat = {"shape": lambda X: 1 + 0 * X.a}
    assert (
        error(CausalForest, {}, **flat)[1].predict().std()
        < error(CausalForest, {"adaptive": False}, **flat)[1].predict().std() / 2
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_estimate_is_the_documented_function_of_alpha(kind):
    X, y, roles, _ = problem(kind, 600)
    forest, queries = kind(n_estimators=60).fit(X, y, **roles), X[:5] * 0.9
    chosen = forest.refinement_
    assert "a" in chosen["trend_covariates"]
    w = z = np.ones(600)
    if roles:
        y, w = y - forest.outcome_hat_, roles["treatment"] - forest.treatment_hat_
        y, w = y - y.mean(), w - w.mean()
        z = roles["instrument"] - forest.instrument_hat_ if "instrument" in roles else w
    outcome = chosen["forest"] * y - chosen["offset"] * forest.trend(X) * w
    for alpha, trend, found in zip(
        forest.weights(queries).toarray(),
        forest.trend(queries),
        forest.predict(queries),
        strict=True,
    ):
        lever = alpha * (z - alpha @ z) if roles else alpha
        assert found == pytest.approx(
            chosen["level"] + chosen["trend"] * trend + lever @ outcome / (lever @ w)
        )


@pytest.mark.parametrize("kind", KINDS)
def test_the_correction_is_a_ridge_regression_under_alpha(kind):
    X, y, roles, _ = problem(kind, 600)
    options = {"linear_correction": ["a", "c"], "ridge": 0.1, "adaptive": False}
    forest = kind(n_estimators=60, **options).fit(
        X,
        y,
        **roles,
        **{f"{role}_hat": 0.5 for role in roles},
        **{"outcome_hat": 0} if roles else {},
    )
    table = forest.estimate(X[:3])
    assert table.std_error.between(0.01, 1).all()
    for row, alpha in enumerate(forest.weights(X[:3]).toarray()):
        gap = ((X - X.iloc[row]) / X.std(ddof=0))[["a", "c"]].to_numpy()
        D = Z = np.column_stack([np.ones(600), gap])
        penalty = np.array([0, 0.1, 0.1])
        if roles:
            w, z = (
                own - own.mean()
                for own in (
                    roles["treatment"] * 1.0,
                    roles.get("instrument", roles["treatment"]) * 1.0,
                )
            )
            lever = z * (z @ w) / (z @ z)
            D, Z = (np.hstack([own[:, None] * D, D]) for own in (w, lever))
            penalty = np.append(penalty * np.mean(lever**2), penalty)
        expected = np.linalg.solve(Z.T * alpha @ D + np.diag(penalty), Z.T * alpha @ y)[0]
        assert table.estimate[row] == pytest.approx(expected)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_identical_on_every_back_end_after_storage_and_in_other_units(options, client, tmp_path):
    X, y, roles, _ = problem(InstrumentalForest, 600)
    X = X.assign(e=X.e.mask(X.f > 1), f=pd.cut(X.f, 3, labels=list("pqr")))
    roles |= {"cluster": np.arange(600) // 3, "sample_weight": np.arange(600) % 5}
    forest = InstrumentalForest(n_estimators=60, n_jobs=1, **options).fit(X, y, **roles)
    forest.save(tmp_path / "model")
    for other in (
        load(tmp_path / "model"),
        clone(forest).set_params(client=client).fit(X, y, **roles),
    ):
        assert_frame_equal(other.estimate(), forest.estimate(), check_exact=True)
        assert_frame_equal(other.estimate(X[:3]), forest.estimate(X[:9])[:3], check_exact=True)
        assert other.refinement_ == forest.refinement_
    roles["treatment"] = roles["treatment"] * 1e-6
    scaled = clone(forest).fit(X.assign(a=X.a * 1e9 + 3e9), y * 1e-9, **roles).estimate()
    for column in ("estimate", "std_error"):
        np.testing.assert_allclose(
            scaled[column] * 1e3, forest.estimate()[column], rtol=1e-4, atol=1e-6
        )


def test_held_out_estimates_ignore_their_own_and_later_folds():
    X, y, roles, _ = problem(CausalForest, 800)
    forest, known = CausalForest(n_estimators=60), {"outcome_hat": 0, "treatment_hat": 0.5}
    folds, before, _ = forest.fit(X, y, **roles, **known)._answers.in_sequence
    after = forest.fit(X, np.where(folds >= 3, -5 * y, y), **roles, **known)._answers.in_sequence[1]
    np.testing.assert_array_equal(after[folds <= 3], before[folds <= 3])
    assert (after[folds == 4] != before[folds == 4]).all()


@pytest.mark.parametrize(
    "first_stage", [lambda X: np.sign(X.e + 0.3), lambda X: 2.0 * (X.e > 1)], ids=["sign", "rare"]
)
def test_a_varying_first_stage_does_no_harm(first_stage):
    X, _, roles, theta = problem(InstrumentalForest)
    hidden = roles["treatment"] - roles["instrument"]
    roles["treatment"] = first_stage(X) * roles["instrument"] + hidden
    y = theta * roles["treatment"] + 2 * hidden
    adaptive, plain = (
        InstrumentalForest(n_estimators=200, adaptive=on).fit(X, y, **roles) for on in (True, False)
    )
    assert adaptive.refinement_["method"] == "adaptive"
    assert np.mean((adaptive.predict() - theta) ** 2) < np.mean((plain.predict() - theta) ** 2) / 2


def test_a_useless_instrument_gives_every_row_the_pooled_estimate():
    X, y, roles, _ = problem(InstrumentalForest, 600)
    forest = InstrumentalForest(n_estimators=60).fit(
        X, y, **roles | {"instrument": roles["instrument"][::-1]}
    )
    np.testing.assert_allclose(forest.predict(), forest.average_effect().estimate)
    assert (forest.estimate().status == "weak_instrument").mean() > 0.9


def test_an_arm_that_never_occurs_keeps_a_chance_near_zero():
    X, y, roles, _ = problem(CausalForest)
    forest = CausalForest(n_estimators=200).fit(X, y, treatment=roles["treatment"] & (X.e > 0))
    assert np.median(forest.treatment_hat_[X.e < -0.2]) < 0.01
    with pytest.warns(EstimationWarning, match="Poor overlap"):
        forest.average_effect()


def test_the_blend_finds_planted_weights():
    random = np.random.default_rng(0)
    parts, ones = random.normal(size=(3, 20_000, 1)), np.ones((20_000, 1))
    y = np.tensordot([0.7, 0.2, 0.5], parts, 1) + random.normal(size=(20_000, 1))
    moment = LinearMoment(y, ones, ones, ones[:, 0], None)
    np.testing.assert_allclose(choose_weights(parts, moment), [0.7, 0.2, 0.5], atol=0.03)


def test_tuning_lists_its_trials_and_skips_impossible_ones():
    X, y, _, _ = problem(RegressionForest, 600, lambda X: 0 * X.a)
    forest = RegressionForest(n_estimators=20, tune=True).fit(X, y, cluster=np.arange(600) % 10)
    trials = forest.tuning_
    assert trials.skipped.str.contains("Too few clusters").any()
    (chosen,) = trials[trials.chosen].itertuples()
    assert chosen.loss == trials[trials.trees == chosen.trees].loss.min()
    assert forest._model.weighting.settings.min_node_size == chosen.min_node_size


@pytest.mark.parametrize("outcome", ["constant", "exact", "binary"])
def test_degenerate_outcomes_stay_in_range(outcome):
    X = problem(RegressionForest, 400)[0].assign(b=1.0, c=np.nan, d=lambda X: X.d > 0)
    y = {"constant": X.b, "exact": 2.0 * X.d, "binary": 1.0 * (X.a > 1)}[outcome]
    found = RegressionForest(n_estimators=60).fit(X, y).estimate()
    assert set(found.status) == {"ok"}
    assert found.estimate.between(y.min(), y.max()).all()
    assert np.mean((found.estimate - y) ** 2) < 0.01


@pytest.mark.parametrize(
    ("forest", "message"),
    [
        (QuantileForest(adaptive=True), "adaptive needs a regression"),
        (RegressionForest(ridge=1), "no effect without linear_correction"),
        (RegressionForest(linear_correction=["ab"]), "no column 'ab'"),
        (RegressionForest(linear_correction=True, boost_steps=1), "exclude each other"),
        (RegressionForest(tune=["depth"]), "tune = "),
    ],
)
def test_impossible_refinements_are_refused(forest, message):
    with pytest.raises(InputError, match=message):
        forest.fit(*problem(RegressionForest, 100)[:2])

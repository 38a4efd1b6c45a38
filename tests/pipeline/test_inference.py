"""Summaries against dense NumPy twins, statsmodels and known effects."""

import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

from cases import covers, make_case
from grf_pipeline import (
    CausalForest,
    EstimationWarning,
    InputError,
    InstrumentalForest,
    MultiArmCausalForest,
)
from grf_pipeline.inference import Effects
from grf_pipeline.inference.policy_search import best_tree, earnings
from grf_pipeline.runtime.context import Context

N = 240


@pytest.fixture(params=["plain", "weighted", "clustered", "both"])
def given_fits(request):
    """Fitted values, their effects object, and the twin's scores, weights and clusters."""
    random = np.random.default_rng(1)
    x, e = random.normal(size=(N, 2)), random.uniform(0.2, 0.8, N)
    w, tau, m = (random.random(N) < e) * 1.0, 1 + x[:, 0], x[:, 1]
    y = m + (w - e) * tau + random.normal(size=N)
    s = random.uniform(0.2, 3, N) if request.param in ("weighted", "both") else np.ones(N)
    g = random.integers(0, 30, N) if request.param in ("clustered", "both") else np.arange(N)
    fits = {"outcome_hat": m, "treatment_hat": e, "effect": tau}
    table = pd.DataFrame({"y": y - m, "w": w - e, "treated": w, "e": e, "tau": tau, "g": g})
    table["omega"], table["residual"] = s / s.sum(), table.y - tau * table.w
    table["score"] = tau + table.w / (e * (1 - e)) * table.residual
    return Effects.from_fitted(y, w, **fits, cluster=g, sample_weight=s), table, x


def variance(t, values):
    sums = (t.omega * values).groupby(t.g).sum()
    return (sums**2).sum() * len(sums) / (len(sums) - 1)


def dense_hc3(t, design, outcome):
    omega, outcome = t.omega.to_numpy(), np.asarray(outcome)
    bread = np.linalg.inv(design.T * omega @ design)
    slopes, meat = bread @ (design.T * omega) @ outcome, 0
    for rows in t.groupby("g").indices.values():
        D, residual = design[rows], (outcome - design @ slopes)[rows]
        spare = np.eye(len(rows)) - D @ bread @ D.T * omega[rows]
        u = D.T @ np.linalg.solve(spare, omega[rows] * residual)
        meat = meat + np.outer(u, u)
    return slopes, np.sqrt(np.diag(bread @ meat @ bread))


def same(result, estimate, error):
    np.testing.assert_allclose([result.estimate, result.std_error], [estimate, error], rtol=1e-10)


def test_average_effects(given_fits):
    effects, t, _ = given_fits
    mean = t.omega @ t.score
    same(effects.average_effect(), mean, np.sqrt(variance(t, t.score - mean)))
    for target, inside, odds in (
        ("treated", t.treated, t.e / (1 - t.e)),
        ("control", 1 - t.treated, (1 - t.e) / t.e),
    ):
        own, b = t.omega * inside / (t.omega @ inside), odds.where(inside == 0, 1)
        c = (2 * t.treated - 1) * b / (t.omega * b).groupby(inside).transform("sum") * t.residual
        spread = ((own * (t.tau - own @ t.tau)) ** 2).sum() + variance(t, c)
        same(effects.average_effect(target), own @ t.tau + t.omega @ c, np.sqrt(spread))


def test_the_overlap_effect_is_a_regression(given_fits):
    effects, t, _ = given_fits
    kind = {"cov_type": "cluster", "cov_kwds": {"groups": t.g}}
    fit = sm.WLS(t.y, sm.add_constant(t.w), t.omega).fit(**kind)
    error = dense_hc3(t, fit.model.exog, t.y)[1][1] if t.g.is_unique else fit.bse.w
    same(effects.average_effect("overlap"), fit.params.w, error)


def test_projection_and_calibration(given_fits):
    effects, t, x = given_fits
    same(effects.best_linear_projection(x), *dense_hc3(t, sm.add_constant(x), t.score))
    mean = t.omega @ t.tau
    design = np.column_stack([t.w * mean, t.w * (t.tau - mean)])
    same(effects.calibration_test(), *dense_hc3(t, design, t.y))


def test_rank_averages_with_ties(given_fits):
    effects, t, x = given_fits
    t = t.assign(priority=x[:, 0].round()).sort_values("priority", ascending=False, kind="stable")
    sums = t.assign(total=t.omega * t.score).groupby("priority").transform("sum")
    share = t.omega.cumsum()
    toc = (t.omega * sums.total / sums.omega).cumsum() / share - t.omega @ t.score
    found = effects.rank_average_effect(x[:, 0].round())
    np.testing.assert_allclose(found.estimate, [t.omega @ toc, t.omega @ (share * toc)])
    twice = effects.rank_average_effect(x[:, [0, 0]]).table
    assert (twice[["estimate", "std_error"]][4:] == 0).all(axis=None)


def test_a_group_equals_its_subset_and_needs_two_clusters(given_fits):
    effects, t, x = given_fits
    high = x[:, 1] > 0
    grouped = effects.average_effect(by=high).table.iloc[1]
    same(effects.average_effect(subset=high), grouped.estimate, grouped.std_error)
    with pytest.raises(InputError, match="1 cluster"):
        effects.average_effect(subset=t.g == t.g[0])


def brute_force(ranks, rewards, depth):
    best = rewards.sum(axis=1).max()
    for line, cut, side in itertools.product(ranks, range(5), (0, 9)) if depth else ():
        left = np.where(line == 0, side, line) <= cut
        sides = (brute_force(ranks[:, rows], rewards[:, rows], depth - 1) for rows in (left, ~left))
        best = max(best, sum(sides))
    return best


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(1, 2), st.integers(2, 3))
def test_the_policy_search_is_exact(seed, depth, actions):
    random = np.random.default_rng(seed)
    ranks, rewards = random.integers(0, 5, (2, 25), np.uint32), random.normal(size=(actions, 25))
    tree = best_tree(ranks, rewards, depth, Context())
    assert earnings(tree, ranks, rewards) == pytest.approx(brute_force(ranks, rewards, depth))


def trial(n=2000, chance=0.5, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.normal(size=(n, 3)), columns=list("abc"))
    w = random.random(n) < (chance(X) if callable(chance) else chance)
    return X, 10 + X.b + 2 * w * (X.a > 0) + random.normal(size=n), w


def test_a_forest_answers_the_whole_workflow():
    X, y, w = trial()
    forest = CausalForest(n_estimators=300).fit(X, y, treatment=w, treatment_hat=0.5)
    covers(forest.average_effect(), 1)
    covers(forest.outcome_levels(), [10, 11, 0.1])
    assert forest.unadjusted_effect().estimate == pytest.approx(y[w].mean() - y[~w].mean())
    assert forest.heterogeneity_test().p_value < 0.001
    groups = forest.effect_groups(2).estimate
    assert groups.iloc[0] < 0.5 < 1.5 < groups.iloc[1]
    policy = forest.policy_tree(1, cost=1)
    assert np.mean((policy.predict(X) == "treat") == (X.a > 0)) > 0.95
    assert forest.gain_curve().table.estimate[5] == pytest.approx(1, abs=0.25)
    assert forest.importance().table.importance.argmax() == 0
    assert forest.along("a", [-1, 1]).table.estimate.tolist() == pytest.approx([0, 2], abs=0.6)


def test_a_small_known_chance_is_not_clipped():
    X, y, w = trial(3000, 0.005)
    forest = CausalForest(n_estimators=100).fit(X, y, treatment=w, treatment_hat=0.005)
    tau, lever = forest.predict(), w - 0.005
    expected = tau + lever / (0.005 * 0.995) * (y - forest.outcome_hat_ - tau * lever)
    np.testing.assert_allclose(forest.scores().iloc[:, 0], expected)


def test_poor_overlap_gives_a_labelled_estimand():
    X, y, w = trial(chance=lambda X: 0.5 * (X.c > -0.5))
    forest = CausalForest(n_estimators=200).fit(X, y, treatment=w, treatment_hat=0.5 * (X.c > -0.5))
    with pytest.warns(EstimationWarning, match="Poor overlap"):
        found = forest.average_effect()
    assert found.quantity == "ate_trimmed"
    covers(found, 1)


@pytest.mark.parametrize(("equalize", "truth"), [(False, 0.05), (True, 0.5)])
def test_unequal_clusters_have_a_stated_estimand(equalize, truth):
    random = np.random.default_rng(0)
    cluster = np.repeat(np.arange(400), [1, 19] * 200)
    small, w = cluster % 2 == 0, random.random(4000) < 0.5
    forest = CausalForest(n_estimators=100, equalize_cluster_weights=equalize)
    y = w * small + 0.1 * random.normal(size=4000)
    forest.fit(small[:, None], y, treatment=w, cluster=cluster, treatment_hat=0.5)
    covers(forest.average_effect(), truth)


@pytest.mark.parametrize("name", ["multi_arm", "instrumental", "gmm", "dose"])
def test_averages_of_arms_doses_and_instrumented_effects(name):
    case = make_case("causal" if name == "dose" else name, n=1500)
    if name == "dose":
        case.arguments["treatment"] = case.arguments["treatment"] / 2 + case.X.a.rename("w")
        case.y, case.truth = case.y + 4 * case.X.a, {"w": 4}
    kind = {"multi_arm": MultiArmCausalForest, "dose": CausalForest}.get(name, InstrumentalForest)
    forest = kind(n_estimators=200, **{"baseline": "none"} if name == "multi_arm" else {})
    found = case.fit(forest, cluster=np.arange(1500) // 3).average_effect()
    covers(found, list(case.truth.values()))
    assert np.all(found.std_error < 0.2)


def test_a_weak_instrument_of_mixed_sign_is_flagged():
    random = np.random.default_rng(0)
    X, (z, noise) = random.integers(-1, 2, (1500, 1)), random.normal(size=(2, 1500))
    forest = InstrumentalForest(n_estimators=200)
    forest.fit(X, noise, treatment=0.5 * X[:, 0] * z + noise, instrument=z).estimate()
    with pytest.warns(EstimationWarning, match="instrument is weak"):
        assert "concern" in set(forest.diagnose().table.verdict)


@pytest.mark.parametrize(
    "models", [None, {"outcome": LinearRegression(), "treatment": LogisticRegression()}]
)
def test_controls_remove_confounding_and_modify_nothing(models):
    X, y, w = trial(3000, lambda X: expit(X.b))
    forest = CausalForest(n_estimators=400, nuisance_model=models)
    covers(forest.fit(X[["a"]], y, treatment=w, controls=X[["b"]]).average_effect(), 1)
    assert forest.unadjusted_effect().estimate > 1.6
    assert list(forest.feature_names_in_) == ["a"]


def test_a_nuisance_model_never_sees_the_own_cluster():
    X, y, w = trial(300)
    twice = np.tile(np.arange(300), 2)
    forest = CausalForest(n_estimators=20, nuisance_model={"outcome": KNeighborsRegressor(1)})
    y = y.to_numpy()[twice]
    forest.fit(X.to_numpy()[twice], y, treatment=w[twice], cluster=twice, treatment_hat=0.5)
    assert not (forest.outcome_hat_ == y).any()

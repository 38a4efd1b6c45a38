"""Tests hold their size, and rules are no larger than the evidence."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cases import covers, people
from grf_pipeline import CausalForest, EstimationWarning
from grf_pipeline.inference import Effects
from grf_pipeline.inference.rules import roundest


def rejections(draw, replications=600):
    """The share of true nulls that the average rejects, from known nuisances."""
    p_values = []
    for seed in range(replications):
        y, w, chance, design = draw(np.random.default_rng(seed))
        fits = {"outcome_hat": y.mean(), "treatment_hat": chance, "effect": 0.0}
        if 0 < w.sum() < len(w):
            p_values.append(Effects.from_fitted(y, w, **fits, **design).average_effect().p_value)
    return np.mean(np.array(p_values) < 0.05)


def few_buyers(random):
    spend = (random.random(4000) < 0.004) * random.lognormal(4, 0.5, 4000)
    return spend, random.random(4000) < 0.05, 0.05, {}


def small_arm(random):
    return random.normal(size=400), np.arange(400) < 4, 0.01, {}


def uneven_clusters(random):
    cluster = np.repeat(np.arange(8), [5, 5, 10, 10, 20, 40, 80, 160])
    y = random.normal(size=8)[cluster] + random.normal(size=330)
    return y, (random.permutation(8) < 4)[cluster], 0.5, {"cluster": cluster}


@pytest.mark.parametrize("draw", [few_buyers, small_arm, uneven_clusters])
def test_a_true_null_is_seldom_rejected(draw):
    assert rejections(draw) < 0.075


@pytest.fixture(scope="module")
def no_effect():
    random, X = people(1800)
    forest = CausalForest(n_estimators=200, adaptive=False)
    return X, forest.fit(X, random.normal(size=1800), treatment=random.integers(0, 2, 1800))


def test_tiny_groups_are_rejected_one_time_in_twenty(no_effect):
    p_values = no_effect[1].average_effect(by=np.arange(1800) // 3).p_value
    assert 0.02 < (p_values < 0.05).mean() < 0.08


@pytest.mark.parametrize(
    "priority",
    [lambda f, X: f.predict(X), lambda f, X: f.predict(), lambda f, X: np.exp(f.predict(X))],
    ids=["in sample", "out of bag", "transformed"],
)
def test_a_fits_own_estimates_are_held_out_as_a_priority(no_effect, priority):
    X, forest = no_effect
    with pytest.warns(EstimationWarning, match="own estimate"):
        found = forest.rank_average_effect(priority(forest, X))
    np.testing.assert_allclose(found.estimate, forest.rank_average_effect().estimate)
    assert found.p_value.min() > 0.01


def test_a_constant_priority_gives_zero(no_effect):
    found = no_effect[1].rank_average_effect(np.ones(1800)).table
    assert found.estimate.tolist() == [0, 0]
    assert found.p_value.tolist() == [1, 1]


def test_lift_on_a_loss_keeps_the_sign_of_the_effect():
    random, X = people(800)
    w = random.integers(0, 2, 800)
    forest = CausalForest(n_estimators=60).fit(X, 2 * w - 10 + random.normal(size=800), treatment=w)
    covers(forest.outcome_levels(), [-10, -8, 0.2])


def policy(effect, seed=0, change=lambda X: X):
    random, X = people(3000, seed)
    w = random.integers(0, 2, 3000)
    y, X = effect(X) * w + random.normal(size=3000), change(X)
    return X, CausalForest(n_estimators=60).fit(X, y, treatment=w).policy_tree(2)


@pytest.mark.parametrize("seed", range(3))
def test_a_constant_gain_gives_treat_everyone(seed):
    assert policy(lambda X: 0.3, seed)[1].rules == ["everyone → treat"]


def test_one_real_split_gives_two_rules():
    rules = policy(lambda X: 2 * np.sign(X.b))[1].rules
    assert [rule.split()[0] for rule in rules] == ["b", "b"]


def test_rules_are_short_and_are_exactly_what_is_applied():
    X, found = policy(lambda X: np.where(X.a.between(-0.5, 1), 3, -3))
    new = pd.concat([X, people(3000, 1)[1]], ignore_index=True)
    chosen = pd.Series(found.predict(new))
    for rule in found.rules:
        condition, action = rule.split(" → ")
        assert " and " not in condition
        assert len(condition) < 20
        assert set(chosen[new.eval(condition)]) == {action}
    assert np.mean((chosen == "treat") == new.a.between(-0.5, 1)) > 0.97


def test_rules_name_levels_and_blanks():
    def change(X):
        return X.assign(a=X.a.mask(X.a > 0.5), b=np.where(X.b > 0, "north", "south"))

    X, found = policy(lambda X: np.where((X.a > 0.5) & (X.b > 0), 4, -2), change=change)
    (rule,) = (rule for rule in found.rules if rule.endswith("treat"))
    assert sorted(rule.removesuffix(" → treat").split(" and ")) == [
        "a is missing",
        "b in ['north']",
    ]
    np.testing.assert_array_equal(found.predict(X) == "treat", X.a.isna() & (X.b == "north"))


@given(st.floats(-1e12, 1e12), st.floats(1e-6, 1e6))
def test_the_roundest_threshold_lies_between_its_neighbours(low, gap):
    assert low <= roundest(low, low + gap) <= np.nextafter(low + gap, low)


def test_python_gets_the_checks_of_the_command():
    random, X = people(600)
    w, forest = random.integers(0, 2, 600), CausalForest(n_estimators=60)
    with pytest.warns(EstimationWarning, match="only 12 clusters"):
        forest.fit(X, X.a + w, treatment=w, cluster=np.arange(600) % 12)
    forest.fit(X, X.a + w + X.c, treatment=(w > 0) & (X.b > -0.5), treatment_hat=0.35)
    with pytest.warns(EstimationWarning, match="still differ"):
        forest.average_effect()

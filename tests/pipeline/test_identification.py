"""An average is given only for a population that the data identify, under that one's name."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cases import covers, people
from grf_pipeline import CausalForest, EstimationWarning, InputError, MultiArmCausalForest, load


def fit(X, y, w, **keywords):
    return CausalForest(n_estimators=200).fit(X, y, treatment=w, **keywords)


@pytest.mark.parametrize("adaptive", [True, False])
@pytest.mark.parametrize(
    "rule",
    [lambda X: X.a > 0, lambda X: X.a + X.b - X.c > 1, lambda X: X.a * X.b > 0],
    ids=["cutoff", "score", "quadrants"],
)
def test_a_rule_identifies_nothing(rule, adaptive):
    random, X = people(1500)
    forest = CausalForest(n_estimators=200, adaptive=adaptive)
    with pytest.warns(EstimationWarning, match="covariates decide the treatment"):
        forest.fit(X, 3 * X.a + rule(X) + random.normal(size=1500), treatment=rule(X))
    for target in (None, "all", "treated", "control", "trimmed", "overlap"):
        with pytest.raises(InputError, match="covariates decide the treatment"):
            forest.average_effect(target)
    for table in (forest.estimate(), forest.estimate(X[:3])):
        assert set(table.status) == {"no_overlap"}
        assert table.estimate.isna().all()


def test_a_lottery_in_a_small_segment_is_no_rule():
    random, X = people(4000)
    w = np.where(X.b > 1.3, random.random(4000) < 0.5, X.a > 0)
    found = fit(X, X.a + w * (1 + 2 * (X.b > 1.3)) + random.normal(size=4000), w).average_effect()
    assert found.quantity == "ate_trimmed"
    covers(found, 3)


def test_rows_that_are_never_treated_are_left_out_and_marked(tmp_path):
    random, X = people(3000)
    barred = X.a < -0.7
    w = ~barred & (random.random(3000) < 0.5)
    forest = fit(X, X.b + w * (1 + 5 * barred) + random.normal(size=3000), w)
    with pytest.warns(EstimationWarning, match=r"7\d\d of 3,000 rows have no counterpart"):
        assert forest.average_effect().quantity == "ate_trimmed"
    covers(forest.average_effect(), 1)
    covers(forest.average_effect("treated"), 1)
    assert set(forest.outcome_levels().table.quantity) >= {"level_trimmed"}
    for refused in ({"target": "all"}, {"target": "control"}, {"subset": barred}):
        with pytest.raises(InputError, match="identified"):
            forest.average_effect(**refused)
    groups = forest.average_effect(by=barred.rename("barred")).to_frame()
    assert groups[["quantity", "term"]].to_numpy().tolist() == [["ate", "barred = False"]]
    forest.save(tmp_path / "model")
    for table in (forest.estimate(), load(tmp_path / "model").estimate(X)):
        assert np.mean((table.status == "no_overlap") == barred) > 0.99


def test_a_few_treated_beside_a_large_pool_give_the_effect_on_the_treated():
    random, X = people(6000)
    w = (X.a > 1.2) & (random.random(6000) < 0.4)
    found = fit(X, 2 * X.a + 2 * w * (X.a > 0) + random.normal(size=6000), w).average_effect()
    assert found.quantity == "att"
    covers(found, 2)


@pytest.mark.parametrize("seed", range(3))
def test_ordinary_confounding_keeps_the_average_over_everyone(seed):
    random, X = people(1500, seed)
    w = random.random(1500) < expit(X.a)
    forest = fit(X, 2 * X.a + w + random.normal(size=1500), w)
    assert forest.average_effect().quantity == "ate"
    covers(forest.average_effect(), 1)
    assert set(forest.estimate().status) == {"ok"}


def test_each_arm_has_its_own_overlap():
    random, X = people(3000)
    arm = random.choice(["none", "mail", "call"], 3000)
    arm[(arm == "call") & (X.a < -0.5)] = "none"
    y = X.a + (arm == "mail") + 2 * (arm == "call") + random.normal(size=3000)
    found = MultiArmCausalForest(n_estimators=200).fit(X, y, treatment=arm).average_effect()
    assert found.quantity.to_dict() == {"call": "ate_trimmed", "mail": "ate"}
    covers(found, [2, 1])


def test_an_arm_that_follows_a_rule_does_not_hide_the_others():
    random, X = people(2000)
    arm = np.where(X.a > 1, "vip", random.choice(["control", "email"], 2000))
    y = X.a + (arm == "email") + random.normal(size=2000)
    forest = MultiArmCausalForest(n_estimators=100).fit(X, y, treatment=arm)
    with pytest.warns(EstimationWarning, match="effect of vip is left out"):
        found = forest.average_effect()
    assert found.table[["quantity", "term"]].to_numpy().tolist() == [["ate_trimmed", "email"]]
    covers(found, 1)


@pytest.mark.parametrize(
    "dose",
    [
        lambda X: X.a * X.b + X.c,
        lambda X: 1 + (X.a + X.b > 0),
        lambda X: np.digitize(X.a + X.b, [0, 1]),
    ],
    ids=["formula", "two values", "tiers"],
)
def test_a_dose_that_the_covariates_decide_identifies_nothing(dose):
    random, X = people(1500)
    with pytest.raises(InputError, match="covariates decide"):
        fit(X, X.a + dose(X) + random.normal(size=1500), dose(X)).average_effect()
    noisy = dose(X) + random.integers(0, 2, 1500)
    assert fit(X, random.normal(size=1500), noisy).average_effect().quantity == "ate"


def test_small_known_changes_of_a_large_dose_identify_its_effect():
    random, X = people(1000)
    price, discount = 100 + 30 * X.a, random.normal(size=1000)
    y = discount + random.normal(size=1000)
    covers(fit(X, y, price + discount, treatment_hat=price).average_effect(), 1)


def test_a_dose_that_does_not_vary_identifies_nothing_there():
    random, X = people(3000)
    dose = (X.a > -0.5) * random.gamma(4, 0.5, 3000)
    forest = fit(X, X.a + 2 * dose + random.normal(size=3000), dose)
    assert forest.average_effect().quantity == "ate_trimmed"
    covers(forest.average_effect(), 2)
    with pytest.raises(InputError, match="does not vary"):
        forest.average_effect(subset=X.a < -0.5)
    assert np.mean((forest.estimate().status == "no_overlap") == (dose == 0)) > 0.98


@pytest.mark.parametrize("form", ["text control", "text covariate", "numbered covariate"])
def test_a_column_that_is_constant_within_clusters_is_adjusted_for(form):
    random, X = people(4000)
    store, level = random.integers(0, 40, 4000), random.normal(size=40)
    w = random.random(4000) < np.where(level[store] > 0, 0.7, 0.3)
    column = pd.DataFrame(
        {"store": np.char.add("s", store.astype(str)) if "text" in form else store}
    )
    X, controls = (X, column) if "control" in form else (X.join(column), None)
    forest = fit(X, level[store] + random.normal(size=4000), w, cluster=store, controls=controls)
    covers(forest.average_effect(), 0)
    assert forest.average_effect().std_error < 0.05
    assert abs(forest.predict().mean()) < 0.12 < 0.5 < forest.unadjusted_effect().estimate


def test_matched_pairs_of_clusters_give_the_paired_test():
    random, X = people(2400)
    school = np.arange(2400) // 20
    pair, w = school // 2, school % 2
    y = 3 * random.normal(size=60)[pair] + random.normal(size=120)[school] + w
    strata = pd.DataFrame({"pair": pd.Categorical(pair)})
    found = fit(X, y, w, cluster=school, controls=strata).average_effect()
    differences = np.diff(y[::20].reshape(60, 2))
    assert found.estimate == pytest.approx(differences.mean(), abs=0.03)
    assert found.std_error == pytest.approx(differences.std(ddof=1) / np.sqrt(60), rel=0.1)


@pytest.mark.parametrize(
    ("restated", "role"),
    [
        (lambda y, w: (0.92 * y).round(2), "outcome"),
        (lambda y, w: np.log(y), "outcome"),
        (lambda y, w: 1 - w, "treatment"),
        (lambda y, w: np.where(w, "pill", "sugar"), "treatment"),
    ],
)
def test_a_covariate_that_restates_a_role_is_named(restated, role):
    random, X = people(400)
    w = random.integers(0, 2, 400)
    y = random.lognormal(3 + w / 5).round(2)
    with pytest.raises(InputError, match=f"'twin' restates the {role}"):
        fit(X.assign(twin=restated(y, w)), y, w)


def test_last_years_outcome_is_no_restatement():
    random, X = people(400)
    w = random.integers(0, 2, 400)
    covers(fit(X, 30 * X.a + w + random.normal(size=400), w).average_effect(), 1)

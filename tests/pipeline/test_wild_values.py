"""Wild cells, rare things and the bounds of an outcome."""

import numpy as np
import pandas as pd
import pytest

from cases import covers, people
from grf_pipeline import (
    CausalForest,
    EstimationWarning,
    InputError,
    MultiArmCausalForest,
    QuantileForest,
    RegressionForest,
    SurvivalForest,
    load,
)
from grf_pipeline.learners import blend
from grf_pipeline.tables.outliers import pull_in


@pytest.mark.parametrize("wild", [9999, -999])
@pytest.mark.parametrize("column", ["outcome", "dose", "covariate", "mean"])
def test_one_wild_cell_disturbs_other_rows_no_more_than_in_the_plain_forest(column, wild):
    random, X = people(400)
    w, truth = random.normal(size=400), 1 + X.b.to_numpy()
    y = truth * (1 if column == "mean" else w) + random.normal(size=400)
    {"dose": w}.get(column, y)[7] = y[7] if column == "covariate" else wild
    X.loc[7, "b"] = wild if column == "covariate" else X.b[7]
    kind, roles = (RegressionForest, {}) if column == "mean" else (CausalForest, {"treatment": w})
    adaptive, plain = (
        np.median(abs(kind(n_estimators=200, adaptive=on).fit(X, y, **roles).predict() - truth))
        for on in (True, False)
    )
    assert adaptive <= plain


def test_a_wild_outcome_is_named_and_still_counts_in_averages():
    random, X = people(500)
    w, y = np.arange(500) % 2, random.normal(size=500)
    y[7] = 9999
    with pytest.warns(EstimationWarning, match="9999 in data row 8"):
        forest = CausalForest(n_estimators=60).fit(X, y, treatment=w, treatment_hat=0.5)
    assert forest.average_effect().estimate == pytest.approx(9999 / 250, abs=0.5)
    covers(forest.average_effect(), 0)


def test_rare_events_and_skewed_spending_are_not_wild():
    random = np.random.default_rng(0)
    for column in (np.arange(5000) < 3, random.lognormal(0, 1, 5000), random.poisson(0.01, 5000)):
        np.testing.assert_array_equal(pull_in(column * 1.0), column)


@pytest.mark.parametrize("constant", [0, 100])
def test_a_segment_whose_outcome_never_varies_has_no_effect(constant, tmp_path):
    random, X = people(3000)
    w, buys = random.integers(0, 2, 3000), X.a > -0.5
    y = np.where(buys, (random.random(3000) < 0.2 + 0.2 * w) * random.gamma(4, 5, 3000), constant)
    forest = CausalForest(n_estimators=200).fit(X, y, treatment=w)
    forest.save(tmp_path / "model")
    for effects in (forest.predict(), load(tmp_path / "model").predict(X)):
        assert np.mean(effects[X.a < -0.6] == 0) > 0.99
        assert np.mean(effects[X.a > -0.3] == 0) < 0.01
        assert effects[buys].mean() == pytest.approx(4, abs=1.5)


@pytest.mark.parametrize("kind", [CausalForest, MultiArmCausalForest])
def test_effects_on_a_chance_and_their_intervals_stay_within_one(kind):
    random, X = people(1500)
    w = random.integers(0, 2, 1500)
    y = (2 * w - 1) * (X.a + X.b) > random.logistic(size=1500) / 2
    table = kind(n_estimators=100).fit(X, y, treatment=w).estimate()
    assert 0.9 < table[["estimate", "ci_low", "ci_high"]].abs().max().max() <= 1


def test_a_weight_that_swamps_the_others_is_named():
    random, X = people(600)
    w, y, weights = random.integers(0, 2, 600), random.normal(size=600), np.ones(600)
    forest, weights[4] = CausalForest(n_estimators=60), 9999
    with pytest.raises(InputError, match="9999 in data row 5"):
        forest.fit(X, y, treatment=w, sample_weight=weights)
    weights[4], y[4] = 300, 2
    with pytest.warns(EstimationWarning, match="row 5 has 33% of all the sample weight"):
        assert forest.fit(X, y, treatment=w, sample_weight=weights).average_effect().p_value > 0.05


@pytest.mark.parametrize("step", [0, 3])
def test_the_level_comes_from_all_rows_and_not_only_the_judged_ones(monkeypatch, step):
    monkeypatch.setattr(blend, "MOST_JUDGING_ROWS", 500)
    random, X = people(10_000)
    w = random.integers(0, 2, 10_000)
    y = (w - 0.5) * step * np.sign(X.a) * (X.b > 0) + random.normal(size=10_000)
    forest = CausalForest(n_estimators=200).fit(X, y, treatment=w, treatment_hat=0.5, outcome_hat=0)
    found = forest.average_effect()
    assert abs(forest.predict().mean() - found.estimate) < found.std_error / 3


def test_survival_is_learnt_from_rare_events():
    random, X = people(4000)
    death, end = random.exponential(np.where(X.a > 0.5, 20, 500)), random.uniform(0, 6, 4000)
    forest = SurvivalForest(times=[5], n_estimators=100)
    found = forest.fit(X, np.minimum(death, end), event=death <= end).predict()
    means = found[X.a > 0.5].mean(), found[X.a <= 0.5].mean()
    assert means == pytest.approx(np.exp([-5 / 20, -5 / 500]), abs=0.04)


@pytest.mark.parametrize("others", [["mainland"], list("pqrstu")])
def test_a_rare_level_that_holds_the_whole_effect_is_found_and_ranked_first(others):
    random, X = people(4000)
    w, island = random.integers(0, 2, 4000), random.random(4000) < 0.03
    X["region"] = np.where(island, "island", random.choice(others, 4000))
    y = X.a + 3 * w * island + random.normal(size=4000)
    forest = CausalForest(n_estimators=200).fit(X, y, treatment=w)
    assert forest.predict(X[island]).mean() == pytest.approx(3, abs=0.7)
    assert abs(forest.predict()[~island].mean()) < 0.1
    for method in ("splits", "refit"):
        assert forest.importance(method).table.importance.argmax() == 3


def test_the_quantiles_of_counts_have_intervals():
    random, X = people(1000)
    table = QuantileForest(n_estimators=100).fit(X, random.poisson(1.2, 1000)).estimate().dropna()
    assert (table.ci_low < table.ci_high).all()
    assert (table.std_error > 0).all()
    truth = pd.Series({"q0.1": 0, "q0.5": 1, "q0.9": 3})[table.parameter].to_numpy()
    assert np.mean((table.ci_low <= truth) & (truth <= table.ci_high)) > 0.93

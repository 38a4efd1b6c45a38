"""Summaries of a partitioned table equal those of its rows, and hold on awkward designs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from cases import covers, people
from grf_pipeline import (
    CausalForest,
    CausalSurvivalForest,
    EstimationWarning,
    InputError,
    InstrumentalForest,
    MultiArmCausalForest,
)
from grf_pipeline.inference import Effects
from grf_pipeline.tables.pooling import Cells, _collapse, _merge, _stand_ins

SMALL = {"max_growing_rows": 500, "n_estimators": 60}
ROWS = 12_000


@settings(max_examples=25)
@given(st.integers(1, 200), st.integers(1, 5), st.integers(0, 2**32))
def test_stand_ins_keep_each_units_sums_of_products(rows, width, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(rows, width)) * 10.0 ** random.integers(-3, 4, width) + 5
    values[:, -1] = values[:, 0] * 2  # collinear
    units, weights = random.integers(0, 6, rows).astype(np.uint64), random.random(rows) + 0.1
    parts = [
        Cells(
            [],
            list("abcde")[:width],
            units[at],
            weights[at],
            np.ones((len(at), 2)),
            values[at],
            None,
        )
        for at in np.array_split(np.arange(rows), min(rows, 3))
    ]
    pooled = _stand_ins(_merge([_collapse(part, spread=True) for part in parts]))

    def sums(columns, weights, units):
        design = np.column_stack([np.ones(len(weights)), *columns])
        return np.einsum("i,ia,ib,ig->gab", weights, design, design, units[:, None] == np.arange(6))

    found = sums(pooled.columns.values(), pooled.weights, pooled.units)
    np.testing.assert_allclose(found, sums(values.T, weights, units), rtol=1e-7, atol=1e-7)
    assert pooled.sizes[0].sum() == pytest.approx(rows)


@pytest.fixture(scope="module", params=["rows", "weighted clusters"])
def twins(request):
    """A partitioned fit, and the summaries of the same fits with all the rows in memory."""
    random, X = people(ROWS)
    chance, design = expit(X.a / 2), {}
    w, X["kind"] = (
        (random.random(ROWS) < chance).rename("treatment"),
        random.choice(list("xyz"), ROWS),
    )
    y = 3 + X.a + w * (1 + X.b) + random.normal(size=ROWS)
    if request.param != "rows":
        design = {"cluster": random.integers(0, 80, ROWS), "sample_weight": random.random(ROWS)}
    forest = CausalForest(**SMALL).fit(X, y, treatment=w, treatment_hat=chance, **design)
    fits = {"outcome_hat": forest.outcome_hat_, "treatment_hat": chance, "effect": forest.predict()}
    return X, forest, Effects.from_fitted(y, w, **fits, **design), bool(design)


@pytest.mark.parametrize(
    "ask",
    [
        *(
            lambda e, X, target=target: e.average_effect(target)
            for target in (None, "treated", "control", "overlap")
        ),
        lambda e, X: e.average_effect(by=X[["kind"]], subset=X.c > 0),
        lambda e, X: e.average_effect(by=(X.c * 10).round().clip(-20, 20)),
        lambda e, X: e.outcome_levels(),
        lambda e, X: e.best_linear_projection(X[["b", "kind"]]),
        lambda e, X: e.best_linear_projection(X.b.mask(X.c > 1), "overlap", X.a > 0),
    ],
)
def test_pooled_summaries_are_those_of_the_rows(twins, ask):
    X, forest, whole, clustered = twins
    found, expected = (ask(own, X).table for own in (forest, whole))
    assert found.quantity.equals(expected.quantity)
    assert found.term.str.removeprefix("treatment = ").equals(expected.term)
    np.testing.assert_allclose(found.estimate, expected.estimate, rtol=1e-8)
    # Rows are merged into at least 1,000 units, and so errors move by up to 2% × 3.5.
    np.testing.assert_allclose(
        found.std_error, expected.std_error, rtol=0.02 if clustered else 0.08
    )


def test_rankings_on_a_grid_are_close_to_those_of_the_rows(twins):
    X, forest, whole, _ = twins
    found, expected = (own.rank_average_effect(X.b).table for own in (forest, whole))
    np.testing.assert_allclose(found.estimate, expected.estimate, rtol=0.01)
    np.testing.assert_allclose(found.std_error, expected.std_error, rtol=0.25)
    np.testing.assert_allclose(forest.scores(), whole.scores())


def test_held_out_tests_and_decisions_find_the_heterogeneity(twins):
    X, forest, _, _ = twins
    assert forest.heterogeneity_test().p_value < 1e-6
    assert (np.diff(forest.effect_groups().estimate) > 0.3).all()
    calibration = forest.calibration_test()
    assert abs(calibration.estimate["mean"] - 1) < 3.5 * calibration.std_error["mean"]
    assert calibration.p_value["differential"] < 1e-6
    gains = forest.gain_curve(cost=1 + X.c**2).table
    assert gains.estimate.iloc[5] > 0.8 * gains.estimate.iloc[-1]
    policy = forest.policy_tree(1, cost=1)
    assert np.mean((policy.predict() == "treat") == (X.b > 0)) > 0.9
    assert abs(policy.estimate["against control for all"] - 0.4) < 0.1
    with pytest.warns(EstimationWarning, match="own estimate"):
        assert (forest.rank_average_effect(forest.predict(X)).p_value < 1e-6).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_constant_effect_shows_no_heterogeneity(seed):
    random, X = people(ROWS, seed)
    w = random.random(ROWS) < expit(X.a)
    forest = CausalForest(**SMALL).fit(X, X.a + w + random.normal(size=ROWS), treatment=w)
    covers(forest.average_effect(), 1)
    assert forest.heterogeneity_test().p_value > 0.002


def test_rows_outside_the_overlap_are_counted_and_left_out():
    random, X = people(ROWS)
    w = (random.random(ROWS) < 0.5) & (X.a < 0.8)
    forest = CausalForest(**SMALL).fit(X, X.a + w + random.normal(size=ROWS), treatment=w)
    with pytest.warns(EstimationWarning, match=r"2,\d\d\d of 12,000 rows have no counterpart"):
        average = forest.average_effect()
    assert average.quantity == "ate_trimmed"
    covers(average, 1)
    covers(forest.average_effect("treated"), 1)
    outside = forest.estimate().status == "no_overlap"
    assert np.mean(outside == (X.a > 0.8)) > 0.98
    assert outside.equals(forest.scores().iloc[:, 0].isna())


def test_strata_of_clusters_are_absorbed_in_every_row():
    random, X = people(ROWS)
    X["store"] = (store := random.integers(0, 40, ROWS)).astype(str).astype(object) + "th"
    pull = random.normal(size=40)[store]
    w = random.random(ROWS) < expit(pull)
    y = 2 * pull + w + random.normal(size=ROWS)
    covers(CausalForest(**SMALL).fit(X, y, treatment=w, cluster=store).average_effect(), 1)


def test_a_dose_with_controls():
    random, X = people(ROWS)
    dose = X.c + random.normal(size=ROWS) * np.exp(X.a / 3)
    y = 2 * X.c + dose * (1 + X.a) + random.normal(size=ROWS)
    forest = CausalForest(**SMALL).fit(X[["a", "b"]], y, treatment=dose, controls=X.c)
    covers(forest.average_effect(), 1)
    covers(forest.best_linear_projection("a"), [1, 1])
    slope = np.polyfit(dose, y, 1)[0]
    assert forest.unadjusted_effect().estimate == pytest.approx(slope)


def test_arms():
    random, X = people(ROWS)
    arm = pd.Series(random.choice(["none", "mail", "call"], ROWS))
    y = X.a + (arm == "mail") + 2 * (arm == "call") * (X.b > 0) + random.normal(size=ROWS)
    forest = MultiArmCausalForest(**SMALL).fit(X, y, treatment=arm)
    for target in (None, "overlap"):
        covers(forest.average_effect(target), [1, 1])
    covers(forest.average_effect(by=X.b > 0), [0, 1, 2, 1])
    means = y.groupby(arm).mean()
    np.testing.assert_allclose(forest.unadjusted_effect().estimate, means[:2] - means["none"])
    assert forest.outcome_levels().table.quantity.tolist().count("level") == 3
    chosen = forest.policy_tree(1).predict(X)
    assert np.mean(chosen == np.where(X.b > 0, "call", "mail")) > 0.95


@pytest.mark.parametrize("binary", [True, False])
def test_an_instrument(binary):
    random, X = people(ROWS)
    z, hidden = random.integers(0, 2, ROWS), random.normal(size=ROWS)
    w = 1.5 * z + hidden - 0.7
    w = w > 0 if binary else w
    y = w * (1 + X.a) + hidden + random.normal(size=ROWS)
    forest = InstrumentalForest(**SMALL).fit(X, y, treatment=w, instrument=z)
    covers(average := forest.average_effect(), 1)
    assert forest.scores().iloc[:, 0].mean() == pytest.approx(average.estimate)
    covers(forest.best_linear_projection("a"), [1, 1])
    covers(forest.unadjusted_effect(), 1)
    assert forest.heterogeneity_test().p_value < 1e-6
    assert forest.diagnose().table.set_index("check").value["overall first-stage F"] > 3000
    with pytest.raises(InputError, match="no average over everyone"):
        forest.average_effect("all")


def test_an_instrument_that_is_weak_only_in_the_core_gives_no_warning(recwarn):
    random, X = people(40_000)
    z, hidden = random.integers(0, 2, 40_000), random.normal(size=40_000)
    w = 0.08 * z + hidden
    forest = InstrumentalForest(**SMALL).fit(X, w + hidden, treatment=w, instrument=z)
    covers(forest.average_effect(), 1)
    assert not [own for own in recwarn if "instrument is weak" in str(own.message)]


def test_censored_times():
    random, X = people(ROWS)
    w = random.integers(0, 2, ROWS)
    life, lost = random.exponential(1 + w), random.exponential(2 * np.exp(X.a / 2))
    forest = CausalSurvivalForest(horizon=1.5, **SMALL)
    forest.fit(X, np.minimum(life, lost), treatment=w, event=life <= lost)
    covers(forest.average_effect(), 2 * (1 - np.exp(-0.75)) - (1 - np.exp(-1.5)))


def test_rows_beyond_a_core_without_censoring_are_not_taken_for_events():
    random, X = people(ROWS)
    w, event = random.integers(0, 2, ROWS), np.ones(ROWS, bool)
    life = 1 + w + random.uniform(0, 0.1, ROWS)
    forest = CausalSurvivalForest(horizon=2.099, **SMALL)
    core = forest.fit(X, life, treatment=w, event=event)._model.table.core_rows
    lost = np.setdiff1d(np.flatnonzero(w), core)[:100]
    life[lost], event[lost] = 1.5, False
    assert abs(forest.fit(X, life, treatment=w, event=event).average_effect().estimate - 1) < 0.003


def test_rows_that_are_rarely_uncensored_are_named():
    random, X = people(ROWS)
    life, lost = random.exponential(3, ROWS), random.exponential(0.3, ROWS)
    with pytest.warns(EstimationWarning, match="staying uncensored.*random sample"):
        CausalSurvivalForest(horizon=1.3, **SMALL).fit(
            X, np.minimum(life, lost), treatment=random.integers(0, 2, ROWS), event=life <= lost
        )

"""Arms, rows and columns are matched as the user meant them."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cases import covers, people
from grf_pipeline import (
    CausalForest,
    InputError,
    LocalGMM,
    MultiArmCausalForest,
    RegressionForest,
    load,
)
from grf_pipeline.inference import Effects

CHANCES = {"none": 0.7, "email": 0.2, "coupon": 0.1}


def campaign(chances, names=tuple(CHANCES)):
    random, X = people(1500)
    arm = random.choice(3, 1500, p=list(CHANCES.values()))
    y = X.a + np.array([0, 1, 3])[arm] + random.normal(size=1500)
    forest = MultiArmCausalForest(n_estimators=60)
    return forest.fit(X, y, treatment=np.array(names)[arm], treatment_hat=chances)


@pytest.mark.parametrize(
    "chances",
    [
        CHANCES,
        pd.Series(CHANCES),
        pd.DataFrame(CHANCES, range(1500)).rename(columns=str.title),
        CHANCES | {"email": np.full(1500, 0.2)},
        [0.1, 0.2, 0.7],
    ],
    ids=["mapping", "series", "table", "mixed", "sorted"],
)
def test_chances_are_matched_by_name_and_the_baseline_is_named(chances):
    forest = campaign(chances)
    found = forest.average_effect()
    np.testing.assert_array_equal(forest.treatment_hat_[0], [0.1, 0.2, 0.7])
    covers(found, [3, 1])
    assert set(found.table.baseline) == set(forest.estimate().baseline) == {"none"}


@pytest.mark.parametrize(
    ("chances", "message"),
    [
        ([0.7, 0.2, 0.1], "'coupon' a chance of 0.7.*in the order"),
        (np.tile([0.2, 0.1, 0.7], (1500, 1)), "in the order"),
        ({"none": 0.7, "mail": 0.2, "coupon": 0.1}, "but the arms are"),
    ],
)
def test_chances_that_cannot_be_those_of_the_arms_are_refused(chances, message):
    with pytest.raises(InputError, match=message):
        campaign(chances)


@pytest.mark.parametrize("first", ["Control", "placebo", "No E-Mail", "control_group", "a"])
def test_an_untreated_arm_is_the_baseline(first):
    assert (
        campaign(None, (first, "b", "c") if first == "a" else (first, "A", "B")).baseline_ == first
    )


def test_the_chance_of_the_wrong_arm_gives_no_average():
    random, X = people(1000)
    w = random.random(1000) < 0.2
    forest = CausalForest(n_estimators=60).fit(X, X.a + w, treatment=w, treatment_hat=0.8)
    with pytest.raises(InputError, match=r"chance of 0\.8 on average"):
        forest.average_effect()


@pytest.fixture(scope="module")
def customers():
    random, table = people(1200)
    table.index = pd.Index([f"c{number}" for number in random.permutation(1200)], name="customer")
    table["region"], w = random.choice(["west", "east", "north"], 1200), random.random(1200) < 0.5
    y = table.a + w * (1 + 2 * (table.region == "west")) + random.normal(size=1200)
    w = pd.Series(w, table.index, name="w")
    return table, y, w, CausalForest(n_estimators=100).fit(table, y, treatment=w)


def test_inputs_are_aligned_on_their_index_and_results_carry_it(customers, tmp_path):
    X, y, w, forest = customers
    shuffled = CausalForest(n_estimators=100).fit(X, y.sort_values(), treatment=w.sort_index())
    assert_frame_equal(shuffled.estimate(), forest.estimate())
    forest.save(tmp_path / "model")
    for model in (forest, load(tmp_path / "model")):
        assert model.estimate().index.equals(X.index)
        assert model.scores().index.equals(X.index)
        assert model.estimate(X.iloc[[9, 4]]).index.equals(X.index[[9, 4]])
        covers(model.average_effect(subset=(X.region == "west").sort_index()), 3)
        with pytest.raises(InputError, match="index of subset differs"):
            model.average_effect(subset=(X.a > 0).reset_index(drop=True))
    with pytest.raises(InputError, match="index of outcome differs from that of X"):
        CausalForest().fit(X, y.reset_index(drop=True), treatment=w)


def test_a_dask_frame_is_matched_by_column_name():
    random, X = people(300)
    y = X.a + random.normal(size=300)
    forest = RegressionForest(n_estimators=60).fit(dd.from_pandas(X, 2), y)
    expected = RegressionForest(n_estimators=60).fit(X, y).predict(X)
    np.testing.assert_array_equal(forest.predict(X[["c", "a", "b"]]), expected)


def test_groups_and_projections_take_names_and_categories(customers):
    X, _, _, forest = customers
    groups = forest.average_effect(by="region")
    assert_frame_equal(groups.table, forest.average_effect(by=X.region).table)
    covers(groups, [1, 1, 3])
    coded = X.region.map({"east": 10, "north": 20, "west": 70}).astype("category")
    for columns, last in (("region", "west"), (X[["region"]], "west"), (coded, "70")):
        found = forest.best_linear_projection(columns)
        assert found.table.term.iloc[-1] == f"region = {last}"
        covers(found, [1, 0, 2])
    with pytest.raises(InputError, match="Did you mean 'region'"):
        forest.average_effect(by="regoin")


def test_no_seed_draws_one_and_records_it(tmp_path):
    random, X = people(200)
    y = random.normal(size=200)
    first, second = (RegressionForest(n_estimators=20, random_state=None).fit(X, y) for _ in "ab")
    assert not np.array_equal(first.predict(X), second.predict(X))
    first.save(tmp_path / "model")
    again = RegressionForest(n_estimators=20, random_state=load(tmp_path / "model").random_state_)
    np.testing.assert_array_equal(again.fit(X, y).predict(X), first.predict(X))


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(5, 45, name="line"),
        pd.CategoricalIndex(pd.cut(range(40), 40)),
        pd.MultiIndex.from_arrays([[1, "a"] * 20, range(40)], names=["kind", "number"]),
        pd.date_range("2024-01-01", periods=40, tz="Europe/Berlin"),
    ],
    ids=["range", "intervals", "mixed", "dates"],
)
def test_any_index_survives_storage(index, tmp_path):
    X = people(40)[1].set_axis(index)
    RegressionForest(n_estimators=20).fit(X, X.a).save(tmp_path / "model")
    found = load(tmp_path / "model").estimate().index
    assert found.names == index.names
    assert_frame_equal(*(own.to_frame(index=False).astype(str) for own in (found, index)))


def test_uniform_weights_adjust_for_categories_and_blanks():
    random, X = people(2000)
    X = X.assign(a=X.a.mask(X.b > 1), c=np.where(X.c > 0, "high", "low"))
    risk = X.a.isna() * 1.0 + (X.c == "high")
    w = random.random(2000) < 0.2 + 0.3 * risk
    found = LocalGMM("causal").fit(X, 3 * risk + w + random.normal(size=2000), treatment=w)
    assert found.predict()[0] == pytest.approx(1, abs=0.15)


def test_fitted_values_are_matched_by_their_index():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(200, 2)), [f"r{i}" for i in range(200)], ["y", "fit"])
    treated = pd.Series(random.integers(0, 2, 200), rows.index)

    def scores(fit):
        fits = {"outcome_hat": fit, "treatment_hat": 0.5, "effect": 0.0}
        return Effects.from_fitted(rows.y, treated, **fits).scores()

    pd.testing.assert_frame_equal(scores(rows.fit[::-1]), scores(rows.fit))
    assert scores(rows.fit).index.equals(rows.index)
    with pytest.raises(InputError, match="index of outcome_hat differs"):
        scores(rows.fit.reset_index(drop=True))

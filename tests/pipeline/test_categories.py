"""Text, category and date columns as covariates."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.base import clone

from cases import MOMENTS, make_case, make_estimator
from grf_kernels.grow.sampling import GROWS
from grf_pipeline import EstimationWarning, InputError, LocalGMM, RegressionForest, load
from grf_pipeline.weightings.forest import blocks


def shops(n=1500, levels=30):
    random = np.random.default_rng(0)
    codes, effects = random.integers(0, levels, n), random.normal(size=levels)
    X = pd.DataFrame({"shop": [f"s{code}" for code in codes], "x": random.normal(size=n)})
    truth = effects[codes] + X.x.to_numpy()
    return X, truth + random.normal(size=n), truth


def fit(X, y, **options):
    return RegressionForest(**{"n_estimators": 100, "adaptive": False} | options).fit(X, y)


def test_levels_are_found_and_noise_does_not_crowd_them_out():
    X, y, truth = shops(3000)
    noisy = X.assign(noise=pd.Categorical(np.random.default_rng(1).integers(0, 1000, 3000)))
    errors = [np.mean((fit(own, y, n_estimators=400).predict() - truth) ** 2) for own in (X, noisy)]
    assert errors[0] < 0.15
    assert errors[1] < 1.15 * errors[0]


def test_spelling_order_and_type_change_nothing():
    X, y, _ = shops()
    expected, names = fit(X, y).predict(), sorted(set(X.shop), reverse=True)
    for other in (
        X.assign(
            shop=X.shop.map(
                dict(
                    zip(
                        names,
                        "いろはにほへとちりぬるをわかよたれそつねならむうゐのおくやま",
                        strict=True,
                    )
                )
            )
        ),
        X.assign(shop=pd.Categorical(X.shop, [*names, "unused"], ordered=True)),
        X.assign(shop=pd.Categorical(X.shop.str[1:].astype(int))),
        pa.table({"shop": pa.array(X.shop).dictionary_encode(), "x": X.x}),
    ):
        np.testing.assert_array_equal(fit(other, y).predict(), expected)


def test_honest_outcomes_do_not_move_the_order(monkeypatch):
    drawn, draw = [], blocks._draw_roles
    monkeypatch.setattr(blocks, "_draw_roles", lambda *a: drawn.append(draw(*a)) or drawn[-1])
    X, y, _ = shops()
    before = fit(X, y, n_estimators=2).tree_rules(0)
    assert "shop in [" in before
    assert fit(X, np.where(drawn[0][0] & GROWS, y, -9 * y), n_estimators=2).tree_rules(0) == before


@pytest.mark.parametrize("mtry", [1, None])
def test_the_table_of_a_tree_reproduces_its_leaves(mtry):
    X, y, _ = shops(600, 12)
    X = X.assign(shop=X.shop.mask(X.index % 9 == 0), a=0, b=0, c=0)
    forest = fit(X, y, n_estimators=2, mtry=mtry)
    table = forest.tree_table(1)
    for row, leaf in zip(X[:150].itertuples(), forest.apply(X)[:, 1], strict=False):
        node = table.iloc[0]
        while pd.isna(node.leaf):
            value = getattr(row, node.covariate)
            if pd.isna(value):
                left = node.missing == "left"
            else:
                left = value in node.levels if node.covariate == "shop" else value <= node.threshold
            node = table.iloc[node.left if left else node.right]
        assert node.leaf == leaf


def test_an_unseen_level_is_a_blank_and_blanks_are_average():
    X, y, truth = shops()
    forest, middle = fit(X, y), np.quantile(truth - X.x, [0.25, 0.75])
    with pytest.warns(EstimationWarning, match="unseen in training in 1 query"):
        unseen, blank = forest.predict(pd.DataFrame({"shop": ["new", None], "x": 0.0}))
    assert middle[0] < unseen == blank < middle[1]
    assert list(forest.along("shop", ["s3", "s4"]).table.value) == ["s3", "s4"]


@pytest.mark.parametrize("name", [name for name in MOMENTS if name != "local_linear"])
def test_every_forest_takes_categories_on_every_back_end(name, client, tmp_path):
    case = make_case(name, n=400)
    case.X["a"] = pd.cut(case.X.a, 4, labels=list("pqrs"))
    forest = case.fit(make_estimator(case, "forest", min_node_size=5))
    forest.save(tmp_path / "model")
    assert forest.feature_importances_[0] > 0
    for other in (load(tmp_path / "model"), case.fit(clone(forest).set_params(client=client))):
        np.testing.assert_array_equal(other.predict(case.X[::-7]), forest.predict(case.X[::-7]))


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%d%b%Y", "%Y/%m/%d", "%b %d, %Y", None]
)
def test_dates_are_ordered_however_they_are_written(form):
    days = np.random.default_rng(0).integers(0, 900, 300)
    dates = pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D"), name="day")
    forest = fit(dates.dt.strftime(form) if form else dates.dt.date, days > 400)
    np.testing.assert_array_equal(forest.predict(dates), fit(days, days > 400).predict(days))
    assert forest.tree_rules(0).startswith("if day <= 2022-0")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "lots", "4"], "text in data row 3: 'lots'"),
        (["1%", "2%", "3%", "4%"], "must hold numbers"),
        (["01/02/2024", "03/04/2024"] * 2, "whether the day or the month comes first"),
        (["2024-01-02", "soon", "2024-03-04", "2024-03-04"], "'soon' in data row 2"),
    ],
)
def test_a_doubtful_column_never_turns_categorical(cells, message):
    with pytest.raises(InputError, match=message):
        fit(pd.DataFrame({"x": cells}), [1, 2, 3, 4])


def test_unicode_twins_are_one_level():
    forest = fit(pd.DataFrame({"city": ["São Paulo", "Oslo"] * 50}), [1, 0] * 50)
    assert forest.predict(pd.DataFrame({"city": ["Sa\u0303o\u00a0Paulo "]})) == pytest.approx(1)


def test_distances_refuse_categories():
    with pytest.raises(InputError, match="'shop' is categorical"):
        LocalGMM("mean", weighting="knn").fit(*shops()[:2])

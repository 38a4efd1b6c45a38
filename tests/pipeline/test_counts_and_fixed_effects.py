"""A table of counts against its expansion, and absorbed levels against their dummies."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from grf_pipeline import CausalForest, InputError, InstrumentalForest, LocalGMM, load


def counted_table():
    random = np.random.default_rng(0)
    levels = {"age": range(6), "region": list("abc"), "w": [0, 1], "y": [0, 1]}
    table = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    table["count"] = random.poisson(20 + 4 * table.age * table.w * table.y) * (table.index != 5)
    return table.set_axis(table.index[::-1] * 2)


@pytest.mark.parametrize("options", [{}, {"max_growing_rows": 1000}])
def test_counts_give_what_the_expanded_table_does(options, tmp_path):
    table, columns = counted_table(), ["age", "region"]
    long = table.loc[table.index.repeat(table["count"])].reset_index(drop=True)
    model, expanded = (CausalForest(n_estimators=50, **options) for _ in range(2))
    model.fit(table[columns], table.y, treatment=table.w, frequency=table["count"])
    expanded.fit(long[columns], long.y, treatment=long.w)
    assert_frame_equal(model.average_effect().table, expanded.average_effect().table)
    assert_frame_equal(
        model.average_effect(by=table.age > 2).table, expanded.average_effect(by=long.age > 2).table
    )
    assert_frame_equal(model.estimate(), expanded.estimate(table[columns]))
    model.save(tmp_path / "model")
    assert_frame_equal(load(tmp_path / "model").estimate(), model.estimate())


def test_faults_in_a_table_of_counts_name_its_own_rows():
    table, forest = counted_table().reset_index(drop=True), CausalForest()
    with pytest.raises(InputError, match=r"is 0\.5 in data row 1\..*sample_weight"):
        forest.fit(table[["age"]], table.y, treatment=table.w, frequency=np.full(72, 0.5))
    blank = table.y.mask(table.index == 8)
    with pytest.raises(InputError, match=r"data row 9\b"):
        forest.fit(table[["age"]], blank, treatment=table.w, frequency=table["count"])


def workers_in_firms(rows, seed=0):
    """Both sets of levels, and a bent function of a covariate, move the treatment and outcome."""
    random = np.random.default_rng(seed)
    levels = pd.DataFrame({"worker": np.arange(rows) // 4, "firm": random.integers(40, size=rows)})
    hidden = random.normal(size=rows)[levels.worker] + random.normal(size=40)[levels.firm]
    X = random.normal(size=(rows, 3)) + np.outer(hidden, [0.5, 0, 0])
    push, effect = hidden + 2 * np.cos(X[:, 0]), 1 + 2 * (X[:, 1] > 0)
    offer = random.normal(size=rows)
    treated = push + 2 * offer > 1
    return X, 2 * push + effect * treated + random.normal(size=rows), treated, offer, levels


def test_a_partitioned_table_absorbs_levels_that_span_its_partitions(monkeypatch):
    X, y, treated, _, levels = workers_in_firms(6000)
    order = np.random.default_rng(0).permutation(6000)
    X, y, treated, levels = X[order], y[order], treated[order], levels.iloc[order].to_numpy()
    model = CausalForest(n_estimators=100, max_growing_rows=500)
    found = model.fit(X, y, treatment=treated, fixed_effects=levels).average_effect()
    assert model._model.table_rows and abs(found.estimate - 2) < 3 * found.std_error < 0.2
    low, high = pd.Series(model.predict()).groupby(X[:, 1] > 0).mean()
    assert high - low == pytest.approx(2, abs=0.25)

    monkeypatch.setattr("grf_pipeline.model.local_specification.PAPER_ROWS", 1000)
    given = {"regressors": np.column_stack([treated, X]), "fixed_effects": levels}
    whole = LocalGMM("linear", weighting="uniform").fit(None, y, **given)
    lazy = LocalGMM("linear", weighting="uniform").fit(None, da.from_array(y), **given)
    assert lazy._model.table_rows
    ours, theirs = (own.estimate(np.empty((1, 0)))[1:] for own in (lazy, whole))
    assert ours.estimate.tolist() == pytest.approx(theirs.estimate.tolist())
    assert ours.std_error.tolist() == pytest.approx(theirs.std_error.tolist(), rel=0.02)


def test_least_squares_with_absorbed_levels_equals_that_with_dummies():
    X, y, treated, _, levels = workers_in_firms(600)
    regressors, weights = np.column_stack([treated, X]), 1 + np.arange(600) % 3
    model = LocalGMM("linear", weighting="uniform")
    model.fit(None, y, regressors=regressors, fixed_effects=levels, sample_weight=weights)
    design = np.hstack([regressors, pd.get_dummies(levels.astype(str))]).astype(float)
    expected = np.linalg.lstsq(design * weights[:, None] ** 0.5, y * weights**0.5)[0]
    assert model.predict()[0, 1:] == pytest.approx(expected[:4])


def test_a_forest_absorbs_small_levels_without_bias_or_flattening(tmp_path):
    X, y, treated, offer, levels = workers_in_firms(6000)
    model = CausalForest(n_estimators=200).fit(X, y, treatment=treated, fixed_effects=levels)
    found = model.average_effect()
    assert abs(found.estimate - 2) < 3 * found.std_error < 0.2
    low, high = pd.Series(model.predict()).groupby(X[:, 1] > 0).mean()
    assert high - low == pytest.approx(2, abs=0.25)
    model.save(tmp_path / "model")
    assert_frame_equal(load(tmp_path / "model").estimate(), model.estimate())
    roles = {"treatment": treated, "instrument": offer, "fixed_effects": levels}
    found = (model := InstrumentalForest(n_estimators=200).fit(X, y, **roles)).average_effect()
    assert abs(found.estimate - 2) < 3 * found.std_error < 0.3
    low, high = pd.Series(model.predict()).groupby(X[:, 1] > 0).mean()
    assert high - low == pytest.approx(2, abs=0.3)


def test_a_treatment_that_the_levels_absorb_is_refused():
    X, y, _, _, levels = workers_in_firms(400)
    with pytest.raises(InputError, match=r"'firm' does not vary within the fixed effects"):
        CausalForest().fit(X, y, treatment=levels.firm % 2, fixed_effects=levels)

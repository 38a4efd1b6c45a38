"""Fits to a table in partitions: its leaves, its inputs and its stored model."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cases import MOMENTS, make_case, make_estimator, people
from grf_pipeline import (
    CausalForest,
    EstimationWarning,
    InputError,
    InstrumentalForest,
    LocalGMM,
    MultiArmCausalForest,
    RegressionForest,
    load,
)

SMALL = {"max_growing_rows": 250, "n_estimators": 60}  # a core of 1,000 rows
PLAIN = SMALL | {"adaptive": False}


def trial(rows=6000, seed=0):
    random, X = people(rows, seed)
    X["kind"], w = random.choice(["new", "old", "lost"], rows), random.integers(0, 2, rows)
    effect = (X.a > 0) + 1.0 * (X.kind == "new")
    return X.assign(w=w, y=X.b + effect * w + random.normal(size=rows)), effect


def fit(table, forest=None, **more):
    forest = forest or CausalForest(**SMALL)
    return forest.fit(table[["a", "b", "c", "kind"]], table.y, treatment=table.w, **more)


@pytest.mark.parametrize("name", sorted({*MOMENTS, "means", "gmm", "custom"}))
def test_every_moment_finds_its_truth_and_is_stored(name, tmp_path):
    case = make_case(name, 5000)
    forest = make_estimator(case, "forest", max_growing_rows=250)
    forest.adaptive = name not in ("custom",) and forest._moment().refinable
    table = case.fit(forest).estimate()
    assert forest._model.table_rows == 5000 == table.row.nunique()
    for parameter, truth in case.truth.items():
        own = table[table.parameter == parameter]
        assert abs(own.estimate.mean() - truth) < 0.2
        assert own.ci_low.le(truth).mean() > 0.8 < own.ci_high.ge(truth).mean()
    forest.save(tmp_path / "model")
    loaded = load(tmp_path / "model", case.moment if name == "custom" else None)
    assert_frame_equal(loaded.estimate(case.X[:50]), forest.estimate(case.X[:50]), check_exact=True)


@pytest.mark.parametrize("clusters", [None, 40, 2000])
def test_filled_leaves_give_the_regression_under_alpha(clusters):
    table, random = trial()[0], np.random.default_rng(1)
    cluster, weight = clusters and random.integers(0, clusters, 6000), random.integers(0, 4, 6000)
    known = {"outcome_hat": table.b, "treatment_hat": 0.5}
    forest = fit(table, CausalForest(**PLAIN), cluster=cluster, sample_weight=weight, **known)
    alpha = forest.weights(table[:6]).toarray()
    expected = [np.polyfit(table.w, table.y - table.b, 1, w=np.sqrt(a * weight))[0] for a in alpha]
    np.testing.assert_allclose(forest.predict(table[:6]), expected, rtol=1e-9)
    np.testing.assert_allclose(alpha.sum(axis=1), 1)
    assert not alpha[:, weight == 0].any()
    # Each row with weight is a neighbour only where some tree puts it in the query's leaf.
    leaves = forest.apply(table)
    shared = (leaves[:6, None] == leaves[None]).any(axis=2)
    assert (alpha[~shared] > 0).mean() < 0.002  # a rare value may fall between two of the core's
    assert (alpha[shared & (weight > 0)] > 0).mean() > 0.4


@pytest.mark.parametrize("clusters", [40, 2000])
def test_no_row_is_estimated_from_its_own_cluster(clusters):
    table, cluster = trial(3000)[0], np.random.default_rng(1).integers(0, clusters, 3000)
    forest = RegressionForest(**PLAIN).fit(table[["a", "b"]], table.y, cluster=cluster)
    alpha = forest.weights()
    rows, neighbours = alpha.nonzero()
    assert (cluster[rows] != cluster[neighbours]).all()
    np.testing.assert_allclose(forest.predict(), alpha @ table.y, atol=1e-12)


def test_rows_that_grow_a_tree_keep_their_whole_cluster_out_of_its_leaves():
    table, cluster = trial(3000)[0], np.arange(3000) % 40
    forest = RegressionForest(**PLAIN | {"n_estimators": 1, "bag_size": 1})
    alpha = forest.fit(table[["a", "b"]], table.y, cluster=cluster).weights(table)
    assert len(set(cluster[alpha.indices])) == 10
    assert len(set(alpha.indices)) == 10 * 75


def test_more_rows_lower_the_error_but_leave_the_model_as_large(tmp_path):
    errors, sizes = [], []
    for rows in (2000, 60_000):
        table = trial(rows)[0]
        effect = 0.15 * np.tanh(table.a)  # too weak for the core alone to find
        table["y"] = effect * table.w + np.random.default_rng(1).normal(size=rows)
        forest = fit(table)
        errors.append(np.mean((forest.predict() - effect) ** 2))
        forest.save(tmp_path / str(rows))
        sizes.append((tmp_path / str(rows) / "arrays.bin").stat().st_size)
    assert errors[1] < 0.6 * errors[0]
    assert sizes[1] < 1.2 * sizes[0]


@pytest.fixture(scope="module")
def in_memory():
    table = trial()[0].set_axis(np.arange(6000) * 2)
    return table, fit(table)


@pytest.mark.parametrize(("parts", "remote"), [(1, False), (7, False), (5, True)])
def test_a_dask_frame_gives_the_same_bits_and_stays_lazy(in_memory, parts, remote, request):
    (table, expected), client = in_memory, request.getfixturevalue("client") if remote else None
    lazy = dd.from_pandas(table, parts)
    forest = fit(lazy, CausalForest(**SMALL, client=client))

    def same(found, wanted):
        assert isinstance(found, dd.DataFrame)
        found = found.compute(scheduler=client)
        assert_frame_equal(found, wanted, check_exact=True, check_dtype=False)

    same(forest.estimate(), expected.estimate())
    same(forest.estimate(lazy), expected.estimate(table))
    same(forest.scores(), expected.scores())
    found = forest.average_effect(by="kind", subset=lazy.a > 0).table
    assert_frame_equal(found, expected.average_effect(by=table.kind, subset=table.a > 0).table)


def test_a_dask_frame_is_never_collected(monkeypatch):
    lazy = dd.from_pandas(trial()[0], 4)
    for kind in (dd.DataFrame, dd.Series):
        monkeypatch.setattr(kind, "compute", None)
    assert abs(fit(lazy).average_effect().estimate - 0.83) < 0.1


def test_dask_columns_in_another_order_are_refused():
    table = trial()[0]
    y = dd.from_pandas(table.y[::-1], 2, sort=False)
    with pytest.raises(InputError, match="index of outcome differs"):
        RegressionForest(**SMALL).fit(dd.from_pandas(table[["a"]], 3), y)


def test_a_custom_moment_reaches_the_workers(client):
    case = make_case("custom", 3000)
    near, far = (make_estimator(case, "forest", **SMALL, client=own) for own in (None, client))
    np.testing.assert_array_equal(case.fit(near).predict(), case.fit(far).predict())


def test_a_stored_model_says_what_needs_the_table(in_memory, tmp_path):
    table, forest = in_memory
    forest.save(tmp_path / "model")
    for other in (load(tmp_path / "model"), pickle.loads(pickle.dumps(forest))):
        np.testing.assert_array_equal(other.predict(table[:9]), forest.predict(table[:9]))
        np.testing.assert_array_equal(other.feature_importances_, forest.feature_importances_)
        assert len(other.along("a").table) == 40
        for needy in (other.predict, other.average_effect, other.weights, other.scores):
            with pytest.raises(InputError, match="needs the 6,000 training rows"):
                needy()


@pytest.mark.parametrize("row", [0, 17, 4321, 5999])
@pytest.mark.parametrize(("column", "cell"), [("y", np.nan), ("a", "12 kg?"), ("w", np.inf)])
def test_a_bad_cell_is_named_by_its_row_in_the_whole_table(row, column, cell):
    table = trial()[0].astype({column: object})
    table.loc[row, column] = cell
    with pytest.raises(InputError, match=rf"'{column}'.* data row {row + 1}\b"):
        fit(table)


def test_an_arm_that_the_core_lacks_is_refused_or_the_table_is_held_whole(monkeypatch):
    table = trial()[0]
    table["w"] = np.where(np.arange(6000) == 3, "call", np.where(table.w, "mail", "none"))
    with pytest.raises(InputError, match="rare value 'call'"):
        fit(table, MultiArmCausalForest(**PLAIN))
    monkeypatch.setattr("grf_pipeline.weightings.forest.settings.PAPER_ROWS", 1000)
    forest = fit(table, MultiArmCausalForest(n_estimators=60, adaptive=False))
    assert forest.parameters_ == ["call", "mail"]


def test_a_rare_arm_gets_a_larger_core(monkeypatch):
    monkeypatch.setattr("grf_pipeline.weightings.forest.settings.ADAPTIVE_ROWS", 3000)
    table = trial()[0]
    assert fit(table, CausalForest(n_estimators=50))._model.table_rows == 6000
    rare = table.assign(w=table.w * (table.c > 1))
    assert fit(rare, CausalForest(n_estimators=50))._model.table_rows is None


def test_an_instrument_that_is_weak_in_the_core_gets_a_larger_one(monkeypatch):
    monkeypatch.setattr("grf_pipeline.weightings.forest.settings.ADAPTIVE_ROWS", 3000)
    table, draws = trial()[0], np.random.default_rng(1).random(6000)
    for compliance, rows in ((0.5, 6000), (0.05, None)):
        took = table.assign(w=draws < 0.3 + compliance * table.w)
        forest = fit(took, InstrumentalForest(n_estimators=50), instrument=table.w)
        assert forest._model.table_rows == rows


def test_a_weight_beyond_the_core_that_swamps_the_others_is_named():
    weights = np.ones(6000)
    weights[3] = 2000
    with pytest.warns(EstimationWarning, match="Data row 4 has 25%"):
        fit(trial()[0], CausalForest(**PLAIN), sample_weight=weights)
    with pytest.raises(InputError, match=r"is 4e\+06 in data row 4,"):
        fit(trial()[0], sample_weight=weights**2)


def test_a_wild_cell_beyond_the_core_is_tamed_and_still_counts_in_the_average():
    table, effect = trial()
    table.loc[3, ["y", "w"]] = 9999, 1
    with pytest.warns(EstimationWarning, match="1 wild value.*9999 in data row 4"):
        forest = fit(table)
    assert np.mean((forest.predict() - effect) ** 2) < 0.1
    assert forest.average_effect().estimate > 3


@pytest.mark.parametrize(
    "setting",
    [
        {"honesty": False},
        {"sampling": "bootstrap"},
        {"boost_steps": 1},
        {"linear_correction": True},
    ],
)
def test_what_cannot_be_partitioned_is_refused_before_any_work(setting):
    with pytest.raises(InputError, match="max_growing_rows cannot be kept"):
        CausalForest(**SMALL | setting).fit(None, None)


@pytest.mark.parametrize("name", ["linear", "gmm", "multi_arm", "instrumental", "mean"])
def test_global_gmm_streams(name, monkeypatch):
    monkeypatch.setattr("grf_pipeline.model.local_specification.PAPER_ROWS", 1000)
    case = make_case(name, 40_000)
    cluster = pd.Series(np.arange(40_000) % 150)
    for more, rtol in (({}, 0.03), ({"cluster": cluster}, 1e-3)):
        given = case.arguments | more
        lazy = {key: dd.from_pandas(value, 3) for key, value in given.items()}
        whole = LocalGMM(case.moment).fit(None, case.y, **given).estimate(case.X[:1])
        model = LocalGMM(case.moment).fit(None, dd.from_pandas(case.y, 3), **lazy)
        assert model._model.table_rows == 40_000
        streamed = model.estimate().partitions[0].compute()[: len(whole)]
        exact = name != "gmm" or more  # the efficient weights rest on the merged units
        np.testing.assert_allclose(streamed.estimate, whole.estimate, 1e-9 if exact else 1e-3)
        np.testing.assert_allclose(streamed.std_error, whole.std_error, rtol)

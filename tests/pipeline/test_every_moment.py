"""What must hold for every moment under every weighting. A registered moment needs a case."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.base import clone

from cases import MOMENTS, make_case, make_estimator
from grf_pipeline import load

NAMES = [*MOMENTS, "means", "gmm", "custom"]
TABLE = [
    (name, weighting)
    for name in NAMES
    for weighting in ("forest", "uniform", "kernel", "knn")
    if (name, weighting) != ("local_linear", "uniform")
    and (name != "causal_survival" or weighting == "forest")
]
whole_table = pytest.mark.parametrize(("name", "weighting"), TABLE)
QUERIES = pd.DataFrame({"a": [0.3, 0.5, 0.7], "b": [0.6, 0.5, 0.4]})


def survey(case):
    random = np.random.default_rng(5)
    rows = len(case.X)
    return {"cluster": random.integers(0, 150, rows), "sample_weight": random.uniform(0.5, 2, rows)}


def same(first, second):
    assert_frame_equal(first, second, check_exact=True)


@whole_table
def test_finds_the_true_parameters(name, weighting):
    case = make_case(name, n=2000)
    size = {"n_estimators": 200} if weighting == "forest" else {}
    table = case.fit(make_estimator(case, weighting, **size), **survey(case)).estimate(QUERIES)
    assert list(table.parameter[: len(case.truth)]) == list(case.truth)
    assert set(table.status) == {"ok"}
    assert table.std_error.between(0.005, 0.6).all()
    assert (abs(table.estimate - table.parameter.map(case.truth)) < 4 * table.std_error).all()
    assert (table.ci_low < table.ci_high).all()


@whole_table
def test_is_identical_on_every_back_end_and_after_storage(name, weighting, client, tmp_path):
    case = make_case(name, n=400)
    if weighting == "forest" and name != "local_linear":
        case.X.loc[::9, "a"] = np.nan
    fitted = case.fit(make_estimator(case, weighting, n_jobs=1), **survey(case))
    fitted.save(tmp_path / "model")
    others = [
        case.fit(clone(fitted).set_params(n_jobs=2), **survey(case)),
        case.fit(clone(fitted).set_params(client=client), **survey(case)),
        load(tmp_path / "model", case.moment.psi if name == "custom" else None),
        pickle.loads(pickle.dumps(fitted)),
    ]
    for other in others:
        same(other.estimate(), fitted.estimate())
        same(other.estimate(QUERIES), fitted.estimate(QUERIES))
    assert (others[1].weights(QUERIES) != fitted.weights(QUERIES)).nnz == 0
    same(fitted.estimate(QUERIES[:1]), fitted.estimate(QUERIES)[: len(case.truth)])


@whole_table
def test_weights_sum_to_one_and_leave_out_the_own_cluster(name, weighting):
    case = make_case(name, n=300)
    design = survey(case)
    fitted = case.fit(make_estimator(case, weighting), **design)
    for alpha in (fitted.weights(QUERIES), fitted.weights()):
        np.testing.assert_allclose(alpha.sum(axis=1), 1, rtol=1e-12)
        assert alpha.data.min() > 0
    query, row = alpha.nonzero()
    assert (design["cluster"][query] == design["cluster"][row]).any() == (weighting == "uniform")


@whole_table
def test_a_row_of_weight_zero_has_no_say(name, weighting):
    case = make_case(name, n=400)
    weights = (np.arange(400) % 4 > 0).astype(float)
    fitted = case.fit(make_estimator(case, weighting), sample_weight=weights)
    assert not fitted.weights(QUERIES)[:, weights == 0].nnz


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name != "custom" and "survival" not in name]
)
@pytest.mark.parametrize("weighting", ["forest", "knn"])
def test_units_change_nothing(name, weighting):
    case, other = make_case(name), make_case(name)
    design, factor = survey(case), 1.0
    other.X = other.X * [1e-7, 1e9] + [0, 3e9]
    if name not in ("probability", "logistic", "poisson"):
        other.y, factor = other.y * 1e-9, 1e-9
    roles = [role for role in other.arguments if name != "multi_arm"]
    other.arguments |= {role: other.arguments[role] * 1e-6 for role in roles}
    expected = case.fit(make_estimator(case, weighting), **design).estimate()
    design["sample_weight"] = design["sample_weight"] * 1e-12
    found = other.fit(make_estimator(other, weighting), **design).estimate()
    factor = np.where((found.parameter == "intercept") | (not roles), factor, factor * 1e6)
    assert list(found.status) == list(expected.status)
    for column in ("estimate", "std_error"):
        np.testing.assert_allclose(found[column] / factor, expected[column], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("options", [{"criterion": "exact"}, {"sampling": "bootstrap"}], ids=str)
def test_forest_options_apply_to_every_moment(name, options):
    case = make_case(name, n=240)
    forest = case.fit(make_estimator(case, "forest", n_estimators=20, min_node_size=7, **options))
    error = forest.predict(QUERIES).reshape(3, -1).mean(axis=0) - list(case.truth.values())
    assert abs(error).max() < 1
    assert forest.apply(case.X).max() > 0


@pytest.mark.parametrize(
    "name", ["mean", "probability", "causal", "multi_arm", "instrumental", "linear", "local_linear"]
)
def test_solving_from_alpha_equals_the_factored_solve(name, monkeypatch):
    case = make_case(name)
    forest = case.fit(
        make_estimator(case, "forest", bag_size=3, sample_fraction=0.4), **survey(case)
    )
    factored = forest.estimate(), forest.estimate(QUERIES)
    monkeypatch.setattr("grf_pipeline.weightings.forest.weighting.MOST_FACTORED_STATISTICS", 0)
    monkeypatch.setattr("grf_pipeline.weightings.forest.routing.ENTRIES_PER_BLOCK", 20_000)
    forest = case.fit(clone(forest), **survey(case))
    for expected, found in zip(
        factored, (forest.estimate(), forest.estimate(QUERIES)), strict=True
    ):
        assert_frame_equal(found, expected, rtol=1e-10, atol=1e-10)

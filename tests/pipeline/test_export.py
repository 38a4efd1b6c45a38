"""An export gives the full model's estimates, and contributions are Shapley values."""

import itertools
import json
import math
import warnings
from pathlib import Path

import jsonschema
import numpy as np
import pandas as pd
import pytest
import referencing

import grf_pipeline as grf

pytestmark = pytest.mark.filterwarnings("ignore::grf_pipeline.EstimationWarning")


def schema(name):
    return json.loads((Path(__file__).parents[2] / "docs" / name).read_text())


def table(rows, seed):
    """Covariates of every kind, with blanks."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.random((rows, 4)), columns=list("abcd"))
    X["b"] = X.b.mask(random.random(rows) < 0.1)
    X["town"] = pd.Series(random.choice(list("pqrst"), rows)).mask(random.random(rows) < 0.05)
    X["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(300, size=rows), "D")
    effect = 2 * X.a + (X.town == "q") + X.b.isna() + 2 * (X.c > 0.5) * (X.d > 0.5)
    return X, effect, random


def fitted(case):
    X, effect, random = table(2000, 0)
    noise, z = random.normal(size=2000), random.integers(2, size=2000)
    y, trees = effect * z + noise, {"n_estimators": 100}
    complier = random.random(2000) < np.where(X.a > 0.3, 0.9, 0)
    arm = random.choice(["none", "x", "y"], 2000)
    return {
        "causal": lambda: grf.CausalForest(**trees).fit(X, y, treatment=z),
        "plain": lambda: grf.CausalForest(**trees, adaptive=False, prune_leaves=False).fit(
            X, y, treatment=z, sample_weight=random.exponential(size=2000)
        ),
        "no effect": lambda: grf.CausalForest(**trees).fit(X, noise, treatment=z),
        "guarded": lambda: grf.CausalForest(**trees).fit(
            X, y * (X.c > 0.25), treatment=z * (X.a > 0.25)
        ),
        "partitioned": lambda: grf.CausalForest(**trees, max_growing_rows=300).fit(
            X, y, treatment=z
        ),
        "arms": lambda: grf.MultiArmCausalForest(**trees).fit(
            X, effect * (arm == "x") + noise, treatment=arm
        ),
        "instrument": lambda: grf.InstrumentalForest(**trees).fit(
            X, effect * z * complier + noise, treatment=z * complier, instrument=z
        ),
        "means": lambda: grf.RegressionForest(**trees).fit(X, np.c_[effect + noise, y]),
        "chances": lambda: grf.ProbabilityForest(**trees).fit(X, (effect + noise).clip(0, 2) // 1),
        "linear": lambda: grf.LinearModelForest(**trees, adaptive=False).fit(X, y, regressors=z),
    }[case]()


CASES = ["causal", "plain", "no effect", "guarded", "partitioned", "arms", "instrument"]
CASES += ["means", "chances", "linear"]


@pytest.mark.parametrize("case", CASES)
def test_an_export_and_the_contributions_give_the_estimates(case, tmp_path):
    model, X = fitted(case), table(1000, 1)[0]
    X.loc[:9, "town"] = "new"
    model.export(tmp_path / "small")
    small, expected = grf.load(tmp_path / "small"), model.predict(X)
    found, solved = small.predict(X), np.isfinite(expected)
    assert np.isfinite(found[solved]).all()
    assert np.mean((found - expected)[solved] ** 2) <= 0.002 * np.var(expected[solved]) + 1e-20
    outside = [own.estimate(X).status == "no_overlap" for own in (model, small)]
    assert (outside[0] == outside[1]).mean() > 0.995
    assert outside[0].any() == (case == "guarded")
    by_row = [small.predict(X[row : row + 1])[0] for row in range(30)]
    np.testing.assert_allclose(by_row, found[:30], rtol=1e-12)
    for own, estimates in ((model, expected), (small, found)):
        sums = own.explain(X[:50]).sum(axis=1, skipna=False)
        np.testing.assert_allclose(sums, estimates[:50].ravel(), atol=1e-5)
    stored = json.loads((tmp_path / "small/model.json").read_text())
    registry = referencing.Registry(
        retrieve=lambda name: referencing.Resource.from_contents(schema(name))
    )
    jsonschema.validate(stored, schema("export-format.schema.json"), registry=registry)


def test_an_export_holds_nothing_by_training_row(tmp_path):
    model = fitted("instrument")
    model.export(tmp_path / "small")
    shapes = []

    def note(entry):
        shapes.extend(entry["$array"][1] if "$array" in entry else entry.get("shape", []))
        return entry

    json.loads((tmp_path / "small/model.json").read_text(), object_hook=note)
    assert len(shapes) > 50
    assert 2000 not in shapes
    with pytest.raises(grf.InputError, match="no training rows"):
        grf.load(tmp_path / "small").predict(None)


def test_a_model_that_needs_its_rows_is_not_exported_but_is_explained(tmp_path):
    X, effect, _ = table(300, 0)
    forest = grf.QuantileForest(n_estimators=10).fit(X, effect)
    with pytest.raises(grf.InputError, match="solved from the training rows"):
        forest.export(tmp_path / "small")
    assert not list(tmp_path.iterdir())
    sums = forest.explain(X[:3]).sum(axis=1).unstack("parameter")
    np.testing.assert_allclose(sums, forest.predict(X[:3]))


def brute_force(model, X, reference):
    """Shapley's definition: the mean marginal worth over every order of the covariates."""
    pairs = X.loc[X.index.repeat(len(reference))].reset_index(drop=True)
    others = pd.concat([reference] * len(X), ignore_index=True)
    worths = {
        frozenset(own): model.predict(others.assign(**pairs[list(own)])).reshape(len(X), -1).mean(1)
        for size in range(X.shape[1] + 1)
        for own in itertools.combinations(X, size)
    }
    shares = pd.DataFrame(0.0, X.index, X.columns)
    for order in itertools.permutations(X):
        for place, name in enumerate(order):
            shares[name] += worths[frozenset(order[: place + 1])] - worths[frozenset(order[:place])]
    return (shares / math.factorial(X.shape[1])).assign(baseline=worths[frozenset()])


@pytest.mark.parametrize("adaptive", [True, False])
def test_a_small_model_equals_brute_force(adaptive):
    X, effect, random = table(1000, 2)
    X, treated = X[["b", "c", "d", "town"]], random.integers(2, size=1000)
    forest = grf.CausalForest(n_estimators=60, adaptive=adaptive)
    forest.fit(X, effect * treated + random.normal(size=1000), treatment=treated)
    found, expected = forest.explain(X[20:40], X[:10]), brute_force(forest, X[20:40], X[:10])
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)


@pytest.mark.parametrize("case", ["causal", "plain"])
def test_a_larger_model_is_close_to_brute_force(case):
    forest, X = fitted(case), table(76, 3)[0]
    found, expected = forest.explain(X[16:], X[:16]), brute_force(forest, X[16:], X[:16])
    assert ((found - expected) ** 2).sum().sum() < 0.05 * (expected.iloc[:, :-1] ** 2).sum().sum()


def test_contributions_follow_a_known_effect_and_ignore_the_other_rows():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.random((4000, 8)), columns=["baseline", *"bcdefgh"]).rename(str)
    treated = random.integers(2, size=4000)
    y = (4 * X.baseline - 2 * X.b) * treated + random.normal(size=4000) / 2
    with warnings.catch_warnings(action="error"):
        forest = grf.CausalForest(n_estimators=200).fit(X, y, treatment=treated)
        found = forest.explain(X[:500])
    assert abs(found["baseline (covariate)"] - 4 * (X.baseline[:500] - 0.5)).mean() < 0.1
    assert abs(found.b + 2 * (X.b[:500] - 0.5)).mean() < 0.1
    assert found[list("cdefgh")].abs().mean().max() < 0.03
    assert found.baseline.iloc[0] == pytest.approx(1, abs=0.1)
    pd.testing.assert_frame_equal(forest.explain(X[7:9]), found[7:9], atol=1e-9)

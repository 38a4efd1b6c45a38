"""Shortcuts for long tables and many parameters, against the long way round."""

import subprocess
import sys

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from cases import people
from grf_pipeline import LinearModelForest, MultiArmCausalForest, RegressionForest


@pytest.fixture
def as_if_long(monkeypatch):
    monkeypatch.setattr("grf_pipeline.weightings.forest.settings.SHORT_TABLE", 100)


@pytest.mark.usefixtures("as_if_long")
def test_a_default_fit_grows_only_the_trees_that_its_blend_uses():
    random, X = people(1500)
    y = X.a + random.normal(size=1500)
    forest = RegressionForest().fit(X, y)
    assert 200 <= forest.n_estimators_ == forest.apply(X[:1]).size < 1000
    assert np.mean((forest.predict() - X.a) ** 2) < 0.01
    assert RegressionForest(n_estimators=1200).fit(X, y).n_estimators_ == 1200
    assert RegressionForest(adaptive=False).fit(X, y).n_estimators_ == 2000


@pytest.mark.usefixtures("as_if_long")
def test_trees_that_are_added_later_are_those_of_a_larger_forest():
    random, X = people(600)
    y = random.normal(size=600)  # a constant fit takes its errors from the forest
    forest = RegressionForest().fit(X, y)
    assert forest.n_estimators_ > 1000
    whole = RegressionForest(n_estimators=forest.n_estimators_, adaptive=False).fit(X, y)
    np.testing.assert_array_equal(forest.apply(), whole.apply())


@pytest.mark.parametrize("kind", [MultiArmCausalForest, LinearModelForest])
def test_many_parameters_from_leaf_means_equal_those_from_alpha(kind, monkeypatch):
    random, X = people(4000)
    arms = random.integers(0, 9, 4000)
    given = {"treatment": arms}
    if kind is LinearModelForest:
        given = {"regressors": random.normal(size=(4000, 7))}
    forest = kind(n_estimators=30, adaptive=False, min_node_size=8, stabilize_splits=True)
    forest.fit(X, X.a * arms + random.normal(size=4000), **given)
    model = forest._model
    assert model.weighting._may_factor(model.predictor.equations.products)
    monkeypatch.setattr("grf_pipeline.weightings.forest.routing.MEANS_PER_BLOCK", 5000)
    quick = forest.estimate(X[:150])
    monkeypatch.setattr("grf_pipeline.weightings.forest.weighting.MOST_FACTORED_STATISTICS", 0)
    assert_frame_equal(quick, forest.estimate(X[:150]), rtol=1e-7)


def test_importing_the_package_loads_no_large_library():
    program = "import sys, grf_pipeline; print({'numba', 'pandas', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"

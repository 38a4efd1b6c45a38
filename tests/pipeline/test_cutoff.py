"""Regression discontinuity, against weighted least squares and planted effects."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from grf_pipeline import DiscontinuityForest, EstimationWarning, InputError, load
from grf_pipeline.studies.designs.quasi_experiments import curved_cutoff, fuzzy_cutoff


def jump(values, running, bandwidth, weights):
    root = np.sqrt(weights * (1 - abs(running) / bandwidth).clip(0))
    above, below = (
        np.polyfit(running[side], values[side], 1, w=root[side])[1]
        for side in (running >= 0, running < 0)
    )
    return above - below


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([curved_cutoff, fuzzy_cutoff]))
def test_the_average_is_the_ratio_of_the_jumps_of_local_lines(seed, design):
    draw = design(800, random := np.random.default_rng(seed))
    running, taken, weights = draw["running"], draw["treatment"] + 0.0, random.uniform(1, 2, 800)
    model = DiscontinuityForest(cutoff=5, n_estimators=50)
    model.fit(None, draw["y"], running=running + 5, treatment=taken, sample_weight=weights)
    top, bottom = (jump(own, running, model.bandwidth_, weights) for own in (draw["y"], taken))
    assert model.average_effect().estimate == pytest.approx(top / bottom)


def test_the_interval_is_centred_on_an_estimate_that_no_parabola_biases():
    running = np.linspace(-1, 1, 4001)
    y = 2 * (running >= 0) - 3 * running * abs(running)
    model = DiscontinuityForest(bandwidth=0.8, n_estimators=50).fit(None, y, running=running)
    found = model.average_effect()
    assert found.estimate > 2.3
    assert (found.ci_low + found.ci_high) / 2 == pytest.approx(2)


def test_the_units_of_the_running_variable_change_nothing():
    draw = curved_cutoff(1000, np.random.default_rng(0))
    first, second = (
        DiscontinuityForest(n_estimators=50).fit(None, draw["y"], running=unit * draw["running"])
        for unit in (1, 1e6)
    )
    assert second.bandwidth_ == pytest.approx(1e6 * first.bandwidth_)
    assert_frame_equal(first.average_effect().table, second.average_effect().table)


@pytest.mark.parametrize("design", [curved_cutoff, fuzzy_cutoff])
def test_effects_vary_as_planted_and_survive_saving(design, tmp_path):
    draw = design(8000, np.random.default_rng(0))
    roles = {key: draw[key] for key in ("running", "treatment")}
    model = DiscontinuityForest(n_estimators=200).fit(draw["X"], draw["y"], **roles)
    assert np.corrcoef(model.predict(), draw["truth"])[0, 1] > 0.8
    groups = model.average_effect(by=draw["X"][:, 1] > 0)
    assert (abs(groups.estimate.to_numpy() - [1, 2]) < 3 * groups.std_error).all()
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_frame_equal(loaded.average_effect().table, model.average_effect().table)
    assert_frame_equal(loaded.estimate(draw["X"][:9]), model.estimate(draw["X"][:9]))


def test_sorting_and_covariates_that_jump_are_named():
    draw = curved_cutoff(6000, random := np.random.default_rng(0))
    running, forest = draw["running"], DiscontinuityForest(n_estimators=50)
    with pytest.warns(EstimationWarning, match="covariate x0 jumps"):
        forest.fit(draw["X"][:, :1] + (running >= 0)[:, None], draw["y"], running=running)
    moved = np.where((abs(running) < 0.1) & (random.random(6000) < 0.5), abs(running), running)
    with pytest.warns(EstimationWarning, match="density of running jumps"):
        forest.fit(None, draw["y"], running=moved)


def test_a_cutoff_outside_the_data_is_refused():
    with pytest.raises(InputError, match="values run from 1 to 99"):
        DiscontinuityForest().fit(None, np.arange(99.0), running=np.arange(1, 100))

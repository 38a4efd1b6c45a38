"""From a peer's own fitted values, our summaries equal the peer's, to rounding."""

import numpy as np
import pytest

from grf_pipeline.inference import Effects
from peers.stored import ECONML, GRF, TRAIN

DESIGNS = {
    "plain": {},
    "weighted": {"sample_weight": TRAIN.weight},
    "clustered": {"cluster": TRAIN.school},
    "both": {"sample_weight": TRAIN.weight, "cluster": TRAIN.school},
}
ESTIMATES = ["estimate", "std_error"]
each_design = pytest.mark.parametrize("design", DESIGNS)


def effects_of(peer, design, **changes):
    names = ("outcome_hat", "treatment_hat", "effect")
    fitted = {name: peer[f"summary/{design}/{name}"] for name in names}
    return Effects.from_fitted(TRAIN.y, TRAIN.w, **fitted, **DESIGNS[design] | changes)


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


@each_design
def test_scores(design):
    assert_same(effects_of(GRF, design).scores().iloc[:, 0], GRF[f"summary/{design}/scores"])


@each_design
@pytest.mark.parametrize("target", ["all", "treated", "control", "overlap"])
def test_average_effect(design, target):
    ours = effects_of(GRF, design).average_effect(target).to_frame()
    assert_same(ours[ESTIMATES], GRF[f"summary/{design}/{target}"])


@each_design
def test_average_effect_in_a_subset(design):
    ours = effects_of(GRF, design).average_effect("all", subset=TRAIN.x0 > 0.5).to_frame()
    assert_same(ours[ESTIMATES], GRF[f"summary/{design}/subset"])


@each_design
@pytest.mark.parametrize(
    ("target", "name"), [("all", "projection"), ("overlap", "overlap_projection")]
)
def test_best_linear_projection(design, target, name):
    ours = effects_of(GRF, design).best_linear_projection(TRAIN[["x0", "x1"]], target=target)
    assert_same(ours.to_frame()[ESTIMATES], GRF[f"summary/{design}/{name}"][:, :2])


@each_design
def test_calibration(design):
    ours = effects_of(GRF, design).calibration_test().to_frame()
    assert_same(ours[ESTIMATES], GRF[f"summary/{design}/calibration"][:, :2])


@pytest.mark.parametrize("design", ["plain", "weighted"])
def test_p_values_of_the_regressions(design):
    """With clusters our degrees of freedom count the clusters, and grf's count the rows."""
    effects = effects_of(GRF, design)
    projection = effects.best_linear_projection(TRAIN[["x0", "x1"]])
    assert_same(projection.p_value, GRF[f"summary/{design}/projection"][:, 3])
    assert_same(effects.calibration_test().p_value, GRF[f"summary/{design}/calibration"][:, 3])


@each_design
@pytest.mark.parametrize("priority", ["x0", "label"], ids=["few_ties", "three_levels"])
def test_autoc_qini_and_toc(design, priority):
    """Their errors come from random half-samples, so only the estimates can match."""
    ours = effects_of(GRF, design).rank_average_effect(TRAIN[priority])
    assert_same(ours.estimate[["autoc", "qini"]], GRF[f"summary/{design}/rate_{priority}"])
    assert_same(ours.toc.to_frame().estimate, GRF[f"summary/{design}/toc_{priority}"])


def test_econml_average_effect():
    ours = effects_of(ECONML, "plain").average_effect("all").to_frame()
    assert_same(ours[ESTIMATES], ECONML["summary/plain/all"])


def test_econml_projection():
    """EconML's errors are HC1 and ours HC3, so only the coefficients can match."""
    ours = effects_of(ECONML, "plain").best_linear_projection(TRAIN[["x0", "x1"]])
    assert_same(ours.estimate, ECONML["summary/plain/projection"])


@pytest.mark.parametrize("forgotten", ["cluster", "sample_weight"])
def test_a_wrong_design_disagrees(forgotten):
    ours = effects_of(GRF, "both", **{forgotten: None}).average_effect("all").to_frame()
    assert not np.allclose(ours[ESTIMATES], GRF["summary/both/all"], rtol=1e-3)

"""Whole forests lie about as near a peer's mean over seeds as the peer's own seeds do."""

import functools

import numpy as np
import pytest

import grf_pipeline as ours
from peers.stored import (
    COVARIATES,
    ECONML,
    GRF,
    MANIFEST,
    MANY_QUERIES,
    ONE_NUMBER,
    QUERIES,
    TIMES,
    TRAIN,
    distance,
)

SETTINGS = {"n_estimators": MANIFEST["trees"], "adaptive": False, "n_jobs": 1}
# Averages are compared only with known chances: we calibrate estimated ones, and grf does not.
TRIAL = {"treatment": TRAIN.w, "treatment_hat": TRAIN.propensity}

# The estimator, its outcome, the keywords of `fit`, and its parameters.
CASES = {
    "regression": (ours.RegressionForest, TRAIN.y, {}, {}),
    "out_of_bag": (ours.RegressionForest, TRAIN.y, {"cluster": TRAIN.school}, {}),
    "probability": (ours.ProbabilityForest, TRAIN.label, {}, {}),
    "probability_large_nodes": (ours.ProbabilityForest, TRAIN.label, {}, {"min_node_size": 20}),
    "quantile": (ours.QuantileForest, TRAIN.y_spread, {}, {}),
    "causal": (ours.CausalForest, TRAIN.y, {"treatment": TRAIN.w}, {}),
    "trial": (
        ours.CausalForest,
        TRAIN.y,
        {**TRIAL, "cluster": TRAIN.school, "sample_weight": TRAIN.weight},
        {},
    ),
    "dose": (ours.CausalForest, TRAIN.y_dose, {"treatment": TRAIN.dose}, {}),
    "multi_arm": (
        ours.MultiArmCausalForest,
        TRAIN.y_arm,
        {"treatment": TRAIN.arm, "treatment_hat": {0: 0.4, 1: 0.3, 2: 0.3}},
        {},
    ),
    "instrumental": (
        ours.InstrumentalForest,
        TRAIN.y_taken,
        {"treatment": TRAIN.taken, "instrument": TRAIN.z},
        {},
    ),
    "linear": (ours.LinearModelForest, TRAIN.y_dose, {"regressors": TRAIN[["dose", "other"]]}, {}),
    "survival": (ours.SurvivalForest, TRAIN.time, {"event": TRAIN.event}, {"times": TIMES}),
    "causal_survival": (
        ours.CausalSurvivalForest,
        TRAIN.time,
        {**TRIAL, "event": TRAIN.event},
        {"horizon": 1},
    ),
}
# Our survival splits differ from grf's by design. On one covariate of three levels, either rule
# parts the levels, which leaves the rest to compare. The causal survival average is near its limit
# even so: about 0.001 below grf's, a thirtieth of its standard error, with or without censoring.
CASES |= {f"{case}_banded": CASES[case] for case in ("survival", "causal_survival")}
TOLERANCES = {
    "estimate": MANY_QUERIES,
    "std_error": MANY_QUERIES,
    "mean_std_error": ONE_NUMBER,
    "average": ONE_NUMBER,
    "average_std_error": ONE_NUMBER,
}
STORED = [(case, name) for case in CASES for name in TOLERANCES if f"forest/{case}/{name}" in GRF]
# These lie beyond their tolerance, for a known reason. The cases that each reason names do agree.
DIFFERENCES = {
    ("probability", "estimate"): (
        "grf goes on splitting a node of one class and we stop, so our honest leaves are larger. "
        "Such nodes are rare in probability_large_nodes."
    ),
    ("survival", "estimate"): "Our log-rank splits use another variance: see survival_banded.",
    ("causal_survival", "average"): (
        "Its nuisances are survival forests, whose splits differ: see causal_survival_banded."
    ),
}


def covariates(case, rows):
    return np.trunc(3 * rows[["x1"]]) if case.endswith("banded") else rows[COVARIATES]


def tolerance(case, quantity):
    """Three levels give three estimates, which are not many."""
    return ONE_NUMBER if case.endswith("banded") else TOLERANCES[quantity]


@functools.cache
def answers(case, without=None, **changes):
    """Our counterparts of what is stored, after leaving out a keyword or changing parameters."""
    kind, outcome, keywords, parameters = CASES[case]
    keywords = {name: value for name, value in keywords.items() if name != without}
    forest = kind(**SETTINGS | parameters | changes)
    forest.fit(covariates(case, TRAIN), outcome, **keywords)
    table = forest.estimate(None if case == "out_of_bag" else covariates(case, QUERIES))
    found = {
        name: table[name].to_numpy().reshape(-1, len(forest.parameters_))[: len(QUERIES)]
        for name in ("estimate", "std_error")
    }
    if case == "linear":  # grf reports no intercept
        found = {name: values[:, 1:] for name, values in found.items()}
    found["mean_std_error"] = found["std_error"].mean(axis=0)
    if (case, "average") in STORED:
        average = forest.average_effect("all").to_frame()
        found |= {"average": average.estimate, "average_std_error": average.std_error}
    return found


def distance_to_grf(case, quantity, **changes):
    return distance(answers(case, **changes)[quantity], GRF[f"forest/{case}/{quantity}"])


@pytest.mark.parametrize(("case", "quantity"), STORED)
def test_a_forest_agrees_with_grf(case, quantity, request):
    if reason := DIFFERENCES.get((case, quantity)):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    assert distance_to_grf(case, quantity) < tolerance(case, quantity)


@pytest.mark.parametrize(
    ("case", "quantity", "wrong"),
    [
        ("regression", "estimate", {"honesty": False}),
        ("regression", "mean_std_error", {"sample_fraction": 0.25}),
        ("out_of_bag", "estimate", {"min_node_size": 20}),
        ("probability_large_nodes", "estimate", {"mtry": 1}),
        ("quantile", "estimate", {"regression_splits": True}),
        ("causal", "estimate", {"stabilize_splits": False}),
        ("trial", "estimate", {"without": "sample_weight"}),
        ("trial", "average_std_error", {"without": "cluster"}),
        ("dose", "estimate", {"min_node_size": 10}),
        ("multi_arm", "estimate", {"min_node_size": 10}),
        ("instrumental", "estimate", {"min_node_size": 10}),
        ("linear", "estimate", {"honesty_fraction": 0.25}),
        ("survival_banded", "estimate", {"curve": "nelson_aalen"}),
        ("causal_survival", "estimate", {"horizon": 0.8}),
        ("causal_survival_banded", "average", {"horizon": 0.9}),
    ],
    ids=str,
)
def test_a_wrong_setting_disagrees_with_grf(case, quantity, wrong):
    assert distance_to_grf(case, quantity, **wrong) > tolerance(case, quantity)


def distance_to_econml(case, **changes):
    """EconML's honesty, candidate columns and leaf sizes follow other rules than ours and grf's.

    With one covariate, no honesty and no least leaf size, its forest is the same algorithm.
    """
    kind, outcome, keywords, _ = CASES[case]
    same = {"honesty": False, "bag_size": 1, "min_node_size": 60, "min_child_fraction": 0.2}
    if case == "dose":  # EconML's forest does not centre
        same["stabilize_splits"] = False
        keywords = {**keywords, "outcome_hat": 0.0, "treatment_hat": 0.0}
    forest = kind(**SETTINGS | same | changes).fit(TRAIN[["x0"]], outcome, **keywords)
    return distance(forest.predict(QUERIES[["x0"]]), ECONML[f"forest/{case}/estimate"])


@pytest.mark.parametrize("case", ["regression", "dose"])
def test_a_forest_agrees_with_econml(case):
    assert distance_to_econml(case) < MANY_QUERIES


@pytest.mark.parametrize("case", ["regression", "dose"])
def test_a_wrong_setting_disagrees_with_econml(case):
    assert distance_to_econml(case, min_node_size=40) > MANY_QUERIES

"""A single tree equals grf's, to rounding.

With every row, one covariate, known nuisances and no honesty, nothing is left to chance. The trees
are read at their training rows, where it does not matter how a threshold sits between two rows.
"""

import numpy as np
import pytest

import grf_pipeline as ours
from peers.stored import GRF, TIMES, TRAIN

SETTINGS = {
    "n_estimators": 1,
    "sample_fraction": 1.0,
    "honesty": False,
    "bag_size": 1,
    "min_node_size": 20,
    "adaptive": False,
    "n_jobs": 1,
}
OUTCOMES = TRAIN[["y", "y_arm"]]
CENTRED = {"outcome_hat": 2 * TRAIN.x1}
CAUSAL = {**CENTRED, "treatment": TRAIN.w, "treatment_hat": TRAIN.propensity}
WEIGHTED = {"sample_weight": TRAIN.weight}
# Survival splits differ from grf's by design, so these trees are a single leaf.
ONE_LEAF = {"min_node_size": 1000, "times": TIMES}
# Where a level is an exact share of a leaf's rows, as 6 of 12, we give the 6th value, as NumPy's
# "inverted_cdf" does. grf gives the 6th or the 7th. No leaf has these levels as exact shares.
QUANTILES = {"min_node_size": 100, "quantiles": [0.1001, 0.5001, 0.9001]}

# The estimator, its outcome, the keywords of `fit`, and its parameters.
CASES = {
    "regression": (ours.RegressionForest, TRAIN.y, {}, {}),
    "weighted": (ours.RegressionForest, TRAIN.y, WEIGHTED, {}),
    "blanks": (ours.RegressionForest, TRAIN.y, {}, {}),
    "balanced": (ours.RegressionForest, TRAIN.y, {}, {"min_child_fraction": 0.2}),
    # We standardise outcomes for the splits and grf does not, so both are given standardised ones.
    "two_outcomes": (ours.RegressionForest, (OUTCOMES - OUTCOMES.mean()) / OUTCOMES.std(), {}, {}),
    "probability": (ours.ProbabilityForest, TRAIN.label, {}, {"min_node_size": 100}),
    "quantile": (ours.QuantileForest, TRAIN.y_spread, {}, QUANTILES),
    "causal": (ours.CausalForest, TRAIN.y, CAUSAL, {}),
    "causal_weighted": (ours.CausalForest, TRAIN.y, CAUSAL | WEIGHTED, {}),
    "dose": (
        ours.CausalForest,
        TRAIN.y_dose,
        {**CENTRED, "treatment": TRAIN.dose, "treatment_hat": TRAIN.x1},
        {},
    ),
    "multi_arm": (
        ours.MultiArmCausalForest,
        TRAIN.y_arm,
        {**CENTRED, "treatment": TRAIN.arm, "treatment_hat": {0: 0.4, 1: 0.3, 2: 0.3}},
        {},
    ),
    "instrumental": (
        ours.InstrumentalForest,
        TRAIN.y_taken,
        {
            **CENTRED,
            "treatment": TRAIN.taken,
            "instrument": TRAIN.z,
            "treatment_hat": 0.5,
            "instrument_hat": 0.5,
        },
        {},
    ),
    "kaplan_meier": (ours.SurvivalForest, TRAIN.time, {"event": TRAIN.event}, ONE_LEAF),
    "nelson_aalen": (
        ours.SurvivalForest,
        TRAIN.time,
        {"event": TRAIN.event, **WEIGHTED},
        {**ONE_LEAF, "curve": "nelson_aalen"},
    ),
}


def predictions(case, **changes):
    kind, outcome, keywords, parameters = CASES[case]
    X = TRAIN[["gappy" if case == "blanks" else "x0"]]
    tree = kind(**SETTINGS | parameters | changes).fit(X, outcome, **keywords)
    return tree.predict(X).reshape(len(X), -1)


@pytest.mark.parametrize("case", CASES)
def test_a_tree_equals_grfs(case):
    np.testing.assert_allclose(predictions(case), GRF[f"tree/{case}"], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        ("regression", {"min_node_size": 19}),
        ("regression", {"min_child_fraction": 0.1}),
        ("causal", {"min_node_size": 19}),
        ("causal", {"stabilize_splits": False}),
        ("quantile", {"regression_splits": True}),
        ("kaplan_meier", {"curve": "nelson_aalen"}),
    ],
    ids=str,
)
def test_a_wrong_setting_disagrees(case, wrong):
    assert not np.allclose(predictions(case, **wrong), GRF[f"tree/{case}"], rtol=1e-4)

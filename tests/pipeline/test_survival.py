"""Survival forests against plain Kaplan–Meier sums, finite differences and known hazards."""

import numpy as np
import pytest
from scipy.stats import CensoredData, ecdf

from grf_pipeline import CausalSurvivalForest, InputError, LocalGMM, SurvivalForest
from grf_pipeline.estimators.forests import CausalForest
from grf_pipeline.moments import make_moment
from grf_pipeline.strategies.censored import robust_outcome
from grf_pipeline.studies.designs.families import lifetimes, treated_lifetimes

GRID = [0.2, 0.7, 1.3]


def draw(n=400, design=lifetimes, **options):
    data = design(n, np.random.default_rng(0), **options)
    return data["X"], data["y"], data["event"], data


def plain_curve(times, events, weights, at, curve="kaplan_meier"):
    jumps = np.unique(times[events & (weights > 0) & (times <= at)])
    hazards = np.array(
        [weights[events & (times == t)].sum() / weights[times >= t].sum() for t in jumps]
    )
    return np.prod(1 - hazards) if curve == "kaplan_meier" else np.exp(-hazards.sum())


def plain_estimates(times, events, weights, curve):
    """S at each time of GRID, then the area up to 1, for times on a grid of tenths."""
    area = sum(plain_curve(times, events, weights, t, curve) for t in np.arange(10) / 10) / 10
    return np.array([*(plain_curve(times, events, weights, t, curve) for t in GRID), area])


@pytest.mark.parametrize("curve", ["kaplan_meier", "nelson_aalen"])
def test_curves_and_areas_follow_from_alpha(curve):
    X, y, event, _ = draw()
    y, weights = y.round(1), np.random.default_rng(1).uniform(0, 2, len(y))
    forest = SurvivalForest(n_estimators=40, times=GRID, horizon=1, curve=curve)
    found = forest.fit(X, y, event=event, sample_weight=weights).predict()
    for alpha, own in zip(forest.weights()[:15].toarray(), found, strict=False):
        np.testing.assert_allclose(own, plain_estimates(y, event, alpha * weights, curve))
    np.testing.assert_array_equal(forest.survival(GRID[::-1]), found[:, 2::-1])
    np.testing.assert_array_equal(forest.restricted_mean(1), found[:, 3])


@pytest.mark.parametrize("curve", ["kaplan_meier", "nelson_aalen"])
def test_errors_are_those_of_the_infinitesimal_jackknife(curve):
    _, y, event, _ = draw(60)
    y, ones = y.round(1), np.ones(60)
    moment = make_moment("survival", {"times": GRID, "horizon": 1, "curve": curve})
    found = LocalGMM(moment, small_sample=False).fit(None, y, event=event).estimate()[:4]
    nudged = np.array([plain_estimates(y, event, ones + own, curve) for own in 1e-7 * np.eye(60)])
    slopes = (nudged - plain_estimates(y, event, ones, curve)) / 1e-7
    np.testing.assert_allclose(found.std_error, np.linalg.norm(slopes, axis=0), rtol=1e-5)
    if curve == "kaplan_meier":
        peer = ecdf(CensoredData.right_censored(y, ~event)).sf
        np.testing.assert_allclose(found.estimate[:3], peer.evaluate(GRID))


def test_the_root_split_maximises_the_log_rank_score(monkeypatch):
    monkeypatch.setattr("scipy.special.pdtr", lambda counts, mean: np.zeros(len(counts)))
    X, y, event, _ = draw(120)
    y, whole = y.round(1), {"sample_fraction": 1.0, "honesty": False, "bag_size": 1}
    forest = SurvivalForest(n_estimators=1, min_child_fraction=0.2, **whole).fit(X, y, event=event)

    def statistic(left):
        if min(event[left].sum(), event[~left].sum()) < 0.2 * 120:
            return -1
        excess = sum(left[i] - left[y >= y[i]].mean() for i in np.flatnonzero(event))
        return excess**2 / (left.sum() * (~left).sum())

    root = forest.tree_table(0).iloc[0]
    best = max(statistic(column <= cut) for column in X.T for cut in column)
    assert statistic(X[:, int(root.covariate[1:])] <= root.threshold) == pytest.approx(best)


@pytest.mark.parametrize("wrong", [0, 1])
def test_the_uncensored_outcome_is_unbiased_if_either_curve_is_right(wrong):
    """An exact sum over every pair of event and censoring steps."""
    dies = np.array([0.2, 0.3, 0.1, 0.4])
    leaves = np.array([0.1, 0.3, 0.2, 0.4])
    payoffs = np.arange(1.0, 5)
    event, lost = np.indices((4, 4)).reshape(2, -1)
    curves = [np.tile(1 - chances.cumsum()[:-1], (16, 1)) for chances in (dies, leaves)]
    curves[wrong] = curves[wrong] ** 0.3
    steps = np.minimum(event, lost)
    outcome, _ = robust_outcome((steps, lost < event, payoffs[steps]), curves, payoffs)
    assert dies[event] * leaves[lost] @ outcome == pytest.approx(dies @ payoffs)


@pytest.mark.parametrize(
    ("target", "name"), [("rmst", "rmst(1)"), ("survival_probability", "S(1)")]
)
def test_effects_survive_informative_covariates_and_censoring(target, name):
    X, y, event, data = draw(4000, treated_lifetimes, censoring=0.8, target=name)
    forest = CausalSurvivalForest(n_estimators=300, horizon=1, target=target)
    average = forest.fit(X, y, event=event, treatment=data["treatment"]).average_effect()
    assert abs(average.estimate - data["truth"].mean()) < 3 * average.std_error < 0.07
    assert np.corrcoef(forest.predict(), data["truth"])[0, 1] > 0.85
    assert forest.heterogeneity_test().p_value < 0.001


def test_the_unit_of_time_changes_nothing():
    X, y, event, data = draw(600, treated_lifetimes)
    found = [
        CausalSurvivalForest(n_estimators=40, horizon=unit)
        .fit(X, y * unit, event=event, treatment=data["treatment"])
        .predict()
        / unit
        for unit in (1, 86400)
    ]
    np.testing.assert_allclose(*found, atol=1e-9)


@pytest.mark.parametrize("kind", [SurvivalForest, CausalSurvivalForest])
@pytest.mark.parametrize(
    ("change", "horizon", "message"),
    [
        ({"y": [-1, 2, 3, 4]}, 2, "is -1 in data row 1. Times must be 0 or more"),
        ({"event": [1, 2, 1, 2]}, 2, "is 2 in data row 2. It must be 1 for an event"),
        ({"event": [0, 0, 0, 0]}, 2, "no events"),
        ({}, 5, "horizon = 5 is beyond the longest follow-up, 4"),
    ],
)
def test_impossible_follow_up_is_refused(kind, change, horizon, message):
    arguments = {"y": [1, 2, 3, 4], "event": [1, 0, 1, 0]} | change
    arguments |= {"treatment": [0, 1, 0, 1]} if kind is CausalSurvivalForest else {}
    with pytest.raises(InputError, match=message):
        kind(horizon=horizon).fit(np.eye(4), **arguments)


def test_without_censoring_the_effect_is_that_on_the_capped_time():
    random = np.random.default_rng(0)
    X, treated = random.random((400, 2)), random.integers(0, 2, 400)
    times, options = random.exponential(1 + treated), {"n_estimators": 60, "adaptive": False}
    forest = CausalSurvivalForest(horizon=1, **options).fit(
        X, times, treatment=treated, event=np.ones(400)
    )
    plain = CausalForest(**options).fit(X, np.minimum(times, 1), treatment=treated)
    np.testing.assert_array_equal(forest.predict(), plain.predict())

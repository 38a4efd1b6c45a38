"""The effect on compliers, its interval and its first stage, against closed forms and peers."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from linearmodels import IV2SLS
from scipy.special import expit

from cases import covers, people
from grf_pipeline import EstimationWarning, InputError, InstrumentalForest, LocalGMM

UNCENTRED = {"outcome_hat": 0, "treatment_hat": 0, "instrument_hat": 0}


def fit(X, y, w, z, **keywords):
    return InstrumentalForest(n_estimators=100).fit(X, y, treatment=w, instrument=z, **keywords)


def offer(n, compliance, seed=0):
    """Those who take up an offer do better anyway. The effect is 1, or 3 where a > 0."""
    random, X = people(n, seed)
    z, taste = random.random(n) < expit(X.b / 2), random.random(n)
    w = z & (taste < compliance(X))
    return X, X.b - 2 * taste + w * (1 + 2 * (X.a > 0)) + random.normal(size=n) / 2, w, z


def test_compliers_and_everyone_are_different_populations():
    X, y, w, z = offer(6000, lambda X: np.where(X.a > 0, 0.9, 0.3))
    forest = fit(X, y, w, z)
    late, everyone = forest.average_effect(), forest.average_effect("all")
    assert (late.quantity, everyone.quantity) == ("late", "average_clate")
    covers(late, (0.9 * 3 + 0.3) / 1.2)
    covers(everyone, 2)
    assert max(late.std_error, everyone.std_error) < 0.1
    assert forest.scores().mean().item() == pytest.approx(late.estimate)
    covers(forest.average_effect(by=X.a > 0), [1, 3])
    covers(forest.best_linear_projection(X.a > 0), [1, 2])


def test_where_nobody_can_comply_only_the_compliers_have_an_average():
    X, y, w, z = offer(4000, lambda X: 0.7 * (X.a > -0.5))
    forest = fit(X, y, w, z)
    covers(forest.average_effect(), (0.5 * 3 + 0.191) / 0.691)
    assert forest.average_effect().std_error < 0.15
    barred = forest.estimate()[X.a < -1]
    np.testing.assert_allclose(barred.estimate, forest.average_effect().estimate, atol=0.03)
    assert set(barred.status) == {"weak_instrument"}
    with pytest.raises(InputError, match="over everyone is not identified"):
        forest.average_effect("all")
    with pytest.raises(InputError, match="treatment does not vary"):
        forest.average_effect(subset=X.a < -0.5)


def weak_dose(strength, instruments=1):
    random, X = people(800)
    z, hidden = random.normal(size=(800, instruments)), random.normal(size=800)
    w = strength * z.sum(axis=1) + hidden
    return X, w + 2 * hidden + random.normal(size=800), w, z


def test_a_weak_instrument_gets_the_anderson_rubin_interval():
    X, y, w, z = weak_dose(0.12)
    found = fit(X, y, w, z, **UNCENTRED).average_effect()
    y, w, z = (own - own.mean() for own in (y, w, z[:, 0]))
    assert found.estimate == pytest.approx(z @ y / (z @ w))
    for end in (found.ci_low, found.ci_high):
        test = scipy.stats.ttest_1samp(z * (y - end * w), 0)
        assert test.pvalue == pytest.approx(0.05, abs=0.002)
    assert found.p_value == pytest.approx(scipy.stats.ttest_1samp(z * y, 0).pvalue, abs=0.002)
    assert found.estimate - found.ci_low > 1.5 * (found.ci_high - found.estimate)


@pytest.mark.parametrize("instruments", [1, 3])
def test_an_idle_instrument_rules_out_nothing(instruments):
    with pytest.warns(EstimationWarning, match="instrument is weak"):
        found = (forest := fit(*weak_dose(0, instruments))).average_effect()
    with pytest.raises(InputError, match="too weak"):
        forest.best_linear_projection()
    assert (found.ci_low, found.ci_high) == (-np.inf, np.inf)


def test_several_treatments_and_instruments_give_two_stage_least_squares():
    random, X = people(800)
    z, (r, hidden, noise) = random.normal(size=(800, 3)), random.normal(size=(3, 800))
    w = pd.DataFrame({"u": z[:, 0] + z[:, 1] + hidden, "v": z[:, 2] - z[:, 1] + r + hidden})
    y = 2 * w.u - w.v + r + hidden + noise
    forest = fit(X, y, w, z, regressors=r, outcome_hat=0, treatment_hat=0, instrument_hat=0)
    found, centred = forest.average_effect(), forest._model.sample.residuals("regressors")
    peer = IV2SLS(y, sm.add_constant(centred), w, z).fit()
    np.testing.assert_allclose(found.estimate, peer.params[["u", "v"]])
    np.testing.assert_allclose(found.std_error, peer.std_errors[["u", "v"]], rtol=0.01)


def test_uniform_weights_adjust_for_the_covariates_and_allow_for_a_weak_instrument():
    X, y, w, z = weak_dose(0)
    found = LocalGMM("instrumental").fit(X, y + X.a, treatment=w, instrument=z).estimate().iloc[0]
    assert found.estimate == pytest.approx(
        IV2SLS(y + X.a, sm.add_constant(X), w, z).fit().params.endog
    )
    assert (found.ci_low, found.ci_high, found.status) == (-np.inf, np.inf, "weak_instrument")


def first_stage(forest):
    return forest.diagnose().table.set_index("check").value["overall first-stage F"]


def test_strength_is_measured_given_the_covariates():
    X, y, w, z = weak_dose(0.2)
    peer = sm.OLS(w, sm.add_constant(z)).fit(cov_type="HC1").tvalues[1] ** 2
    assert first_stage(fit(X, y, w, z, **UNCENTRED)) == pytest.approx(peer, rel=0.01)
    echo = X.a + np.random.default_rng(1).normal(size=800)
    assert first_stage(fit(X, y, w + X.a, echo)) < 6


@pytest.mark.parametrize("seed", range(3))
def test_rows_stay_near_the_pooled_estimate_under_a_faint_first_stage(seed):
    random, X = people(8000, seed)
    z, taste = random.integers(0, 2, 8000), random.random(8000)
    w = taste < 0.3 + 0.07 * z
    forest = fit(X.round(), random.random(8000) < 0.2 + 0.15 * w + 0.3 * taste, w, z)
    pooled, rows = forest.average_effect(), forest.predict()
    assert abs(np.median(rows) - pooled.estimate) < pooled.std_error / 2
    assert abs(rows).max() <= 1

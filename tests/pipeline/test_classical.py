"""Uniform, kernel and nearest-neighbour weights against statsmodels and linearmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from linearmodels.iv import IV2SLS, IVGMM
from scipy.optimize import minimize

from grf_pipeline import CustomMoment, LocalGMM
from grf_pipeline.moments import make_moment


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    d = pd.DataFrame(random.normal(size=(500, 6)), columns=["z1", "z2", "z3", "r", "u", "e"]) + 0.5
    d["w1"], d["w2"] = d.z1 + d.z2 + d.u, 10 * (d.z3 - d.z1 + d.r + d.u * d.e)
    d["y"] = 3 + d.w1 - 0.2 * d.w2 + d.r + d.u + d.e * (1 + d.z1**2)
    return d.assign(const=1.0, g=random.integers(0, 40, 500), s=random.uniform(0.2, 3, 500))


designs = pytest.mark.parametrize(("clustered", "weighted"), [(0, 0), (1, 0), (0, 1), (1, 1)])


def design(data, clustered, weighted):
    return {"cluster": data.g if clustered else None, "sample_weight": data.s if weighted else None}


def assert_fit(fitted, estimates, errors, rtol=1e-8):
    table = fitted.estimate().query("row == 0")
    np.testing.assert_allclose(table.estimate, estimates, rtol=rtol)
    np.testing.assert_allclose(table.std_error, errors, rtol=rtol)


@designs
def test_least_squares(data, clustered, weighted):
    peer = sm.WLS(data.y, data[["const", "w1", "w2"]], data.s if weighted else 1.0)
    peer = (
        peer.fit(cov_type="cluster", cov_kwds={"groups": data.g})
        if clustered
        else peer.fit(cov_type="HC1")
    )
    fitted = LocalGMM("linear").fit(data[["w1", "w2"]], data.y, **design(data, clustered, weighted))
    assert fitted.parameters_ == ["intercept", "w1", "w2"]
    assert_fit(fitted, peer.params, peer.bse)


@designs
@pytest.mark.parametrize("instruments", [["z1", "z3"], ["z1", "z2", "z3"]])
@pytest.mark.parametrize("matrix", ["2sls", "efficient", "identity"])
@pytest.mark.parametrize("small", [False, True])
def test_instrumental_variables(data, clustered, weighted, instruments, matrix, small):
    parts = data.y, data[["const", "r"]], data[["w1", "w2"]], data[instruments]
    weights, by = data.s if weighted else None, {"clusters": data.g} if clustered else {}
    kind = "clustered" if clustered else "robust"
    gmm = IVGMM(*parts, weights=weights, weight_type=kind, **by)
    errors = {"cov_type": kind, "debiased": small, **by}
    efficient = gmm.fit(**errors)
    peer = {
        "2sls": lambda: IV2SLS(*parts, weights=weights).fit(**errors),
        "efficient": lambda: efficient,
        "identity": lambda: gmm.fit(
            iter_limit=1, initial_weight=np.eye(2 + len(instruments)), **errors
        ),
    }[matrix]()
    moment = make_moment("instrumental", {"weight_matrix": matrix, "all_coefficients": True})
    roles = {"treatment": parts[2], "instrument": parts[3], "regressors": data.r}
    fitted = LocalGMM(moment, small_sample=small).fit(
        None, data.y, **roles, **design(data, clustered, weighted)
    )
    order = ["const", "w1", "w2", "r"]
    assert_fit(fitted, peer.params[order], peer.std_errors[order])
    if len(instruments) == 3:
        found = fitted.diagnostics().iloc[0]
        assert found.j_statistic == pytest.approx(efficient.j_stat.stat, rel=1e-8)
        assert found.j_p_value == pytest.approx(efficient.j_stat.pval, rel=1e-8)


def test_first_stage_strength_is_the_robust_f(data):
    fitted = LocalGMM("instrumental").fit(
        None, data.y, treatment=data.w1, instrument=data.z1, regressors=data.r
    )
    peer = sm.OLS(data.w1, data[["const", "z1", "r"]]).fit(cov_type="HC1")
    assert fitted.diagnostics().first_stage_f[0] == pytest.approx(peer.tvalues.z1**2, rel=1e-8)


@pytest.mark.parametrize("name", ["logistic", "poisson"])
def test_generalised_linear_models(data, name):
    y, family = (
        (data.y > 5, sm.families.Binomial())
        if name == "logistic"
        else (abs(data.y).round(), sm.families.Poisson())
    )
    peer = sm.GLM(y, data[["const", "w1", "w2"]], family).fit(cov_type="HC0", tol=1e-13)
    assert_fit(
        LocalGMM(name, small_sample=False).fit(data[["w1", "w2"]], y), peer.params, peer.bse, 1e-7
    )


def test_huber_regression(data):
    X = data[["const", "w1"]]
    huber = sm.RLM(data.y, X).fit(scale_est=sm.robust.HuberScale(1.345, 1e-12, 1000), tol=1e-12)
    found = LocalGMM("huber").fit(X[["w1"]], data.y).predict()[0]
    np.testing.assert_allclose(found, huber.params, rtol=1e-3)  # its scale divides by n − 2


@pytest.mark.parametrize(
    "moment", [("quantile_regression", {"quantile": 0.8}), ("support_vector", {"epsilon": 1.5})]
)
def test_kinked_losses_reach_their_exact_minimum(data, moment):
    X = data[["const", "w1"]].to_numpy()

    def loss(theta):
        residual = data.y.to_numpy() - X @ theta
        if "quantile" in moment[1]:
            return np.sum(residual * (0.8 - (residual < 0)))
        return np.maximum(abs(residual) - 1.5, 0).sum()

    exact = minimize(loss, [3, 1], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-9}).x
    table = LocalGMM(make_moment(*moment)).fit(data[["w1"]], data.y).estimate()[:2]
    assert loss(table.estimate.to_numpy()) == pytest.approx(loss(exact), rel=1e-7)


def test_an_overidentified_moment_of_ones_own_is_iterated_gmm(data):
    def psi(theta, obs):
        return (obs[0] - theta[0] - theta[1] * obs[1]) * np.array([1.0, obs[2], obs[3]])

    fitted = LocalGMM(CustomMoment(psi, parameters=["a", "b"]), small_sample=False)
    fitted.fit(None, data.y, treatment=data.w1, instrument=data[["z1", "z2"]])
    peer = IVGMM(data.y, data.const, data.w1, data[["z1", "z2"]]).fit(iter_limit=50, tol=1e-12)
    assert_fit(fitted, peer.params, peer.std_errors, 1e-4)


@pytest.mark.parametrize(("name", "kind"), [("mean", "lc"), ("local_linear", "ll")])
def test_gaussian_kernel_regression(data, name, kind):
    X, queries = data[["z1", "w2"]], data[["z1", "w2"]][:20] * 0.8
    peer = sm.nonparametric.KernelReg(data.y, X, "cc", kind, bw=[0.6, 9], rng=0).fit(queries)[0]
    fitted = LocalGMM(name, weighting="kernel", kernel="gaussian", bandwidth=[0.6, 9]).fit(
        X, data.y
    )
    np.testing.assert_allclose(fitted.predict(queries), peer, rtol=1e-8)


def test_loess(data):
    queries = np.linspace(-1, 2, 20)
    peer = sm.nonparametric.lowess(data.y, data.z1, frac=0.3, it=0, xvals=queries)
    fitted = LocalGMM("local_linear", weighting="knn", kernel="tricube", n_neighbors=150)
    np.testing.assert_allclose(fitted.fit(data.z1, data.y).predict(queries), peer, rtol=1e-8)


@pytest.mark.parametrize(("kernel", "shape"), [("epanechnikov", (2, 1)), ("tricube", (3, 3))])
def test_compact_kernels(data, kernel, shape):
    fitted = LocalGMM("mean", weighting="kernel", kernel=kernel, bandwidth=0.4).fit(data.z1, data.y)
    heights = np.maximum(1 - abs(data.z1 / 0.4) ** shape[0], 0) ** shape[1]
    table = fitted.estimate([0.0, 50.0])
    assert table.estimate[0] == pytest.approx(np.average(data.y, weights=heights), rel=1e-12)
    assert list(table.status) == ["ok", "no_neighbours"]


@pytest.mark.parametrize("weighting", ["kernel", "knn"])
@pytest.mark.parametrize("moment", ["mean", "local_linear", "quantile", "huber"])
def test_cross_validation_narrows_for_a_wiggly_curve(weighting, moment):
    random = np.random.default_rng(0)
    x, noise = random.random(800), 0.3 * random.normal(size=800)
    wiggly, flat = (
        LocalGMM(moment, weighting=weighting).fit(x, y) for y in (np.sin(20 * x) + noise, noise)
    )
    assert 3 * wiggly.weights(x[:50]).nnz < flat.weights(x[:50]).nnz
    centre = wiggly.predict(x).reshape(800, -1)[:, int(moment == "quantile")]
    assert np.mean((centre - np.sin(20 * x)) ** 2) < 0.015

"""The user's own ψ."""

import numpy as np
import pytest

from grf_pipeline import CausalForest, CustomMoment, InputError, LocalGMM, MomentForest, load
from grf_pipeline.runtime.user_code import load_reference

random = np.random.default_rng(0)
X, W = random.normal(size=(800, 3)), random.integers(0, 2, 800)
Y = X[:, 1] + 2 * (X[:, 0] > 0) * W + random.normal(size=800)


def psi(theta, obs):
    residual = obs[0] - theta[0] - theta[1] * obs[1]
    return residual, residual * obs[1]


def jacobian(theta, obs):
    return (-1.0, -obs[1]), (-obs[1], -(obs[1] ** 2))


@pytest.mark.parametrize("derivative", [None, jacobian])
def test_a_handwritten_causal_moment_is_the_causal_forest(derivative):
    options = {"parameters": ["a", "tau"], "interest": ["tau"], "centre": ["outcome", "treatment"]}
    own = MomentForest(CustomMoment(psi, jacobian=derivative, **options), n_estimators=100)
    found, expected = (
        f.fit(X, Y, treatment=W).estimate()
        for f in (own, CausalForest(n_estimators=100, adaptive=False))
    )
    np.testing.assert_allclose(found.estimate, expected.estimate, atol=0.02)
    np.testing.assert_allclose(found.std_error, expected.std_error, atol=0.02)


def test_a_bare_function_may_return_a_bare_number():
    fitted = LocalGMM(lambda theta, obs: obs[0] * 1e9 - np.exp(theta[0]) * 1e9).fit(None, Y**2)
    assert fitted.parameters_ == ["theta0"]
    assert fitted.predict()[0] == pytest.approx(np.log(np.mean(Y**2)), rel=1e-10)


def test_reaches_workers_that_lack_its_file(client, tmp_path, monkeypatch):
    source = "import numba\nSHIFT = 5.0\n@numba.njit\ndef moved(y):\n    return y + SHIFT\n"
    (tmp_path / "only_here.py").write_text(
        source + "def psi(t, obs):\n    return moved(obs[0]) - t[0]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for function in (__import__("only_here").psi, load_reference("only_here.py:psi", tmp_path)):
        forest = MomentForest(function, n_estimators=20, client=client).fit(X, Y)
        np.testing.assert_allclose(forest.predict(X[:5]), forest.weights(X[:5]) @ Y + 5)


def raises_on_large_outcomes(theta, obs):
    if obs[0] > 4:
        raise ValueError("too large")
    return obs[0] - theta[0]


@pytest.mark.parametrize(
    ("moment", "message"),
    [
        (lambda theta, obs: obs[7] - theta[0], "failed on the first row.*IndexError"),
        (lambda theta, obs: obs[0] - theta[0] + len(vars(np.pi.__class__)), "Numba cannot compile"),
        (raises_on_large_outcomes, "raises an error or is not finite for"),
        (lambda theta, obs: 1 + np.exp(theta[0]), "did not converge"),
        (lambda theta, obs: 0.5 - (obs[0] < theta[0]), "must be smooth"),
        (CustomMoment(psi, parameters=["a", "b", "c"]), "must return 3 or more"),
        (CustomMoment(psi, interest=["tau"]), "'tau' is not a parameter"),
        (CustomMoment(psi, jacobian=psi), "Jacobian must have 2 line"),
    ],
)
def test_a_faulty_moment_is_refused(moment, message):
    with pytest.raises(InputError, match=message):
        MomentForest(moment).fit(X, Y, treatment=W)


def test_a_local_failure_is_a_status():
    def guarded(theta, obs):
        if theta[0] > 1.5:
            raise ValueError("out of range")
        return obs[0] - theta[0]

    fitted = LocalGMM(guarded, weighting="knn", n_neighbors=50).fit(X[:, :1], 2 * X[:, 0])
    table = fitted.estimate([[0.0], [2.0]])
    assert list(table.status) == ["ok", "not_converged"]
    assert table.estimate.isna().tolist() == [False, True]


def test_local_separation_is_a_status():
    y = np.where(X[:, 0] > 0, W | (Y > 0), Y > 0)
    fitted = LocalGMM("logistic", weighting="knn", n_neighbors=100).fit(X[:, :1], y, regressors=W)
    assert list(fitted.estimate([[-1.0], [1.0]]).status) == ["ok"] * 2 + ["not_converged"] * 2


def test_a_saved_model_needs_the_same_function_back(tmp_path):
    MomentForest(psi, n_estimators=4).fit(X, Y, treatment=W).save(tmp_path / "model")
    with pytest.raises(InputError, match="models store no code"):
        load(tmp_path / "model")
    with pytest.raises(InputError, match="not the one"):
        load(tmp_path / "model", lambda theta, obs: (obs[0] - theta[0], obs[1] - theta[1]))
    assert load(tmp_path / "model", psi).parameters_ == ["theta0", "theta1"]

"""One small problem with known, constant parameters for every registered moment."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

from grf_pipeline import CustomMoment, LocalGMM, MomentForest, moments
from grf_pipeline.moments import make_moment


@dataclass
class Case:
    moment: object
    X: pd.DataFrame
    y: object
    truth: dict
    arguments: dict = field(default_factory=dict)

    def fit(self, estimator, **extra):
        return estimator.fit(self.X, self.y, **self.arguments | extra)


def trial(n=500, p=4, seed=0):
    random = np.random.default_rng(seed)
    X, w = random.normal(size=(n, p)), random.integers(0, 2, n)
    return X, X[:, 1] + 2 * (X[:, 0] > 0) * w + random.normal(size=n), w


def people(n, seed=0):
    """A generator, and three normal covariates from it."""
    random = np.random.default_rng(seed)
    return random, pd.DataFrame(random.normal(size=(n, 3)), columns=list("abc"))


def covers(result, truth):
    assert np.all(abs(result.estimate - np.array(truth)) < 3.5 * result.std_error), result


def exponential_psi(theta, obs):
    residual = obs[0] - np.exp(theta[0] + theta[1] * obs[1])
    return residual, residual * obs[1]


def make_case(name, n=600, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.random((n, 2)), columns=["a", "b"])
    r, e, u, z1, z2, z3 = (
        pd.Series(random.normal(size=n), name=k) for k in ("r", "e", "u", "z1", "z2", "z3")
    )
    w = pd.Series(random.integers(0, 2, n), name="w")
    arm = pd.Series(random.choice(["none", "mail", "call"], n), name="arm")
    dose, other = (z1 + z2 + u).rename("dose"), (z3 - z2 + r + u).rename("other")
    line, slope = {"intercept": 1.0, "r": 2.0}, {"regressors": r}
    index = {"intercept": 0.2, "r": 0.5}
    life, lost = random.exponential([[1], [3]], (2, n)) if "survival" in name else (1, 1)
    moment, y, truth, arguments = {
        "survival": (
            make_moment("survival", {"times": [0.5, 1], "horizon": 1.5}),
            np.minimum(life, lost),
            {"S(0.5)": np.exp(-0.5), "S(1)": np.exp(-1), "rmst(1.5)": 1 - np.exp(-1.5)},
            {"event": pd.Series(life <= lost, w.index, name="died")},
        ),
        "causal_survival": (
            make_moment("causal_survival", {"horizon": 1.5}),
            np.minimum(life * (1 + w), lost),
            {"w": 2 * (1 - np.exp(-0.75)) - (1 - np.exp(-1.5))},
            {"treatment": w, "event": (life * (1 + w) <= lost).rename("died")},
        ),
        "mean": ("mean", 1 + e, {"mean": 1.0}, {}),
        "means": ("mean", pd.DataFrame({"low": e, "high": 1000 + u}), {"low": 0, "high": 1000}, {}),
        "local_linear": ("local_linear", 1 + e, {"mean": 1.0}, {}),
        "probability": ("probability", arm, dict.fromkeys(["call", "mail", "none"], 1 / 3), {}),
        "quantile": ("quantile", e, {f"q{q}": ndtri(q) for q in (0.1, 0.5, 0.9)}, {}),
        "causal": ("causal", 2 * w + e, {"w": 2.0}, {"treatment": w}),
        "multi_arm": (
            make_moment("multi_arm", {"baseline": "none"}),
            (arm == "mail") + 3 * (arm == "call") + e,
            {"call": 3.0, "mail": 1.0},
            {"treatment": arm},
        ),
        "instrumental": (
            "instrumental",
            2 * dose + u + e,
            {"dose": 2.0},
            {"treatment": dose, "instrument": z1},
        ),
        "gmm": (
            "instrumental",
            2 * dose - other + r + u + e,
            {"dose": 2.0, "other": -1.0},
            {
                "treatment": pd.concat([dose, other], axis=1),
                "instrument": pd.concat([z1, z2, z3], axis=1),
                **slope,
            },
        ),
        "linear": (
            "linear",
            1 + 2 * (r + 1) - w + e,
            line | {"w": -1.0},
            {"regressors": pd.concat([r + 1, w], axis=1)},
        ),
        "logistic": ("logistic", random.random(n) < expit(0.2 + 0.5 * r), index, slope),
        "poisson": ("poisson", random.poisson(np.exp(0.2 + 0.5 * r)), index, slope),
        "huber": ("huber", 1 + 2 * r + random.standard_t(2, n), line, slope),
        "quantile_regression": (
            make_moment("quantile_regression", {"quantile": 0.75}),
            1 + 2 * r + e - ndtri(0.75),
            line,
            slope,
        ),
        "support_vector": ("support_vector", 1 + 2 * r + e, line, slope),
        "custom": (
            CustomMoment(exponential_psi, parameters=["level", "rate"], interest=["rate"]),
            np.exp(0.2 + 0.5 * w) + e,
            {"rate": 0.5},
            {"treatment": w},
        ),
    }[name]
    return Case(moment, X, y, truth, arguments)


def make_estimator(case, weighting, **options):
    if weighting == "forest":
        return MomentForest(case.moment, **{"n_estimators": 60, "min_node_size": 20} | options)
    size = {"kernel": {"bandwidth": 0.6}, "knn": {"n_neighbors": 250}}.get(weighting, {})
    return LocalGMM(case.moment, weighting=weighting, **size | options)


# Panels and cutoffs have tests of their own.
MOMENTS = [name for name, kind in moments.MOMENTS.items() if not kind.whole_design]

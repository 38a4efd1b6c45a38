"""Survival forests and categorical covariates: our error beside grf's, paired on the same data."""

import re

import numpy as np
import pandas as pd
from designs import by_grf, draw, fit, heading, ratio, show, squared_error
from jobs import parser

import grf_pipeline as grf

TIMES = (0.25, 0.5, 1)  # as in peers/grf.R


def survival(pairs, arguments):
    for (train, test), peer in zip(
        pairs, by_grf(arguments.rscript, "survival", pairs, 1000), strict=True
    ):
        own = fit(train, grf.SurvivalForest, times=TIMES).predict(test["X"]).T.ravel()
        yield own, peer.estimate, np.concatenate([test["truth"](f"S({time})") for time in TIMES])


def causal_survival(pairs, arguments):
    for (train, test), peer in zip(
        pairs, by_grf(arguments.rscript, "causal_survival", pairs), strict=True
    ):
        own = fit(train, grf.CausalSurvivalForest, horizon=1).predict(test["X"])
        yield own, peer.estimate, test["truth"]


def shops(n, random, spread=1.0):
    """The effect is x₁, plus a term for each of 200 shops. `noise` has 1,000 idle levels."""
    X, shop = pd.DataFrame(random.normal(size=(n, 5))).add_prefix("v"), random.integers(0, 200, n)
    truth = X.v0.to_numpy() / 2 + spread * np.random.default_rng(0).normal(size=200)[shop]
    treated, noise = random.random(n) < 0.5, pd.Categorical(random.integers(0, 1000, n))
    y = X.v1.to_numpy() + (treated - 0.5) * truth + random.normal(size=n)
    X["shop"] = pd.Categorical(shop, range(200))
    return {"X": X, "y": y, "treatment": treated, "truth": truth, "noise": noise}


def one_hot(pairs, arguments):
    for (train, test), peer in zip(pairs, by_grf(arguments.rscript, "causal", pairs), strict=True):
        yield fit(train).predict(test["X"]), peer.estimate, test["truth"]


def idle_levels(pairs, arguments):
    """Here the peer is our own fit without the idle column."""
    for pair in pairs:
        noisy = [part | {"X": part["X"].assign(noise=part["noise"])} for part in pair]
        yield *(fit(train).predict(test["X"]) for train, test in (noisy, pair)), pair[1]["truth"]


CASES = [
    (survival, "lifetimes", 2000, {"p": 10}),
    (survival, "lifetimes", 2000, {"p": 5, "strength": 2.0, "censoring": 1.5}),
    (causal_survival, "treated_lifetimes", 2000, {"p": 10}),
    (causal_survival, "treated_lifetimes", 2000, {"p": 5, "censoring": 1.5}),
    (one_hot, shops, 5000, {}),
    (idle_levels, shops, 5000, {}),
    (idle_levels, shops, 5000, {"spread": 0.0}),
]

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--replications", type=int, default=8)
    chosen = options.parse_args()
    heading("Case", "Our MSE", "Peer's MSE", "Ratio", "Correlation")
    for compare, design, rows, settings in CASES:
        name = " ".join([compare.__name__, f"n={rows}", *(f"{k}={v}" for k, v in settings.items())])
        if re.search(chosen.only, name):
            drawn = [draw(design, rows, settings, 0, index) for index in range(chosen.replications)]
            found = list(compare(drawn, chosen))
            own, peer = ([squared_error(each[side], each[2]) for each in found] for side in (0, 1))
            agreement = np.mean([np.corrcoef(each[0], each[1])[0, 1] for each in found])
            show(name, np.mean(own), np.mean(peer), ratio(own, peer), agreement)

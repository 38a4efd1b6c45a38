"""Designs that defeat a sum of curves: tangled confounding, Friedman's function, several arms."""

import re
import subprocess
import tempfile
import warnings
from pathlib import Path

import joblib
import numpy as np
from designs import draw, fit, heading, show, squared_error, write_pair
from jobs import HERE, parser
from scipy import special

from grf_pipeline import MultiArmCausalForest, RegressionForest

CONFOUNDERS = {
    "a product": lambda x: x[0] * x[1],
    "a checkerboard": lambda x: np.sign(x[0]) * np.sign(x[1]),
    "steps": lambda x: 2.0 * (x[0] > 0.5) * (x[1] < 0.3) - (x[2] > -0.4),
}
SPREADS = {"weak": 0.15, "strong": 0.6}  # of the arms' effects, where the noise's is 1


def confounded(n, random, through):
    """The average effect is 1."""
    x = random.normal(size=(10, n))
    confounder, truth = CONFOUNDERS[through](x), 1 + x[3] / 2
    treated = random.random(n) < 0.1 + 0.8 * special.expit(1.5 * confounder)
    y = 1.5 * confounder + treated * truth + random.normal(size=n)
    return {"X": x.T, "y": y, "treatment": treated}


def friedman(n, random):
    x = random.random((10, n))
    truth = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    return {"X": x.T, "y": truth + random.normal(size=n), "truth": truth}


def three_arms(n, random, spread):
    """The two treatments share one driver of their effects, and each has another of its own."""
    x, arm = random.normal(size=(10, n)), random.integers(0, 3, n)
    own = np.array([np.sign(x[1]), x[2] * (x[3] > 0) * np.sqrt(2)])
    truth = np.array([[0.2], [0.3]]) + spread * (x[0] + own) / np.sqrt(2)
    y = x[4] + x[0] * x[5] / 2 + np.choose(arm, [0, *truth]) + random.normal(size=n)
    return {"X": x.T, "y": y, "treatment": arm, "truth": truth.T}


def average_effect(seed, index, through, adaptive):
    train = draw(confounded, 2000, {"through": through}, seed, index)[0]
    found = fit(train, adaptive=adaptive, random_state=index, n_jobs=1).average_effect()
    return found.ci_low <= 1 <= found.ci_high, found.estimate - 1, found.std_error


def targeting(seed, index, spread, adaptive):
    """For new rows: sums for the slope of each arm's true effect on its estimate; and gains."""
    train, test = draw(three_arms, 6000, {"spread": spread}, seed, index)
    forest = fit(train, MultiArmCausalForest, adaptive=adaptive, random_state=index, n_jobs=1)
    found, truth = forest.predict(test["X"]), test["truth"]
    chosen = np.pad(found, [(0, 0), (1, 0)]).argmax(axis=1)
    gain = np.choose(chosen, [0, *truth.T]).mean() - truth.mean(axis=0).max()
    found = found - found.mean(axis=0)
    return *(found * truth).mean(axis=0), *found.var(axis=0), gain


def _quietly(function, *arguments):
    warnings.simplefilter("ignore")
    return function(*arguments)


def repeat(seed, count, function, *arguments):
    tasks = (joblib.delayed(_quietly)(function, seed, index, *arguments) for index in range(count))
    return np.array(joblib.Parallel(2)(tasks), float).T


def show_confounding(chosen):
    heading("Confounding through", "Adaptive", "Coverage", "Bias", "Standard error")
    for through in CONFOUNDERS:
        for adaptive in (True, False):
            found = repeat(chosen.seed, chosen.replications, average_effect, through, adaptive)
            show(through, adaptive, *found.mean(axis=1))


def show_friedman(chosen):
    heading("Friedman's function", "Our RMSE", "LightGBM's", "Our coverage")
    for index in range(3):
        train, test = pair = draw(friedman, 10_000, {}, chosen.seed, index)
        found, truth = fit(train, RegressionForest).estimate(test["X"]), test["truth"]
        with tempfile.TemporaryDirectory() as folder:
            source = write_pair(pair, Path(folder, "data.csv"))
            printed = subprocess.check_output([chosen.python, HERE / "peers/boosted.py", source])
        estimates = found.estimate, np.array(printed.split(), float)
        covered = (found.ci_low <= truth) & (truth <= found.ci_high)
        show(index, *(squared_error(own, truth) ** 0.5 for own in estimates), covered.mean())


def show_arms(chosen):
    heading("Heterogeneity", "Adaptive", "Slope", "Slope", "Gain over the best arm", "Least gain")
    for name, spread in SPREADS.items():
        for adaptive in (True, False):
            *sums, gains = repeat(
                chosen.seed, chosen.replications // 5, targeting, spread, adaptive
            )
            products, squares = np.mean(sums, axis=1).reshape(2, 2)
            show(name, adaptive, *products / squares, gains.mean(), gains.min())


if __name__ == "__main__":
    parsing = parser(__doc__)
    parsing.add_argument("--replications", type=int, default=100)
    parsing.add_argument("--seed", type=int, default=2028)
    arguments = parsing.parse_args()
    for part in (show_confounding, show_friedman, show_arms):
        if re.search(arguments.only, part.__name__):
            part(arguments)

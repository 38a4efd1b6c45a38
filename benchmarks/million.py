"""The default causal forest on a million rows: error and coverage at 5,000 new points.

To measure another commit, unpack it and put it and its pipeline/ folder first on PYTHONPATH.
"""

import argparse
import re
import time

import numpy as np
from scipy.special import expit

from grf_pipeline import CausalForest

COLUMNS, POINTS = 12, 5000
EFFECTS = {
    "smooth": lambda X: np.sin(3 * X[:, 0]) * expit(6 * X[:, 1] - 3) + X[:, 4] / 2,
    "weak": lambda X: 0.1 + 0.1 * (X[:, 0] > 0.6) * X[:, 1] + 0.05 * np.cos(5 * X[:, 4]),
    "intricate": lambda X: (
        1.0 * (abs(X[:, [0, 1, 4]] - 0.5) < 0.3).all(axis=1)
        + np.sin(8 * X[:, 5] * X[:, 6]) * X[:, 7]
    ),
}


def draw(effect, rows, seed):
    random = np.random.default_rng(seed)
    X = random.random((rows, COLUMNS))
    treated = random.random(rows) < 0.25 + 0.5 * X[:, 2] * X[:, 3] + 0.2 * X[:, 0]
    level = 2 * X[:, 2] + np.cos(4 * X[:, 3]) + X[:, 0] * X[:, 8]
    return X, level + treated * effect(X) + random.normal(size=rows), treated


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the effects whose name matches")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--trees", type=int)
    parser.add_argument("--seed", type=int, default=1)
    asked = parser.parse_args()
    print("| Effect | MSE × 1,000 | Coverage | Median standard error | Seconds |")
    print("|---" * 5 + "|")
    for name, effect in EFFECTS.items():
        if re.search(asked.only, name):
            (X, y, treated), started = draw(effect, asked.rows, asked.seed), time.perf_counter()
            forest = CausalForest(n_estimators=asked.trees).fit(X, y, treatment=treated)
            points = draw(effect, POINTS, 0)[0]
            table, truth = forest.estimate(points), effect(points)
            error = 1000 * np.mean((table.estimate - truth) ** 2)
            covered = np.mean((table.ci_low <= truth) & (truth <= table.ci_high))
            typical, seconds = table.std_error.median(), time.perf_counter() - started
            print(f"| {name} | {error:.2f} | {covered:.2f} | {typical:.3f} | {seconds:.0f} |")
            del forest

"""Coverage of the average effect, and size and power of the default heterogeneity test."""

import itertools
import re
import warnings

import joblib
import numpy as np
from designs import draw, fit, heading, show
from jobs import parser

from grf_pipeline.studies.designs import DESIGNS


def schools(n, random, slope=0.0, by_school=True):
    """Schools of uneven size, with shocks to their level and their effect; weighted pupils."""
    count = n // 10
    school = random.choice(count, n, p=np.linspace(1, 3, count) / (2 * count))
    X = np.column_stack([random.random((n, 3)), random.random((count, 2))[school]])
    treated = random.random(count)[school] < 0.5 if by_school else random.random(n) < 0.5
    level, shock = random.normal(scale=0.5, size=(2, count))[:, school]
    truth = 1 + slope * (X[:, 0] - 0.5)
    y = X[:, 1] + X[:, 3] + level + treated * (truth + shock) + random.normal(size=n)
    design = {"cluster": school, "sample_weight": random.uniform(0.5, 2, n)}
    return {"X": X, "y": y, "treatment": treated, "truth": truth, **design}


CASES = {
    "confounded, constant": (DESIGNS["table1"], {"p": 5, "setting": "confounding"}),
    "confounded, varying": (DESIGNS["table1"], {"p": 5, "setting": "both"}),
    "treated by school, constant": (schools, {}),
    "clustered, varying": (schools, {"slope": 2.0, "by_school": False}),
}


def replicate(design, options, adaptive, index, truth):
    warnings.simplefilter("ignore")
    train, _ = draw(design, 1500, options, 0, index)
    forest = fit(train, n_estimators=400, adaptive=adaptive, random_state=index, n_jobs=1)
    average = forest.average_effect()
    return average.ci_low <= truth <= average.ci_high, forest.heterogeneity_test().p_value < 0.05


if __name__ == "__main__":
    parsing = parser(__doc__)
    parsing.add_argument("--replications", type=int, default=500)
    chosen = parsing.parse_args()
    heading("Design", "Adaptive", "Coverage, %", "Rejections, %")
    for adaptive, (name, (design, options)) in itertools.product((True, False), CASES.items()):
        if re.search(chosen.only, name):
            truth = design(4_000_000, np.random.default_rng(0), **options)["truth"].mean()
            found = joblib.Parallel(2)(
                joblib.delayed(replicate)(design, options, adaptive, index, truth)
                for index in range(chosen.replications)
            )
            shares = 100 * np.mean(found, axis=0)
            errors = np.sqrt(shares * (100 - shares) / chosen.replications)
            show(name, adaptive, *map("{:.1f} ± {:.1f}".format, shares, errors))

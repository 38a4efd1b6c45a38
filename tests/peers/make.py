"""Simulate the data, run grf and EconML on them, and store the results that the tests read.

    micromamba create -p R_ENV -c conda-forge r-grf=2.6.1 r-jsonlite
    python -m venv PYTHON_ENV && PYTHON_ENV/bin/pip install econml==0.17.1
    PYTHON_ENV/bin/python tests/peers/make.py --rscript R_ENV/bin/Rscript

It uses one thread, and nothing of this project. `stored.py` describes the files.
"""

import argparse
import importlib.metadata
import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from econml import grf as econml_forests
from econml.dr import LinearDRLearner
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

HERE = Path(__file__).parent
RESULTS = HERE / "results"
ROWS, QUERIES, SCHOOLS = 600, 60, 60
SEEDS, TREES = 20, 2000
COVARIATES = ["x0", "x1", "x2", "x3"]


def simulate():
    """One table for every design. Its last rows are the queries, which no forest is fitted on."""
    random, n = np.random.default_rng(0), ROWS + QUERIES
    x0, x1, x2, x3 = random.random((4, n))
    level, effect = 2 * x1, 2 / (1 + np.exp(-10 * (x0 - 0.5)))
    propensity = 0.3 + 0.4 * x1
    w = random.random(n) < propensity
    school = random.choice(SCHOOLS, n, p=np.linspace(1, 3, SCHOOLS) / (2 * SCHOOLS))
    shock = random.normal(scale=0.5, size=SCHOOLS)[school]
    arm = random.choice(3, n, p=[0.4, 0.3, 0.3])
    dose, other = x1 + random.normal(size=n), random.normal(size=n)
    z, confounder = random.random(n) < 0.5, random.normal(size=n)
    taken = np.where(random.random(n) < 0.75, z, confounder > 0)
    failure = random.exponential(0.4 + 0.5 * x1 + 0.5 * w * effect)
    censoring = random.exponential(1.5 + 2 * x2)
    noise = random.normal(size=(5, n))
    columns = {
        **dict(zip(COVARIATES, (x0, x1, x2, x3), strict=True)),
        "gappy": np.where(random.random(n) < 0.3 * x0, np.nan, x0),
        "school": school,
        "weight": 0.25 + 2 * random.random(n) ** 2 + w * x2,
        "w": w,
        "propensity": propensity,
        "y": level + w * effect + shock + noise[0],
        "label": np.digitize(effect + x1 + random.normal(size=n), [1, 2]),
        "y_spread": x1 + (1 + 2 * (x0 > 0.5)) * noise[1],
        "arm": arm,
        "y_arm": level + (arm == 1) * effect - (arm == 2) * 2 * x2 + noise[2],
        "dose": dose,
        "other": other,
        "y_dose": level + dose * effect + other * x2 + noise[3],
        "z": z,
        "taken": taken,
        "y_taken": level + taken * effect + confounder + noise[4] / 2,
        "time": np.ceil(50 * np.minimum(failure, censoring)) / 50,
        "event": failure <= censoring,
    }
    return pd.DataFrame(columns).astype(float).round(3)


def summarise(runs):
    """The mean of the runs, and their standard deviation from seed to seed.

    `runs` is (groups, seeds, ...). Differences between groups are not counted as spread.
    """
    spread = np.sqrt(runs.var(axis=1, ddof=1).mean(axis=0))
    return np.array([runs.mean(axis=(0, 1)), spread], np.float32)


def over_seeds(case, groups):
    """`groups` holds lists of runs, each a dict of arrays by quantity."""
    results = {}
    for quantity in groups[0][0]:
        runs = np.array([[run[quantity] for run in group] for group in groups], float)
        results[f"forest/{case}/{quantity}"] = summarise(runs)
        if quantity == "std_error":
            results[f"forest/{case}/mean_std_error"] = summarise(runs.mean(2, keepdims=True))
    return results


def run_grf(rscript, only):
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "grf.json"
        arguments = [HERE / "make.R", RESULTS / "data.csv", output, ROWS, SEEDS, TREES, only]
        subprocess.run([rscript, *map(str, arguments)], check=True)
        answers = json.loads(output.read_text())
    results = {name: np.array(values, float) for name, values in answers["exact"].items()}
    for case, groups in dict(answers["forests"]).items():
        results |= over_seeds(case, groups)
    return results, answers["versions"]


def econml_summaries(train):
    """A doubly robust learner's cross-fitted nuisances, and what it concludes from them."""
    X, y, w = train[COVARIATES].to_numpy(), train.y.to_numpy(), train.w.to_numpy()
    folds = list(KFold(3).split(X))

    def fit(**columns):
        return LinearDRLearner(
            model_regression=GradientBoostingRegressor(max_depth=2, random_state=0),
            model_propensity=LogisticRegression(),
            cv=folds,
            random_state=0,
        ).fit(y, w, **columns)

    average, projection = fit(W=X), fit(X=X[:, :2], W=X[:, 2:])
    propensity, untreated, treated = np.empty((3, ROWS))
    models = zip(average.models_propensity[0], average.models_regression[0], strict=True)
    for (_, rows), (classifier, regression) in zip(folds, models, strict=True):
        propensity[rows] = classifier.predict_proba(X[rows])[:, 1]
        for arm, level in enumerate((untreated, treated)):
            level[rows] = regression.predict(np.column_stack([X[rows], np.full(len(rows), arm)]))
    ate = average.intercept__inference(T=1)
    return {
        "summary/plain/outcome_hat": untreated + propensity * (treated - untreated),
        "summary/plain/treatment_hat": propensity,
        "summary/plain/effect": treated - untreated,
        "summary/plain/all": np.array([ate.point_estimate, ate.stderr]).reshape(1, 2),
        "summary/plain/projection": np.append(projection.intercept_(T=1), projection.coef_(T=1)),
    }


def econml_predictions(train, queries, only):
    """Forests in the one setting where EconML's options mean what ours do: see the tests."""
    fits = {
        "regression": (econml_forests.RegressionForest, {}, [train.y]),
        "dose": (econml_forests.CausalForest, {"criterion": "het"}, [train.dose, train.y_dose]),
    }
    shared = {
        "n_estimators": TREES,
        "max_samples": 0.5,
        "min_samples_split": 61,
        "min_samples_leaf": 1,
        "min_balancedness_tol": 0.3,
        "honest": False,
        "inference": False,
        "n_jobs": 1,
    }
    results = {}
    for case, (kind, options, columns) in fits.items():
        if not re.search(only, case):
            continue
        forests = (kind(**shared, **options, random_state=seed) for seed in range(SEEDS))
        runs = [
            {"estimate": forest.fit(train[["x0"]], *columns).predict(queries[["x0"]])}
            for forest in forests
        ]
        results |= over_seeds(case, [runs])
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rscript", default="Rscript", help="of an R with grf and jsonlite")
    parser.add_argument("--only", help="a pattern: regrow these forests, and keep the others")
    chosen = parser.parse_args()
    only = chosen.only or "."
    RESULTS.mkdir(exist_ok=True)
    simulate().to_csv(RESULTS / "data.csv", index=False, float_format="%g")
    data = pd.read_csv(RESULTS / "data.csv")
    train, queries = data[:ROWS], data[ROWS:]

    grf, versions = run_grf(chosen.rscript, only)
    econml = econml_summaries(train) | econml_predictions(train, queries, only)
    for peer, results in {"grf": grf, "econml": econml}.items():
        path = RESULTS / f"{peer}.npz"
        kept = dict(np.load(path)) if chosen.only else {}
        np.savez_compressed(path, **dict(sorted((kept | results).items())))
    versions |= {name: importlib.metadata.version(name) for name in ("econml", "scikit-learn")}
    manifest = {"versions": versions, "rows": ROWS, "seeds": SEEDS, "trees": TREES}
    (RESULTS / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


if __name__ == "__main__":
    main()

"""python others.py PEER TREES DATA: time a Python peer on two threads and print the seconds.

Settings follow grf's defaults as far as each peer allows. It runs in the peers' own environment.
"""

import math
import sys
import time

import pandas as pd


def econml(table, X, trees, mtry):
    from econml.grf import CausalForest, RegressionForest

    shared = {"max_samples": 0.5, "max_features": mtry, "min_samples_leaf": 5, "n_jobs": 2}
    started = time.perf_counter()
    centred = {}
    for column in ("y", "w"):
        nuisance = RegressionForest(max(50, trees // 4), inference=False, **shared)
        centred[column] = table[column] - nuisance.fit(X, table[column]).oob_predict(X).ravel()
    forest = CausalForest(trees, subforest_size=2, **shared).fit(X, centred["w"], centred["y"])
    forest.oob_predict(X)  # EconML has no out-of-bag variances, so its job is the smaller one
    return started


def quantile_forest(table, X, trees, mtry):
    from quantile_forest import RandomForestQuantileRegressor

    started = time.perf_counter()
    # It has no honesty, so it grows on the quarter of the rows that our trees grow on.
    forest = RandomForestQuantileRegressor(
        trees,
        max_samples=0.25,
        max_features=mtry,
        min_samples_split=6,
        max_samples_leaf=None,
        n_jobs=2,
    )
    forest.fit(X, table.y).predict(X, quantiles=[0.1, 0.5, 0.9], oob_score=True)
    return started


def ydf(table, X, trees, mtry):
    import ydf

    started = time.perf_counter()
    ydf.RandomForestLearner(
        label="y",
        task=ydf.Task.REGRESSION,
        num_trees=trees,
        num_candidate_attributes=mtry,
        honest=True,
        bootstrap_size_ratio=0.5,
        sampling_with_replacement=False,
        min_examples=3,  # a parent then needs 6 rows, as ours does
        max_depth=-1,
        num_threads=2,
    ).train(table.filter(regex="^(x|y$)"), verbose=0)
    return started


if __name__ == "__main__":
    data = pd.read_csv(sys.argv[3])
    covariates = data.filter(regex="^x").to_numpy()
    columns = covariates.shape[1]
    candidates = min(columns, math.ceil(math.sqrt(columns) + 20))
    peer = {"econml": econml, "quantile-forest": quantile_forest, "ydf": ydf}[sys.argv[1]]
    began = peer(data, covariates, int(sys.argv[2]), candidates)
    print(time.perf_counter() - began)

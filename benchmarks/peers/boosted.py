"""python boosted.py DATA: LightGBM's predictions at the test rows of DATA, one to a line.

A held-out fifth chooses the size of the trees, their smoothing and their number.
"""

import itertools
import sys

import lightgbm
import numpy as np
import pandas as pd

GRID = {"num_leaves": (4, 8, 16, 31), "min_data_in_leaf": (10, 40), "extra_trees": (False, True)}
FIXED = {"learning_rate": 0.05, "bagging_fraction": 0.7, "bagging_freq": 1, "verbose": -1}

table = pd.read_csv(sys.argv[1])
X, is_test = table.filter(regex="^x"), table.test == 1


def training_rows():
    return lightgbm.Dataset(X[~is_test], table.y[~is_test])


def validate(settings):
    stopping = [lightgbm.early_stopping(100, verbose=False)]
    held_out = np.arange((~is_test).sum()) % 5 == 0
    folds = [(np.flatnonzero(~held_out), np.flatnonzero(held_out))]
    found = lightgbm.cv(settings, training_rows(), 5000, folds=folds, callbacks=stopping)
    return found["valid l2-mean"]


trials = [FIXED | dict(zip(GRID, own, strict=True)) for own in itertools.product(*GRID.values())]
best, losses = min(((own, validate(own)) for own in trials), key=lambda pair: pair[1][-1])
np.savetxt(sys.stdout, lightgbm.train(best, training_rows(), len(losses)).predict(X[is_test]))

"""python bart.py METHOD DATA OUT: stochtree's effects at the rows of DATA. Prints the seconds.

METHOD is bart or bcf. Both get a propensity from BART, as their authors advise.
"""

import sys
import time

import numpy as np
import pandas as pd
from stochtree import BARTModel, BCFModel

CHAINS = {"num_gfr": 20, "num_burnin": 500, "num_mcmc": 500}  # twice, keeping every second draw
GENERAL = {"random_seed": 0, "num_chains": 2, "keep_every": 2, "num_threads": 1}

method, source, out = sys.argv[1:]
table = pd.read_parquet(source)
X, w, y = (np.array(part, float) for part in (table.filter(regex="^x"), table.w, table.y))
started, chooser = time.perf_counter(), BARTModel()
chooser.sample(X, w, num_gfr=10, num_mcmc=200, general_params={"random_seed": 0, "num_threads": 1})
propensity = chooser.y_hat_train.mean(axis=1).clip(0.01, 0.99)
if method == "bart":
    seen, flipped = (np.column_stack([X, propensity, arm]) for arm in (w, 1 - w))
    model = BARTModel()
    model.sample(seen, y, X_test=flipped, general_params=GENERAL, **CHAINS)
    draws = (model.y_hat_train - model.y_hat_test) * (2 * w - 1)[:, None]
else:
    model = BCFModel()
    model.sample(X, w, y, propensity, general_params=GENERAL, **CHAINS)
    draws = model.tau_hat_train.reshape(len(y), -1)
low, high = np.quantile(draws, [0.025, 0.975], axis=1)
pd.DataFrame({"estimate": draws.mean(axis=1), "ci_low": low, "ci_high": high}).to_csv(out)
print(time.perf_counter() - started)

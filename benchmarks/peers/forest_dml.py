"""python forest_dml.py DATA: print EconML's CausalForestDML effects at the test rows."""

import sys

import pandas as pd
from econml.dml import CausalForestDML

data = pd.read_csv(sys.argv[1])
train, test = (rows for _, rows in data.groupby("test"))
model = CausalForestDML(discrete_treatment=True, n_estimators=2000, n_jobs=2, random_state=0)
model.fit(train.y, train.w, X=train.filter(regex="^x"))
print(*model.effect(test.filter(regex="^x")))

"""Given PEER and FILE, print the peer's estimate, and the seconds of its second run."""

import sys
import time

import pandas as pd


def csdid(table):
    from csdid.att_gt import ATTgt

    start = table.time.where(table.treatment).groupby(table.unit).transform("min").fillna(0)
    names = {"yname": "y", "tname": "time", "idname": "unit", "gname": "start"}
    table = table.assign(start=start.astype(int), unit=table.unit + 1)
    model = ATTgt(**names, data=table, control_group="notyettreated").fit(bstrap=False)
    return model.aggte("simple", bstrap=False).atte["overall_att"]


def rdrobust(table):
    from rdrobust import rdrobust

    return rdrobust(table.y, table.running).coef.iloc[0, 0]


def doubleml(table):
    from doubleml import DoubleMLData, DoubleMLQTE
    from lightgbm import LGBMClassifier

    learner = LGBMClassifier(n_jobs=2, verbose=-1, num_leaves=8)
    data = DoubleMLData(table.astype(float), "y", "treatment")
    return DoubleMLQTE(data, learner, learner, quantiles=[0.25, 0.5, 0.75]).fit().coef[1]


if __name__ == "__main__":
    peer, rows = globals()[sys.argv[1]], pd.read_csv(sys.argv[2])
    peer(rows[:2000])
    started = time.perf_counter()
    print(float(peer(rows)), time.perf_counter() - started)

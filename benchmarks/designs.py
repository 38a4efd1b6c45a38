"""Draws from the study designs, fitted by us and by grf on the same rows."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from jobs import run_grf

import grf_pipeline as grf
from grf_pipeline.studies.designs import DESIGNS

TEST_ROWS = 1000
COLUMNS = {"treatment": "w", "instrument": "z", "event": "d"}


def draw(design, n, options, seed, replication):
    """Training rows and test rows. `design` is a function or the name of one."""
    function = DESIGNS.get(design, design)
    identity = repr((getattr(design, "__name__", design), n, options)).encode()
    random = np.random.default_rng([seed, replication, *hashlib.sha256(identity).digest()[:4]])
    return function(n=n, random=random, **options), function(n=TEST_ROWS, random=random, **options)


def fit(train, kind=None, **options):
    kind = kind or (grf.InstrumentalForest if "instrument" in train else grf.CausalForest)
    roles = {role: train[role] for role in (*COLUMNS, "cluster", "sample_weight") if role in train}
    return kind(**options).fit(train["X"], train["y"], **roles)


def as_table(part):
    """For the peers, which need indicators in place of categories."""
    X = pd.get_dummies(pd.DataFrame(part["X"]), dtype=int).add_prefix("x")
    roles = {
        short: np.asarray(part[role], float) for role, short in COLUMNS.items() if role in part
    }
    return pd.concat([X, pd.DataFrame({"y": part["y"], **roles})], axis=1)


def write_pair(pair, path):
    train, test = map(as_table, pair)
    pd.concat([train, test], keys=[0, 1], names=["test"]).reset_index(0).to_csv(path, index=False)
    return path


def by_grf(rscript, job, pairs, trees=2000):
    """grf's estimates and standard errors at the test rows of each (train, test)."""
    with tempfile.TemporaryDirectory() as folder:
        files = [write_pair(pair, Path(folder, f"{index}.csv")) for index, pair in enumerate(pairs)]
        return [own for _, own in run_grf(rscript, job, trees, files)[1].groupby("file")]


def squared_error(estimate, truth):
    return np.mean((np.asarray(estimate) - truth) ** 2)


def ratio(own, peer):
    """The ratio of means, and its Monte Carlo error by the delta method."""
    own, peer = np.array(own), np.array(peer)
    value = own.mean() / peer.mean()
    return value, np.std(own - value * peer, ddof=1) / peer.mean() / np.sqrt(len(own))


def show(*cells):
    """A table row. A pair is a value and its error."""
    forms = {tuple: "{0[0]:.2f} ± {0[1]:.2f}", np.float64: "{:.3g}", float: "{:.3g}"}
    print(
        "| " + " | ".join(forms.get(type(cell), "{}").format(cell) for cell in cells) + " |",
        flush=True,
    )


def heading(*names):
    print(f"\n| {' | '.join(names)} |\n" + "|---" * len(names) + "|")

"""The peers' stored results, and the rule for agreeing with a random forest.

`make.py` writes the folder `results`: the simulated `data.csv`, the peers' versions in
`manifest.json`, and a file of arrays for each peer, with these names.

    summary/DESIGN/NAME    a fit's values for each row, and the summaries of that fit
    tree/CASE              a deterministic tree's estimates at the training rows
    forest/CASE/QUANTITY   the mean over the peer's seeds, and the standard deviation between them
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

RESULTS = Path(__file__).parent / "results"
MANIFEST = json.loads((RESULTS / "manifest.json").read_text())
GRF, ECONML = (dict(np.load(RESULTS / f"{peer}.npz")) for peer in ("grf", "econml"))

_data = pd.read_csv(RESULTS / "data.csv")
TRAIN, QUERIES = _data[: MANIFEST["rows"]], _data[MANIFEST["rows"] :]
COVARIATES = ["x0", "x1", "x2", "x3"]
TIMES = [0.25, 0.5, 1]

# Tolerances, in the peer's standard deviations from seed to seed. Over many queries, another seed
# of the peer lies at a distance near 1 from the mean, and two seeds lie 1.4 apart. A single number
# strays further: with 20 seeds, beyond 4 about once in 1,000 times.
MANY_QUERIES, ONE_NUMBER = 2.0, 4.0


def distance(ours, stored):
    """The root mean square gap to the peer's mean, in units of the peer's own spread.

    Rows are queries and columns are parameters. The worst parameter counts.
    """
    mean, spread = stored
    gaps = np.reshape(ours, mean.shape) - mean
    return np.sqrt((gaps**2).mean(axis=0) / (spread**2).mean(axis=0)).max()

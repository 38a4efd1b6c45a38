"""grf beside us on cells of the paper's tables: is a gap ours, or a change in grf's defaults?"""

import itertools
import re

import numpy as np
from adaptive import BOTH, grid
from designs import by_grf, draw, fit, heading, ratio, show, squared_error
from jobs import parser

import grf_pipeline as grf

# Each table's design, grid and sizes.
TABLES = [
    (1, "table1", grid(setting=("heterogeneity", "confounding", "both"), p=(10, 20)), (800, 1600)),
    (
        2,
        "iv_stress",
        grid(additive=BOTH, confounded=BOTH, kappa=(2, 4), p=(10, 20), nuisance=(0, 3)),
        (1000, 2000),
    ),
    (3, "iv_stress", grid(additive=BOTH, kappa=(2, 4), p=(6, 12, 18)), (2000, 4000, 8000, 16000)),
]


def errors(pairs, centred, rscript):
    roles = [role for role in ("treatment", "instrument") if role in pairs[0][0]]
    job, kind = (
        ("instrumental", grf.InstrumentalForest) if roles[1:] else ("causal", grf.CausalForest)
    )
    known = {} if centred else {f"{role}_hat": 0 for role in ("outcome", *roles)}
    for (train, test), peer in zip(
        pairs, by_grf(rscript, job + "_uncentred" * (not centred), pairs), strict=True
    ):
        forest = kind(adaptive=False).fit(
            train["X"], train["y"], **{role: train[role] for role in roles}, **known
        )
        yield [
            squared_error(own, test["truth"]) for own in (forest.predict(test["X"]), peer.estimate)
        ]


def coverage(pairs, centred, rscript):
    for (train, test), peer in zip(
        pairs, by_grf(rscript, "instrumental_bags", pairs, 4000), strict=True
    ):
        ours = fit(train, n_estimators=4000, bag_size=10, adaptive=False).estimate(test["X"])
        yield [
            np.mean(abs(own.estimate - test["truth"]) < 1.96 * own.std_error)
            for own in (ours, peer)
        ]


if __name__ == "__main__":
    parsing = parser(__doc__)
    parsing.add_argument("--replications", type=int, default=2)
    chosen = parsing.parse_args()
    heading("Cell", "Ours", "grf", "Ratio")
    for table, design, cells, sizes in TABLES:
        for options, n, centred in itertools.product(cells, sizes, BOTH[table == 3 :]):
            words = (f"{key}={value}" for key, value in options.items())
            name = " ".join([f"Table {table}", "C.GRF" if centred else "GRF", *words, f"n={n}"])
            if re.search(chosen.only, name):
                drawn = [draw(design, n, options, 0, index) for index in range(chosen.replications)]
                own, peer = np.array(
                    list((coverage if table == 3 else errors)(drawn, centred, chosen.rscript))
                ).T
                show(name, own.mean(), peer.mean(), ratio(own, peer))

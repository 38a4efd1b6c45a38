"""Row effects on data sets that others simulated, beside stochtree's BART and BCF.

FOLDER has Parquet files, each named FAMILY_NUMBER, with the covariates x…, the treatment w, the
outcome y and the true effect tau. Every method estimates the effects of the rows that it has seen.
"""

import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from designs import heading, show, squared_error
from jobs import HERE, parser, seconds_of

from grf_pipeline import CausalForest


def by_us(table, seed):
    X, started = table.filter(regex="^x"), time.perf_counter()
    forest = CausalForest(random_state=seed).fit(X, table.y, treatment=table.w)
    found = forest.estimate(X)
    return (found, time.perf_counter() - started), (forest.estimate(), np.nan)


def by_peer(python, method, source, folder):
    out, seconds = (folder / f"{method}.{source.stem}.{kind}" for kind in ("csv", "seconds"))
    if not seconds.exists():
        seconds.write_text(str(seconds_of(python, HERE / "peers/bart.py", method, source, out)))
    return pd.read_csv(out), float(seconds.read_text())


def judge(source, arguments, folder):
    table = pd.read_parquet(source)
    fits = dict(zip(("ours", "ours, out of bag"), by_us(table, arguments.seed), strict=True))
    fits |= {peer: by_peer(arguments.python, peer, source, folder) for peer in arguments.peers}
    for method, (found, seconds) in fits.items():
        yield {
            "family": source.stem.split("_")[0],
            "set": source.stem,
            "method": method,
            "mse": squared_error(found.estimate, table.tau),
            "coverage": table.tau.between(found.ci_low.values, found.ci_high.values).mean(),
            "width": np.mean(found.ci_high - found.ci_low),
            "seconds": seconds,
        }


def summarise(results):
    bart = results[results.method == "bart"].set_index("set")
    for key in ("mse", "width"):
        results[key] = np.log(results[key] / results.set.map(bart[key]))
    heading("Data", "Method", "MSE over BART's", "Coverage", "Width over BART's", "Seconds")
    for level in (results.set, results.family, pd.Series("all", results.index)):
        for names, own in results.groupby([level, "method"], sort=False):
            mse, coverage, width, seconds = own[["mse", "coverage", "width", "seconds"]].mean()
            show(*names, np.exp(mse), coverage, np.exp(width), seconds)


if __name__ == "__main__":
    parsing = parser(__doc__)
    parsing.add_argument("folder", type=Path)
    parsing.add_argument("--seed", type=int, default=0)
    parsing.add_argument("--peers", nargs="+", default=["bart", "bcf"], help="bart must be one")
    parsing.add_argument("--keep", type=Path, help="a folder that keeps the peers' slow results")
    chosen = parsing.parse_args()
    sources = sorted(s for s in chosen.folder.glob("*.parquet") if re.search(chosen.only, s.stem))
    by_us(pd.read_parquet(sources[0]), chosen.seed)  # compile first
    with tempfile.TemporaryDirectory() as scratch:
        kept = chosen.keep or Path(scratch)
        summarise(pd.DataFrame(row for source in sources for row in judge(source, chosen, kept)))

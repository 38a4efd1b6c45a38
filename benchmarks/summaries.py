"""Our summaries beside grf's, from grf's own fitted values: the largest gap, and the seconds."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from jobs import HERE, parser, simulate, timed

from grf_pipeline.inference import Effects

CASES = {"rows": 1, "clusters of 20": 20, "clusters of 500": 500}
SUMMARIES = {
    "all": lambda effects, X: effects.average_effect("all"),
    "treated": lambda effects, X: effects.average_effect("treated"),
    "control": lambda effects, X: effects.average_effect("control"),
    "overlap": lambda effects, X: effects.average_effect("overlap"),
    "projection": lambda effects, X: effects.best_linear_projection(X),
    "calibration": lambda effects, X: effects.calibration_test(),
    "autoc": lambda effects, X: effects.rank_average_effect(X.x0),
}


def compare(name, folder, arguments):
    table, _ = simulate("causal", arguments.rows, 3, seed=1)
    table["cluster"] = table.index // CASES[name]
    table["weight"] = np.random.default_rng(1).uniform(0.5, 2, len(table))
    table.to_csv(folder / "data.csv", index=False)
    subprocess.run([arguments.rscript, HERE / "peers/summaries.R", folder], check=True)
    fitted, X = pd.read_csv(folder / "fitted.csv"), table.filter(regex="^x")
    for summary, peer in pd.read_csv(folder / "summaries.csv").groupby("summary", sort=False):
        design = {"cluster": table.cluster, "sample_weight": table.weight}
        effects = Effects.from_fitted(table.y, table.w, **fitted, **design)
        seconds, found = timed(SUMMARIES[summary], effects, X), SUMMARIES[summary](effects, X)
        # AUTOC's error comes from random half-samples, so only its estimate can match.
        columns = ["estimate"] if summary == "autoc" else ["estimate", "std_error"]
        gap = abs(found.table[columns][: len(peer)] - peer[columns].to_numpy()).max(axis=None)
        print(f"| {name} | {summary} | {gap:.0e} | {peer.seconds.iloc[0]:.3f} | {seconds:.3f} |")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--rows", type=int, default=20_000)
    print("| Units | Summary | Largest gap | grf, s | Ours, s |\n|---|---|---|---|---|")
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            compare(case, Path(scratch), options.parse_args())

"""Our error against known truth beside grf's, paired on the same data, at default settings."""

import itertools
import re
import tempfile
from pathlib import Path

import numpy as np
from designs import ratio
from jobs import fit, parser, run_grf, simulate

TEST_ROWS = 1000
TABLE_1 = [
    ("causal", n, p, {"confounded": confounded, "heterogeneous": heterogeneous})
    for (confounded, heterogeneous), p, n in itertools.product(
        [(False, True), (True, False), (True, True)], (10, 20), (800, 1600)
    )
]
OTHERS = (
    "regression",
    "outcomes",
    "probability",
    "quantile",
    "instrumental",
    "multi_arm",
    "linear",
)
CASES = TABLE_1 + [(job, 1000, 10, {}) for job in OTHERS]


def compare(job, rows, columns, design, arguments):
    """Per replication: our MSE, grf's, our median standard error and grf's."""
    with tempfile.TemporaryDirectory() as folder:
        files, found = [], []
        for replication in range(arguments.replications):
            table, truth = simulate(
                job, rows + TEST_ROWS, columns, [rows, columns, replication], **design
            )
            files.append(Path(folder, f"{replication}.csv"))
            table.assign(test=(table.index >= rows).astype(int)).to_csv(files[-1], index=False)
            forest = fit(job, table[:rows], arguments.trees, random_state=replication)
            solution, wanted = forest._answers.solution(table[rows:]), slice(-truth.shape[1], None)
            found.append(
                (truth[rows:], solution.estimate[:, wanted], solution.std_error[:, wanted])
            )
        peers = run_grf(arguments.rscript, job, arguments.trees, files)[1].groupby("file")
    for (truth, estimate, error), (_, peer) in zip(found, peers, strict=True):
        squares = (estimate - truth) ** 2, (peer.estimate - truth.T.ravel()) ** 2
        yield *map(np.mean, squares), np.median(error), np.median(peer.std_error)


def as_text(own, peer):
    value, error = ratio(own, peer)
    return "none in grf" if np.isnan(value) else f"{value:.3f} ± {error:.3f}"


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--replications", type=int, default=20)
    options.add_argument("--trees", type=int, default=2000)
    chosen = options.parse_args()
    print("| Case | Our MSE | grf's MSE | MSE ratio | Median SE ratio |\n|---|---|---|---|---|")
    for job, rows, columns, design in CASES:
        name = " ".join([job, f"{rows}x{columns}", *(key for key, on in design.items() if on)])
        if re.search(chosen.only, name):
            own, peer, *errors = np.array(list(compare(job, rows, columns, design, chosen))).T
            cells = (
                name,
                f"{own.mean():.4f}",
                f"{peer.mean():.4f}",
                as_text(own, peer),
                as_text(*errors),
            )
            print(f"| {' | '.join(cells)} |", flush=True)

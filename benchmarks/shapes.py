"""Speed against grf over the shapes, values and settings that users bring.

The job is one forest and its out-of-bag estimates. Both sides are given the nuisances, since the
forests that fit them are regression forests, which have rows of their own here.
"""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from designs import heading, show
from jobs import fit, parser, run_grf, simulate, timed

# Fewer than the default 2,000 count against us: reading and ranking the data weigh more.
TREES = {
    (1000, 5): 2000,
    (1000, 50): 2000,
    (1000, 1000): 2000,
    (300_000, 5): 64,
    (300_000, 50): 32,
    (300_000, 1000): 32,
}
MORE_TREES = {"small samples": 8, "more trees": 4}
VALUES = {"binary": np.round, "ten values": lambda X: (10 * X) // 1}
SETTINGS = {"small samples": {"sample_fraction": 0.05}, "large leaves": {"min_node_size": 100}}
KNOWN = {  # in our words, and in grf's
    "causal": ({"outcome_hat": 0, "treatment_hat": 0.5}, ["Y.hat=0", "W.hat=0.5"]),
    "instrumental": (
        {"outcome_hat": 0, "treatment_hat": 0.5, "instrument_hat": 0.5},
        ["Y.hat=0", "W.hat=0.5", "Z.hat=0.5"],
    ),
    "multi_arm": ({"outcome_hat": 0, "treatment_hat": 1 / 3}, ["Y.hat=0", "W.hat=rep(1/3, 3)"]),
}
OTHERS = ["regression", "outcomes", "probability", "quantile", "instrumental", "multi_arm"]
OTHERS += ["linear", "survival_fast", "causal_survival_fast"]


class Case(NamedTuple):
    job: str
    rows: int
    columns: int
    variant: str = "continuous"

    def __str__(self):
        return f"{self.job} {self.rows}x{self.columns} {self.variant}"

    @property
    def trees(self):
        more = MORE_TREES.get(self.variant, 1) if self.rows > 1000 else 1
        return TREES[self.rows, self.columns] * more


CASES = [Case("causal", *size, own) for size in TREES for own in ("continuous", *VALUES, *SETTINGS)]
CASES = CASES[:-3]  # the largest table takes grf minutes to read, so it has few variants
CASES += [Case("causal", 300_000, 1000, "more trees")]
CASES += [
    Case(job, *own)
    for job in OTHERS
    for own in ((1000, 5), (1000, 50, "binary"), (1000, 1000), (300_000, 5, "ten values"))
    if own[0] == 1000 or "survival" not in job  # grf's survival forest then needs over 24 GB
]


def make_table(case):
    table = simulate(case.job, case.rows, case.columns, seed=1)[0]
    names = table.filter(regex="^x").columns
    rounded = VALUES.get(case.variant, lambda X: X.round(7))(table[names])
    return rounded.join(table.drop(columns=names))


def ours(case, table):
    known, options = KNOWN.get(case.job, ({},))[0], SETTINGS.get(case.variant, {})
    errors = case.job not in ("outcomes", "quantile", "survival_fast")
    return timed(
        lambda: fit(case.job, table, case.trees, known, **options)._answers.solution(None, errors)
    )


def theirs(case, table, rscript):
    chosen = SETTINGS.get(case.variant, {})
    settings = [f"{key.replace('_', '.')}={value}" for key, value in chosen.items()]
    settings += KNOWN.get(case.job, ({}, []))[1]
    with tempfile.TemporaryDirectory() as folder:
        pyarrow.csv.write_csv(pa.Table.from_pandas(table), path := Path(folder, "data.csv"))
        return run_grf(rscript, case.job, case.trees, [path], ", ".join(settings))[0]


if __name__ == "__main__":
    chosen = parser(__doc__).parse_args()
    heading("Case", "Trees", "grf, s", "Ours, s", "Times faster")
    for each in CASES:
        if re.search(chosen.only, str(each)):
            ours(
                each._replace(rows=1000, columns=5), make_table(each._replace(rows=1000, columns=5))
            )
            data = make_table(each)
            before, peer = ours(each, data), theirs(each, data, chosen.rscript)
            own = (before + ours(each, data)) / 2
            show(each, each.trees, peer, own, peer / own)

"""Published studies: their headlines by default, and two analyses of the paper through `grf run`.

The folder holds the files that docs/benchmarks.md describes.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import statsmodels.api as sm
from classic_studies import STUDIES, compare_all
from jobs import RSCRIPT, fit, parser, run_grf, timed
from shapes import KNOWN

from grf_pipeline.inference import Effects

TREES = 2000
SCHOOL = """
[data]
path = {path}
outcome = "outcome.test.score"
treatment = "treatment"
treatment_hat = 0.5
cluster = "school"
[model]
moment = "causal"
[forest]
adaptive = false
"""
FAMILY = """
[data]
path = "family.parquet"
outcome = "not_working"
treatment = "third_child"
instrument = "same_sex"
outcome_hat = "outcome_hat"
treatment_hat = "treatment_hat"
instrument_hat = 0.5
[model]
moment = "instrumental"
[forest]
n_estimators = 10000
sample_fraction = 0.2
min_node_size = 600
bag_size = 125
adaptive = false
[predict]
path = {path}
"""


def run(config, path, folder):
    text = config.format(path=json.dumps(str(path))) + '[output]\npath = "out"\n'
    (folder / "run.toml").write_text(text)
    subprocess.run([sys.executable, "-m", "grf_flows", "run", folder / "run.toml"], check=True)
    return pd.read_parquet(folder / "out/estimates.parquet")


def school_trial(source, folder):
    ours = run(SCHOOL, source / "school_trial.csv", folder)
    theirs = pd.read_csv(source / "school_trial_grf.csv")
    size = sum(file.stat().st_size for file in (folder / "out/model").iterdir())
    print(
        f"School trial: correlation with grf {ours.estimate.corr(theirs.estimate):.3f}; median "
        f"standard error {ours.std_error.median():.2f} against {theirs.std_error.median():.2f}; "
        f"model {size / len(ours) / 2000:.2f} bytes per row per tree"
    )
    table = pd.read_csv(source / "school_trial.csv")
    fits = {"outcome_hat": theirs.outcome_hat, "treatment_hat": 0.5, "effect": theirs.estimate}
    columns = table["outcome.test.score"], table.treatment
    effects = Effects.from_fitted(*columns, **fits, cluster=table.school)
    for target in ("all", "treated", "control", "overlap"):
        found = effects.average_effect(target)
        print(f"From grf's fitted values, {target}: {found.estimate!r} ({found.std_error!r})")


def family_size(source, folder):
    """The authors' script centres on in-sample linear and logistic fits."""
    table = pd.read_parquet(source / "family_size.parquet")
    redundant = ["not_working", "third_child", "same_sex", "black", "other_race"]
    design = sm.add_constant(table.drop(columns=redundant).astype(float))
    table["outcome_hat"] = sm.OLS(table.not_working.astype(float), design).fit().predict()
    table["treatment_hat"] = sm.Logit(table.third_child.astype(float), design).fit(disp=0).predict()
    table.to_parquet(folder / "family.parquet")
    ours = run(FAMILY, source / "family_size_queries.csv", folder)
    theirs = pd.read_csv(source / "family_size_queries.csv")
    distance = abs(ours.estimate - theirs.grf_estimate) / theirs.grf_std_error
    print(
        f"Family size: {(distance <= 0.5).sum()} of {len(ours)} estimates within half a standard "
        f"error of the authors' (farthest {distance.max():.2f}); median ratio of standard errors "
        f"{(ours.std_error / theirs.grf_std_error).median():.2f}"
    )
    if RSCRIPT.exists():
        time_family_size(table, theirs, folder)


def time_family_size(table, queries, folder):
    """The fit, and 80 estimates with errors. Both sides get constant nuisances."""
    roles = {"not_working": "y", "third_child": "w", "same_sex": "z"}
    names = [name for name in table if name in queries]
    both = pd.concat([table.assign(test=0), queries.assign(test=1)])[[*names, *roles, "test"]]
    both = both.rename(columns=roles | {name: f"x{name}" for name in names}).astype(float)
    both.to_csv(path := folder / "both.csv", index=False)
    train, new = both[both.test == 0], both[both.test == 1]
    known, settings = KNOWN["instrumental"]
    options = {"sample_fraction": 0.2, "min_node_size": 600, "bag_size": 125}
    settings = [*settings, "sample.fraction=0.2", "min.node.size=600", "ci.group.size=125"]
    own = [
        timed(lambda: fit("instrumental", train, TREES, known, **options)._answers.solution(new))
        for _ in range(3)
    ]
    peer = run_grf(RSCRIPT, "instrumental", TREES, [path], ", ".join(settings))[0]
    print(
        f"Family size, {TREES:,} trees: grf {peer:.1f} s, ours {sorted(own)[1]:.2f} s, "
        f"{peer / sorted(own)[1]:.1f} times faster"
    )


if __name__ == "__main__":
    parsing = parser(__doc__)
    parsing.add_argument("folder", type=Path)
    parsing.add_argument("--seeds", type=int, default=10)
    chosen = parsing.parse_args()
    source = chosen.folder.resolve()
    compare_all(source, [name for name in STUDIES if re.search(chosen.only, name)], chosen.seeds)
    for analysis in (school_trial, family_size):
        if re.search(chosen.only, analysis.__name__):
            with tempfile.TemporaryDirectory() as scratch:
                analysis(source, Path(scratch))

"""How a dated run differs from the one before it."""

import json
from contextlib import suppress

import numpy as np
import pandas as pd

from grf_flows.job import Job
from grf_pipeline.inference.results import Table
from grf_pipeline.publish.analysis import Analysis
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.folders.latest import latest_run
from grf_pipeline.runtime.locations import open_location
from grf_pipeline.scoring import drift
from grf_pipeline.strategies.scores.intervals import Estimate

PROFILE = "model/profile.json"  # beside the model, since it too describes the training rows
CLEAR_CHANGE = 0.01  # a p-value


def _changes(before: pd.DataFrame, now: pd.DataFrame) -> pd.DataFrame:
    """Of the rows that share the headline's quantity. The samples count as independent."""
    keys = ["quantity", "term"]
    headlines = now[now["quantity"] == now["quantity"].iloc[0]].drop_duplicates("term")
    both = headlines.merge(before.drop_duplicates(keys), on=keys, suffixes=("", "_before"))
    changes = [
        Estimate(row.estimate - row.estimate_before, np.hypot(row.std_error, row.std_error_before))
        for row in both.itertuples()
    ]
    return both[keys].assign(
        before=both["estimate_before"],
        now=both["estimate"],
        change=[own.value for own in changes],
        std_error=[own.error for own in changes],
        p_value=[own.row("", "").p_value for own in changes],
    )


def compare_with_previous(job: Job, folder: str, analysis: Analysis) -> None:
    """Add the results to the analysis, and leave a profile for the next run in `folder`."""
    covariates, warn = analysis.scorer.covariates, job.context.warn
    (job.folder / PROFILE).write_text(json.dumps(drift.profile_of(covariates)), encoding="utf-8")
    if not (previous := latest_run(folder)):
        return
    system, root = open_location(previous)
    job.manifest["previous_run"] = previous.rpartition("run=")[2]
    with suppress(FileNotFoundError), system.open(f"{root}/summary.parquet") as file:
        table = _changes(pd.read_parquet(file), analysis.summary())
        analysis.results["previous run"] = Table(table)
        for row in table[table["p_value"] * len(table) < CLEAR_CHANGE].itertuples():
            change = f"from {row.before:.4g} to {row.now:.4g}"
            message = (
                f"Since the previous run, the {row.quantity} of {row.term} has moved {change}."
            )
            warn(Caution("headline_changed", message))
    with suppress(FileNotFoundError):  # an older release wrote that run
        watch = drift.Watch(json.loads(system.cat_file(f"{root}/{PROFILE}")), covariates)
        watch.add(covariates.values(drift.spaced_rows(covariates)))
        analysis.results["previous drift"] = Table(
            table := drift.drift_table(list(watch.changes()))
        )
        if caution := drift.drift_caution(table, "the previous run"):
            warn(caution)

"""Classic studies with default settings, over several seeds, against their published answers."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from designs import heading, show
from linearmodels import IV2SLS

from grf_pipeline import CausalForest, EstimationWarning, InstrumentalForest


class Study(NamedTuple):
    file: str
    outcome: str
    treatment: str
    instrument: str | None
    reference: float | None  # None stands for 2SLS with the covariates as linear controls
    unused: tuple[str, ...] = ()


STUDIES = {
    "College": Study("college.csv", "lwage", "educ", "nearc4", 0.1315),
    "Pension, eligibility": Study("pension.csv", "nettfa", "e401k", None, 7.9, ("p401k",)),
    "Pension, participation": Study("pension.csv", "nettfa", "p401k", "e401k", 11.80),
    "Job training": Study("job_training.csv", "re78", "treat", None, 1794),
    "Family size": Study("family_size.parquet", "not_working", "third_child", "same_sex", None),
}


def two_stage(X, y, treatment, instrument):
    controls = X.astype(float)
    controls.insert(0, "constant", 1.0)
    lengths = abs(np.diag(np.linalg.qr(controls / np.linalg.norm(controls, axis=0), mode="r")))
    controls = controls.loc[:, lengths > 1e-8]  # the census has a dummy for every race
    fit = IV2SLS(y.astype(float), controls, treatment.astype(float), instrument.astype(float)).fit()
    return fit.params[treatment.name]


def compare(name, study, folder, seeds):
    read = pd.read_parquet if study.file.endswith(".parquet") else pd.read_csv
    table = read(folder / study.file).drop(columns=list(study.unused))
    y, roles = table.pop(study.outcome), {"treatment": table.pop(study.treatment)}
    if study.instrument:
        roles["instrument"] = table.pop(study.instrument)
    kind = InstrumentalForest if study.instrument else CausalForest
    reference = study.reference or two_stage(table, y, **roles)
    with warnings.catch_warnings(action="ignore", category=EstimationWarning):
        found = pd.concat(
            kind(random_state=seed).fit(table, y, **roles).average_effect().to_frame()
            for seed in range(seeds)
        )
    error = found.std_error.median()
    show(
        name,
        ", ".join(found.quantity.unique()),
        f"{reference:.4g}",
        f"{found.estimate.min():.4g} to {found.estimate.max():.4g}",
        f"{error:.3g}",
        f"{np.max(abs(found.estimate - reference) / found.std_error):.2f}",
        f"{np.ptp(found.estimate) / error:.2f}",
    )


def compare_all(folder, names, seeds):
    columns = "Reference", "Estimates", "Standard error", "Farthest, in errors", "Range, in errors"
    heading("Study", "Headline", *columns)
    for name in names:
        compare(name, STUDIES[name], folder, seeds)

"""From the arguments of `fit` to a checked sample."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.moments.base import MOST_COLUMNS, Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import as_frame, to_codes
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.fixed_effects import ABSORBING, ROLE, encode_levels
from grf_pipeline.tables.known_nuisances import check_nuisance
from grf_pipeline.tables.restatement import refuse_restatements
from grf_pipeline.tables.sample import ALL_ROLES, Sample
from grf_pipeline.tables.sample_weights import check_weights

CONSTANT = "constant"  # the covariate of a panel or a cutoff that has none


def _check_roles(moment: Moment, given: Mapping[str, Any]) -> None:
    taken = (*moment.required, *moment.optional, *[ROLE] * (moment.name in ABSORBING))
    for key in (key for key in given if key.endswith("_hat") and ROLE in given):
        raise InputError(f"{key} cannot be used with fixed_effects. Remove one of them.")
    for role in moment.required:
        if role not in given:
            raise InputError(f"The {moment.name} moment needs the {role}. Add it.")
    general = {"cluster", "sample_weight", *["controls"] * bool(moment.centred or moment.strategy)}
    for key in given.keys() - general:
        role = key.removesuffix("_hat")
        if role not in (taken if key == role else moment.centred) or role not in given:
            raise InputError(
                f"The {moment.name} moment has no use for {key}. Remove it, or choose a moment "
                "that takes it."
            )


def _frames(X: Any, given: Mapping[str, Any]) -> dict[str, pd.DataFrame]:
    """The covariates and per-row arguments as frames that describe the same rows."""
    keys = [key for key in (*ALL_ROLES, "controls", "cluster", "sample_weight") if key in given]
    frames = {key: as_frame(given[key], key) for key in keys}
    rows = len(frames["outcome"])
    frames["X"] = as_frame(pd.DataFrame(index=range(rows)) if X is None else X, "x")
    if rows < 2:
        raise InputError(f"There are {rows} sample(s), which is too few rows to fit.")
    for key, frame in frames.items():
        if len(frame) != rows:
            raise InputError(f"{key} has {len(frame):,} rows, but the outcome has {rows:,}.")
    return frames


def or_constant(moment: Moment, X: Any, rows: int) -> Any:
    """A panel or a cutoff may lack covariates. Its trees then get one that they cannot split."""
    if moment.whole_design and (X is None or not X.shape[1]):
        return as_frame(pd.DataFrame({CONSTANT: np.zeros(rows, int)}), "x")
    return X


def build_sample(moment: Moment, X: Any, given: Mapping[str, Any], context: Context) -> Sample:
    """`given` maps roles, "cluster", "sample_weight" and "<role>_hat" to data, or to None."""
    given = {key: value for key, value in given.items() if value is not None}
    if "outcome" not in given:
        raise InputError("fit requires y to be passed, but the target y is None.")
    _check_roles(moment, given)
    frames = _frames(X, given)
    for role in frames.keys() & ALL_ROLES:
        width, most = frames[role].shape[1], 1 if role in moment.single else MOST_COLUMNS
        if not 1 <= width <= most:
            raise InputError(
                f"The {moment.name} moment takes 1 to {most} column(s) as its {role}, not {width}."
            )
    frames["X"] = or_constant(moment, frames["X"], len(frames["X"]))
    roles = {
        role: encode_levels(frames[role]) if role == ROLE else moment.encode(role, frames[role])
        for role in ALL_ROLES
        if role in frames
    }
    sample = Sample(
        Covariates.encode(frames["X"], context),
        roles,
        to_codes(frames["cluster"], "cluster")[0] if "cluster" in frames else None,
        check_weights(frames["sample_weight"]) if "sample_weight" in frames else None,
        {
            role: check_nuisance(given[f"{role}_hat"], role, columns)
            for role, columns in roles.items()
            if f"{role}_hat" in given
        },
        Covariates.encode(frames["controls"], context) if "controls" in frames else None,
    )
    if sample.cluster is not None and not sample.cluster.any():
        name = frames["cluster"].columns[0]
        raise InputError(f"The cluster column {name!r} has a single value. It needs several.")
    moment.check(sample)
    if moment.strategy:
        refuse_restatements(sample)
    if sample.cluster is None and (labels := sample.default_cluster()):
        return replace(sample, cluster=roles[labels[0]].values[:, labels[1]].astype(np.uint32))
    return sample

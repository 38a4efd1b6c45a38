"""Nuisances that the user knows: read by name where arms have names, and checked."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.cell_text import two_way_coding
from grf_pipeline.tables.columns import Columns, as_frame, finite_columns, normalised_name
from grf_pipeline.tables.sample import Sample

CONTRADICTED = 5.0  # standard errors
SLACK = 0.1  # of an arm's share, which rows lost from a large trial may explain


def _key(label: Any) -> str:
    return normalised_name(str(int(label) if isinstance(label, bool) else label)).removesuffix(".0")


def _by_arm(data: Any, arms: list[Any], key: str, rows: int) -> Any:
    """A table in the order of `arms`, if `data` names them; otherwise `data`."""
    if isinstance(data, pd.Series) and len(data) == len(arms) < rows:
        data = data.to_numpy() if isinstance(data.index, pd.RangeIndex) else data.to_dict()
    if not isinstance(data, Mapping | pd.DataFrame):
        return data
    given, arm_keys = {_key(name): name for name in data}, list(map(_key, arms))
    if given.keys() == set(arm_keys) and len(given) == len(arms):
        columns = (np.ravel(data[given[name]]) for name in arm_keys)
        return np.column_stack(np.broadcast_arrays(*columns)).squeeze()
    named = isinstance(data, Mapping) or not isinstance(data.columns, pd.RangeIndex)
    if isinstance(data, Mapping) or (named and given.keys() & set(arm_keys)):
        raise InputError(f"{key} names {list(data)}, but the arms are {arms}. Give each a chance.")
    return data


def check_nuisance(data: Any, role: str, columns: Columns) -> Floats:
    """A known E[role | X]: a number, one number per column, or one value per row and column."""
    key, shape = f"{role}_hat", columns.values.shape
    if columns.labels is not None:
        data = _by_arm(data, columns.labels, key, shape[0])
    elif isinstance(data, Mapping):
        coding = two_way_coding(list(map(_key, data)), arms=True) or {}
        data = {coding.get(_key(arm), arm): propensity for arm, propensity in data.items()}
        data = _by_arm(data, [0, 1], key, shape[0])[..., 1]
    constant = np.ndim(data) == 0 or (np.shape(data) == shape[1:] and shape[1] > 1)
    frame = as_frame(np.reshape(data, (1, -1)) if constant else data, key)
    values = finite_columns(frame, key).values
    if not constant and values.shape != shape:
        raise InputError(f"{key} has shape {values.shape}, but the {role} has shape {shape}.")
    fitted = np.array(np.broadcast_to(values, shape))
    binary = np.isin(columns.values, (0, 1)).all(axis=0) & (role != "outcome")
    if ((fitted < 0) | (fitted > 1))[:, binary].any():
        raise InputError(f"{key} must lie between 0 and 1, because the {role} is 0 or 1.")
    return fitted


def _is_clear(terms: Floats, floor: float, sample: Sample) -> bool:
    """Whether a sum is far from 0. `floor` is its least variance."""
    sums = np.bincount(sample.units, terms - terms.mean())
    return bool(terms.sum() ** 2 > CONTRADICTED**2 * max((sums**2).sum(), floor))


def contradiction(sample: Sample, role: str) -> str | None:
    """A sentence, if the given propensities of a role cannot be those that assigned it."""
    arms, propensities = sample.roles[role], sample.nuisances[role]
    for name, member, propensity in zip(arms.names, arms.values.T, propensities.T, strict=True):
        claimed, residual = propensity.mean(), member - propensity
        noise, spread = propensity * (1 - propensity), propensity - claimed
        gaps = residual, sample.weights * residual
        allowed = SLACK * min(claimed, 1 - claimed)
        if all(abs(gap.mean()) > allowed and _is_clear(gap, noise.sum(), sample) for gap in gaps):
            return (
                f"{role}_hat gives {name!r} a chance of {claimed:.3g} on average, but its share of "
                f"the rows is {member.mean():.3g}."
            )
        slope = spread * (member - member.mean())
        if spread.std() > 1e-9 and slope.sum() < 0 and _is_clear(slope, 0.0, sample):
            return f"{role}_hat gives {name!r} the highest chance where it is rarest."
    return None

"""A trial whose outcome is blank for some: does that depend on the arm, and what might it hide?"""

from typing import Any

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.inference.results import Estimates
from grf_pipeline.runtime.docstrings import fill_docstring
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.intervals import Estimate
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.columns import as_frame, as_numbers, finite_columns, to_codes
from grf_pipeline.tables.row_labels import align_inputs
from grf_pipeline.tables.sample_weights import check_weights

Mean = tuple[float, Floats]  # with each row's influence on it


def _mean(values: Any, among: Flags, population: Population) -> Mean:
    shares = among / population.average(among.astype(float))
    mean = population.average(shares * values)
    return mean, shares * (values - mean)


def _lowest_mean(y: Floats, seen: Flags, arm: Flags, kept: Mean, population: Population) -> Mean:
    """Of the arm's lowest outcomes, as many as make the share `kept` of it. Ties are split."""
    share, on_share = kept
    inside = (seen & arm)[population.rows]
    level = min(share / _mean(seen, arm, population)[0], 1.0)
    options: dict[str, Any] = {"weights": population.omega[inside], "method": "inverted_cdf"}
    edge = np.quantile(y[population.rows][inside], level, **options)
    shortfall, on_shortfall = _mean(seen * (edge - y).clip(0), arm, population)
    return edge - shortfall / share, shortfall / share**2 * on_share - on_shortfall / share


def _rows(y: Floats, treated: Flags, population: Population) -> dict[str, Mean]:
    seen, arms = np.isfinite(y), (~treated, treated)
    y = np.where(seen, y, 0)
    if not all(population.average((seen & arm).astype(float)) for arm in arms):
        raise InputError("Each arm needs some outcomes that are not blank.")
    shares = [_mean(seen, arm, population) for arm in arms]
    fuller = int(shares[1][0] >= shares[0][0])
    other, on_other = _mean(y, seen & arms[1 - fuller], population)
    bounds, direction = [], 2 * fuller - 1
    for sign in (direction, -direction):
        mean, on_mean = _lowest_mean(sign * y, seen, arms[fuller], shares[1 - fuller], population)
        bounds.append((direction * (sign * mean - other), direction * (sign * on_mean - on_other)))
    difference = shares[0][0] - shares[1][0], shares[0][1] - shares[1][1]
    return {"attrition_difference": difference, "lee_lower": bounds[0], "lee_upper": bounds[1]}


@fill_docstring
def attrition(
    y: Any, treatment: Any, *, cluster: Any = None, sample_weight: Any = None
) -> Estimates:
    """Test whether blank outcomes differ by arm, and bound the effect as in Lee (2009).

    The treatment must be drawn by lot, with one chance for all. The bounds are for those who would
    be seen in either arm, if the treatment moves everyone's being seen in one direction.

    Parameters
    ----------
    y : array of shape (n,)
        The outcome, with blanks where it was not seen.
    treatment : array of shape (n,)
        0 or 1.
    {cluster and sample_weight}

    Returns
    -------
    Estimates
        `attrition_difference` is the share of blanks among the treated, less that among the others.
        `lee_lower` and `lee_upper` are the bounds.

    Examples
    --------
    >>> from grf_pipeline.inference.attrition import attrition
    {example covariates}
    {example trial}
    >>> result = attrition(y.mask((treated == 0) & (y < 1)), treated)
    >>> bool(result.p_value["attrition_difference"] < 0.01)
    True
    >>> bool(result.estimate["lee_lower"] < 2 < result.estimate["lee_upper"])
    True
    """
    given = {"y": y, "treatment": treatment, "cluster": cluster, "sample_weight": sample_weight}
    given = align_inputs(given)[0]
    frames = {key: as_frame(own, key) for key, own in given.items() if own is not None}
    for key, frame in frames.items():
        if frame.shape != (len(frames["y"]), 1):
            raise InputError(f"{key} must be one column of {len(frames['y']):,} rows.")
    assigned = finite_columns(frames["treatment"], "treatment")
    if set(assigned.values[:, 0]) != {0, 1}:
        raise InputError("The treatment must hold both 0 and 1, and nothing else.")
    outcome = as_numbers(frames["y"]).to_numpy(float)[:, 0]
    weighted, clustered = "sample_weight" in frames, "cluster" in frames
    population = Population.of(
        check_weights(frames["sample_weight"]) if weighted else np.ones(len(outcome)),
        to_codes(frames["cluster"], "cluster")[0] if clustered else None,
    )
    rows = []
    for name, (value, influence) in _rows(outcome, assigned.values[:, 0] > 0, population).items():
        error = np.sqrt(population.variance(influence[population.rows]))
        rows.append(Estimate(value, error, population.degrees).row(name, assigned.names[0]))
    return Estimates.of(rows)

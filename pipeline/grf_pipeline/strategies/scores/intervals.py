"""An estimate with its interval and p-value, as a row of a summary."""

from typing import NamedTuple

import numpy as np
import scipy.special

Row = tuple[str, str, float, float, float, float, float]


class Found(NamedTuple):
    """An estimate, and what its interval needs. `row` takes these in this order."""

    estimate: float
    error: float
    degrees: float = np.inf
    stretch: float = 1.0  # of the error, where a few clusters carry much of the estimate


def row(
    quantity: str,
    term: str,
    estimate: float,
    error: float,
    degrees: float = np.inf,
    stretch: float = 1.0,
    *,
    one_sided: bool = False,
) -> Row:
    """With a 95% interval and a p-value from t. A one-sided test's alternative is positive."""
    margin = scipy.special.stdtrit(degrees, 0.975) * error * stretch
    with np.errstate(divide="ignore", invalid="ignore"):
        t = 0.0 if estimate == error == 0 else np.divide(estimate, error * stretch)
    p_value = (
        scipy.special.stdtr(degrees, -t) if one_sided else 2 * scipy.special.stdtr(degrees, -abs(t))
    )
    return quantity, term, estimate, error, estimate - margin, estimate + margin, p_value

"""The moments by name. Listing one here gives it every weighting, configs and the tests."""

from collections.abc import Mapping
from typing import Any

from grf_pipeline.moments import regression
from grf_pipeline.moments.base import Moment
from grf_pipeline.moments.causal import Causal
from grf_pipeline.moments.causal_survival import CausalSurvival
from grf_pipeline.moments.custom import CustomMoment
from grf_pipeline.moments.discontinuity import Discontinuity
from grf_pipeline.moments.instrumental import Instrumental
from grf_pipeline.moments.linear import Linear
from grf_pipeline.moments.local_linear import LocalLinear
from grf_pipeline.moments.mean import Mean
from grf_pipeline.moments.multi_arm import MultiArm
from grf_pipeline.moments.panel import PanelMoment
from grf_pipeline.moments.probability import Probability
from grf_pipeline.moments.quantile import Quantile
from grf_pipeline.moments.survival import Survival
from grf_pipeline.runtime.docstrings import fill_docstring
from grf_pipeline.runtime.errors import InputError, checked, fields_of, suggest

__all__ = ["MOMENTS", "CustomMoment", "make_moment"]

_LISTED: list[type[Moment]] = [
    Mean,
    Probability,
    Quantile,
    Causal,
    MultiArm,
    Instrumental,
    Survival,
    CausalSurvival,
    Linear,
    LocalLinear,
    regression.Logistic,
    regression.Poisson,
    regression.Huber,
    regression.QuantileRegression,
    regression.SupportVector,
    PanelMoment,
    Discontinuity,
]
MOMENTS = {kind.name: kind for kind in _LISTED}


@fill_docstring
def make_moment(moment: Any, options: Mapping[str, Any] | None = None, section: str = "") -> Moment:
    """Make a moment with checked options, for a `MomentForest` or a `LocalGMM`.

    Parameters
    ----------
    {moment}
    options : dict, optional
        The moment's options, such as the `threshold` of "huber". They replace those that a
        `Moment` already has. For a function, they are the parameters of `CustomMoment`.
    section : str, default ""
        The section of a config that the options came from, to name in errors.

    Returns
    -------
    Moment
        A new moment.

    Raises
    ------
    InputError
        If the name or an option is unknown, or if a value is not valid.

    Examples
    --------
    >>> from grf_pipeline.moments import make_moment
    >>> make_moment("huber", {"threshold": 2}).options()
    {'threshold': 2.0}
    """
    options = dict(options or {})
    if isinstance(moment, Moment):
        return checked(type(moment), fields_of(moment, type(moment)) | options, section)
    if isinstance(moment, type) and issubclass(moment, Moment):
        return checked(moment, options, section)
    if callable(moment):
        return checked(CustomMoment, {"psi": moment} | options, section)
    if not isinstance(moment, str) or moment not in MOMENTS:
        raise InputError(f"There is no moment {moment!r}. {suggest(str(moment), MOMENTS)}")
    return checked(MOMENTS[moment], options, section)

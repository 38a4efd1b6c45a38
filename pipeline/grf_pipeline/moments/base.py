"""What a moment declares. A new one is a subclass in its own file, listed in `__init__.py`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.docstrings import Documented
from grf_pipeline.runtime.errors import InputError, fields_of
from grf_pipeline.solvers.base import Equations
from grf_pipeline.solvers.linear import Variables
from grf_pipeline.tables.columns import Columns, finite_columns
from grf_pipeline.tables.sample import Sample

MOST_COLUMNS = 500  # of one role, counting a column per class or arm


@dataclass(kw_only=True, eq=False)
class Moment(Documented, ABC):
    """What is estimated: the θ(x) at which E[ψ(θ(x), O) | X = x] = 0, for a row's data O.

    To add one, write a dataclass that subclasses this. Its fields are its options. It needs a
    `name` and `equations`, and the rest has defaults. For a smooth ψ, `CustomMoment` is shorter.

    A role is a column's part in the fit: "outcome", "treatment", "instrument", "regressors" or
    "event".

    Attributes
    ----------
    name : str
        Its name in configs, messages and saved models.
    required : tuple of str
        The roles that `fit` must be given. By default, just the outcome.
    optional : tuple of str
        The roles that it may also be given.
    single : tuple of str
        The roles that take one column only.
    stabilize : bool
        The default of a forest's `stabilize_splits`.
    refinable : bool
        Whether a forest may take `adaptive`; and, with one column in each role, the other
        refinements.
    strategy : str or None
        For the effect of a treatment, the name of the strategy that makes it causal.
    assigned : str
        For such an effect, the role that is as good as random, given the covariates.
    forest_only : bool
        Whether `LocalGMM` refuses it.
    whole_design : bool
        Whether its strategy rewrites the whole table, as for a panel. It then needs no covariates,
        and is never partitioned.
    uses_points : bool
        Whether ψ involves the point x itself.
    regression : bool
        Whether, under uniform weights, X may serve as the regressors.

    Examples
    --------
    The probability that the outcome exceeds a threshold, with ψ = 1{Y > threshold} − θ:

    >>> from dataclasses import dataclass
    >>> from grf_pipeline import MomentForest
    >>> from grf_pipeline.moments.base import Moment
    >>> from grf_pipeline.solvers.mean import MeanEquations
    >>> @dataclass(kw_only=True, eq=False)
    ... class Exceedance(Moment):
    ...     name = "exceedance"
    ...     threshold: float = 0.0
    ...
    ...     def equations(self, sample):
    ...         above = sample.roles["outcome"].values > self.threshold
    ...         return MeanEquations(above.astype(float), sample.weights, ["probability"])
    {example covariates}
    >>> moment = Exceedance(threshold=40)
    >>> forest = MomentForest(moment, n_estimators=50).fit(X, X.age)
    >>> forest.predict(pd.DataFrame({"age": [25, 55], "urban": 1})).round().tolist()
    [0.0, 1.0]

    A fit calls the methods with a `Sample`. To try them, make one as it does:

    >>> from grf_pipeline.model.inputs import build_sample
    >>> from grf_pipeline.runtime.context import Context
    >>> sample = build_sample(moment, X, {"outcome": X.age}, Context())
    """

    name: ClassVar[str]
    required: ClassVar[tuple[str, ...]] = ("outcome",)
    optional: ClassVar[tuple[str, ...]] = ()
    single: ClassVar[tuple[str, ...]] = ()
    stabilize: ClassVar[bool] = False
    refinable: ClassVar[bool] = False
    strategy: ClassVar[str | None] = None
    assigned: ClassVar[str] = ""
    forest_only: ClassVar[bool] = False
    whole_design: ClassVar[bool] = False
    uses_points: ClassVar[bool] = False
    regression: ClassVar[bool] = False

    @property
    def centred(self) -> tuple[str, ...]:
        """The roles from which E[role | X] is subtracted before a forest grows."""
        return ()

    def nuisance_trees(self, trees: int) -> int:
        """How many trees a centring forest gets, unless the user says.

        Parameters
        ----------
        trees : int
            The number of trees in the main forest.

        Returns
        -------
        int
            By default, a quarter of them. The fit raises it to at least 50.

        Examples
        --------
        >>> moment.nuisance_trees(2000)
        500
        """
        return trees // 4

    def encode(self, role: str, frame: pd.DataFrame) -> Columns:
        """Turn one role's columns into numbers.

        Parameters
        ----------
        role : str
            The role.
        frame : DataFrame
            Its columns, as the user gave them.

        Returns
        -------
        Columns
            Their `names` and `values`. By default, anything but finite numbers is refused.

        Examples
        --------
        >>> moment.encode("outcome", X[["age"]]).values.shape
        (1000, 1)
        """
        return finite_columns(frame, role)

    def check(self, sample: Sample) -> None:
        """Refuse data that cannot work, before any tree grows.

        Parameters
        ----------
        {sample}

        Raises
        ------
        InputError
            By default, if a column of any role but the outcome and the event is constant.

        Examples
        --------
        >>> moment.check(sample)
        """
        for role in sample.roles.keys() - {"outcome", "event", "fixed_effects"}:
            sample.require_variation(role)

    @abstractmethod
    def equations(self, sample: Sample) -> Equations:
        """Bind the moment to the training data. Every subclass defines this.

        Parameters
        ----------
        {sample}

        Returns
        -------
        Equations
            What splits a node and solves ψ under any weights. `MeanEquations`, `LinearEquations`
            and `SmoothEquations`, in `grf_pipeline.solvers`, cover most moments.

        Examples
        --------
        >>> moment.equations(sample).parameters
        ['probability']
        """

    def effect_columns(self, sample: Sample, parameters: int) -> Counts:
        """Which of the parameters are effects on each outcome.

        Parameters
        ----------
        {sample}
        parameters : int
            The number of parameters that are reported.

        Returns
        -------
        ndarray of int, of shape (outcomes, effects)
            Their positions. By default all are effects, in order of their outcome.

        Examples
        --------
        >>> moment.effect_columns(sample, 2).tolist()
        [[0, 1]]
        """
        return np.arange(parameters).reshape(len(sample.names("outcome")), -1)

    def largest_effects(self, sample: Sample) -> Floats:
        """How far a change of arm could move each outcome. Estimated effects are kept within it.

        Parameters
        ----------
        {sample}

        Returns
        -------
        ndarray of shape (outcomes,)
            By default, each outcome's range.

        Examples
        --------
        >>> moment.largest_effects(sample).round().tolist()
        [40.0]
        """
        return np.ptp(sample.roles["outcome"].values, axis=0)

    def baseline_of(self, sample: Sample) -> str | None:
        """The arm with which the others are compared.

        Parameters
        ----------
        {sample}

        Returns
        -------
        str or None
            Its name. By default None, as there are no named arms.

        Examples
        --------
        >>> moment.baseline_of(sample) is None
        True
        """
        return None

    def options(self) -> dict[str, Any]:
        """The options, as a saved model stores them.

        Returns
        -------
        dict
            By default, every field by name. The values must be ones that JSON can hold.

        Examples
        --------
        >>> moment.options()
        {'threshold': 40}
        """
        return fields_of(self, type(self))


def variables(sample: Sample, *roles: str) -> Variables:
    """The columns of these roles side by side, with their nuisance fits."""
    present = [role for role in roles if role in sample.roles]
    values = [sample.roles[role].values for role in present]
    if len(present) == 1:  # without a copy
        return Variables(values[0], sample.nuisances.get(present[0]))
    fitted = [sample.nuisances.get(role, 0 * sample.roles[role].values) for role in present]
    return Variables(np.hstack(values), np.hstack(fitted))


def by_outcome(sample: Sample, names: list[str]) -> list[str]:
    """Parameter names, each led by its outcome's if there are several."""
    outcomes = sample.names("outcome")
    return names if len(outcomes) == 1 else [f"{y}:{name}" for y in outcomes for name in names]


def require_independent(sample: Sample, *roles: str) -> None:
    """Refuse columns of which one is a linear function of those before it."""
    names = [name for role in roles for name in sample.names(role)]
    if len(names) > 1:
        values = variables(sample, *roles).values[sample.weights > 0]
        values = values - values.mean(axis=0)
        lengths = np.zeros(len(names))
        pivots = np.abs(np.diag(np.linalg.qr(values / np.linalg.norm(values, axis=0), mode="r")))
        lengths[: len(pivots)] = pivots
        if (lengths < 1e-6).any():
            first = int(np.argmax(lengths < 1e-6))
            raise InputError(
                f"{names[first]!r} is collinear with {names[:first]} and a constant. Drop one."
            )

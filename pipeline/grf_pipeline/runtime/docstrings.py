"""Text that several docstrings share.

Each passage below runs from its name, in braces, to the next name. Where a docstring has that name
on a line of its own, `fill_docstring` puts the passage. A passage cannot name another.

{forest parameters}
n_estimators : int, optional
    The number of trees, rounded up to whole little bags. By default 2000, of which an
    adaptive fit to over 20,000 rows grows only as many as it needs. In a `SurvivalForest` the
    default is 1000.
bag_size : int, optional
    Trees per little bag: a few trees that draw from the same half of the clusters. The spread
    between bags gives the standard errors, so with 1 there are none. By default 2, or 1 under
    the bootstrap.
sample_fraction : float, optional
    The share of the clusters, or rows, that a tree draws. At most 0.5 if `bag_size` is over 1.
    By default 0.5, or 1 under the bootstrap.
sampling : {"subsample", "bootstrap"}, default "subsample"
    The bootstrap draws with replacement, and gives no standard errors.
honesty : bool, default True
    Choose a tree's splits with some rows, and fill its leaves with others. Standard errors
    need it.
honesty_fraction : float, default 0.5
    The share of a tree's sample that chooses its splits.
prune_leaves : bool, default True
    Drop a split if one side stays empty. Otherwise the tree abstains in that leaf.
mtry : int, optional
    How many of the p covariates a node tries, on average: the number is a Poisson draw. By
    default min(⌈√p + 20⌉, p).
min_node_size : int, default 5
    A node is not split if it has this many split-choosing rows or fewer. Leaves can be
    smaller. In a `SurvivalForest` the default is 15.
min_child_fraction : float, default 0.05
    A child's least share of its parent, from 0 to 0.25.
imbalance_penalty : float, default 0.0
    A charge for uneven splits, on the scale of standardised columns.
stabilize_splits : bool, optional
    Each child needs `min_node_size` rows on both sides of the mean treatment, or instrument.
    By default it is on for treatment effects and for your own ψ.
criterion : {"gradient", "exact"}, default "gradient"
    Judge a split by the rows' influence on the parent's estimate, or solve the moment again in
    both children. Means and survival curves have one rule only.
equalize_cluster_weights : bool, default False
    Count each cluster once, whatever its size. It needs `cluster`, and rules out
    `sample_weight`.
max_growing_rows : int, optional
    The most rows on which a tree chooses its splits. A table with more than four times as many
    is partitioned: trees grow on a random core of it, and every row fills their leaves. By default
    25,000; or 250,000 if `adaptive` is off, the moment is not linear, or it is a panel or a cutoff.

{centring parameters}
nuisance_trees : int, optional
    Trees in each forest that estimates a nuisance, such as E[Y | X]. By default a quarter of
    `n_estimators`, or with an instrument min(500, `n_estimators`), and at least 50.
nuisance_model : scikit-learn model, Learner or dict, optional
    What estimates the nuisances in place of those forests. A scikit-learn model is
    cross-fitted in five folds of the clusters. A `grf_pipeline.learners.base.Learner` makes
    its own held-out fits. A dict gives either kind by role: "outcome", "treatment",
    "instrument" or "regressors".

{no centring}
nuisance_trees, nuisance_model : optional
    Leave these at None: this forest estimates no nuisances.

{refinement parameters}
adaptive : bool, default True
    Blend the forest with a trend of small trees and smooth curves, by how well each predicts
    held-out rows. False gives the plain forest of Athey, Tibshirani and Wager (2019), and is a
    `MomentForest`'s default. The fit is also plain with regressors beside a treatment, several
    instruments or over 25 parameters; without honest subsamples; or with under 50 clusters or
    trees.
linear_correction : bool or list of str, default False
    Fit a local line in these covariates, in place of the blend. True takes the four most
    important numeric ones without blanks. Like `boost_steps` and `tune`, it needs one column
    in each role, and no regressors, arms or classes.
ridge : float, optional
    The penalty on that line's slopes, in units of each covariate's variance. By default,
    out-of-bag loss chooses it.
boost_steps : int, default 0
    In place of the blend, grow up to this many more forests, each on the out-of-bag residual
    of those before. There are then no standard errors.
tune : bool or list of str, default False
    Choose parameters by a random search. True searches `min_node_size`, `sample_fraction`,
    `mtry`, `min_child_fraction`, `honesty_fraction` and `prune_leaves`. A list picks some.

{no refinements}
adaptive, linear_correction, ridge, boost_steps, tune : optional
    Leave these off, as they are by default. Quantile and survival forests do not take them.

{run parameters}
random_state : int or None, default 0
    The seed. Different seeds give independent fits. None draws one.
n_jobs : int, optional
    The number of threads. By default all cores, as with -1. With -2, all but one.
client : distributed.Client, optional
    A Dask client, to work on its cluster in place of threads. The results are the same.

{attributes}
`parameters_` : list of str
    The names of what is estimated, in the order of the columns of `predict`.
`baseline_` : str or None
    The baseline arm, if the treatment has named arms.
`n_features_in_` : int
    The number of covariates.
`feature_names_in_` : ndarray of str
    The covariates' names, if X had any.
`random_state_` : int
    The seed that was used.

{forest attributes}
`n_estimators_` : int
    The number of trees that grew.
`feature_importances_` : ndarray of shape (covariates,)
    The values of `importance("splits")`.
`refinement_` : dict
    The `method` that refined the plain forest, with what the data chose for it. If that is
    "none", the `reason`.
`tuning_` : DataFrame
    A row for each trial of `tune`. It is empty without tuning.

{nuisance attributes}
`outcome_hat_` : ndarray
    E[Y | X] at the training rows, as estimated or given, if the fit centred the outcome.
`treatment_hat_` : ndarray
    E[W | X], if it centred a treatment. For a treatment of 0 or 1, this is the propensity.
`instrument_hat_` : ndarray
    E[Z | X], if it centred an instrument.

{moment}
moment : str, Moment or callable
    What to estimate. Give a name, a `Moment` or a subclass of it, or your own function
    `psi(theta, obs)`, as `CustomMoment` describes it. The names are "mean", "probability",
    "quantile", "causal", "multi_arm", "instrumental", "survival", "causal_survival", "linear",
    "local_linear", "logistic", "poisson", "huber", "quantile_regression", "support_vector",
    "panel" and "discontinuity".

{example covariates}
>>> import numpy as np
>>> import pandas as pd
>>> random, n = np.random.default_rng(0), 1000
>>> X = pd.DataFrame({"age": random.uniform(20, 60, n), "urban": random.integers(2, size=n)})

{example trial}
>>> treated = random.integers(2, size=n)
>>> y = X.age / 20 + (1 + 2 * X.urban) * treated + random.normal(size=n)

{example panel}
>>> import numpy as np
>>> random, (unit, year) = np.random.default_rng(0), np.divmod(np.arange(1000), 4)
>>> year, start = 2020 + year, 2022 + unit % 3  # a third of the units never start
>>> treated = year >= start
>>> y = unit % 5 + year / 2 + 2 * treated + random.normal(size=1000)

{example cutoff}
>>> score = pd.Series(random.uniform(0, 100, n), name="score")
>>> y = score / 20 + (1 + 2 * X.urban) * (score >= 50) + random.normal(size=n) / 2

{X}
X : array or table of shape (rows, covariates), optional
    New rows. Named columns are matched by name. Leave it out to get the answer for the
    training rows, out of bag: each is answered without its own cluster.

{new X}
X : array or table of shape (rows, covariates)
    New rows. Named columns are matched by name.

{explain}
A coalition of covariates is worth the mean estimate when they take the row's values, and the
others take those of each reference row. A small model's contributions are exact. In a larger
one, the shares of interactions are sampled. They describe the model, and not causes.

Parameters
----------
X : array or table of shape (rows, covariates)
    The rows to explain, taken as new ones.
reference : array or table of shape (1 to 200, covariates), optional
    The rows to compare with. By default, 16 made-up ones that have the training rows' quantiles.

Returns
-------
DataFrame
    A column for each covariate, and `baseline`: about the reference rows' mean estimate. Each
    line adds up to its estimate. With several parameters, the index has a level `parameter`.

{allocate, after X}
cost : float, column, name of a column or dict, default 1.0
    The cost of treating a row: 0 or more, in the budget's units. A dict gives a cost for each
    arm but the baseline, which is free.
budget : float
    The most that all the rows together may cost.

Returns
-------
DataFrame
    A line for each row: its `action`, and that action's estimated `effect` and `cost`. A row
    stays at the baseline if no arm helps it, or if the data do not identify its effect.

{cluster and sample_weight}
cluster : array of shape (n,), optional
    A label for each group of rows that are not independent. Standard errors are clustered by
    it. By default, each row is its own cluster.
sample_weight : array of shape (n,), optional
    How much each row counts, such as a survey's weights. By default, all count the same.

{subset}
subset : array of bool, optional
    A mask of the training rows to use. By default, all.

{scores}
A score is a noisy measure of the row's own effect: Γ = τ̂ + γ·(Ỹ − τ̂·W̃). Here τ̂ is the
held-out estimate, Ỹ = Y − E[Y | X] and W̃ = W − E[W | X]. For a treatment of 0 or 1 with
propensity p, γ = (W − p) / (p·(1 − p)).

Returns
-------
DataFrame
    A row for each training row, and a column for each effect.

{average_effect}
Parameters
----------
target : {"all", "treated", "control", "trimmed", "overlap", "compliers"}, optional
    Whom to average over. The overlap is where rows that are alike differ in their treatment.
    "trimmed" takes the rows inside it, and "overlap" weighs each row by the variance of its
    treatment given X, or with an instrument is two-stage least squares. "compliers" are those
    whose treatment an instrument changes. By default, the widest population that the data
    identify. A target that they do not identify raises `InputError`.

{average_effect, after subset}
by : columns or names of covariates, optional
    Gives an average for each group. A group that has none is left out, with a warning.

Returns
-------
Estimates
    A row for each effect and group. Its `quantity` names the population, as in "ate", "att",
    "atc", "ate_trimmed", "ato" or "late".

{outcome_levels result}
Estimates
    A row "level" for each arm, and a row "relative_lift" for (E[Y(1)] − E[Y(0)]) / abs(E[Y(0)]).
    The lift is left out if the interval of E[Y(0)] holds 0.

{calibration_test}
The centred outcome is regressed on W̃·τ̄ and W̃·(τ̂ − τ̄). Here W̃ is the centred treatment, τ̂
the held-out estimate, and τ̄ its mean. Both slopes are 1 if the estimates are calibrated.

{calibration_test result}
Estimates
    The slopes "mean" and "differential". Their p-values are one-sided, against a slope of 0
    or less. So a small one for "differential" shows that the fit has found real variation.

{best_linear_projection}
The doubly robust scores are regressed on A and an intercept, with clustered HC3 errors.

Parameters
----------
A : columns or names of covariates, optional
    The regressors. A category gets a term for each level but the first. Rows with a blank are
    left out, with a warning. By default there is only the intercept.
target : {"all", "overlap"}, default "all"
    With "overlap", a row of propensity p has the weight p·(1 − p).

{best_linear_projection result}
Estimates
    A row for the intercept, and one for each term.

{rank_average_effect}
The TOC curve shows how far the effect in the top-ranked share of the rows exceeds the average
effect. AUTOC and Qini are areas under it. AUTOC stresses the top of the ranking, and Qini the
whole of it. Standard errors come from 200 half-samples of the clusters.

{rank_average_effect result}
RankAverage
    The rows "autoc" and "qini" for each priority, and for the difference between two. The
    curve is its `toc`.

{ax}
ax : matplotlib.axes.Axes, optional
    Where to draw. By default, on a new figure.

Returns
-------
matplotlib.axes.Axes
    The axes that were drawn on.

{sample}
sample : Sample
    The checked training data.
"""

import inspect
import re
import textwrap
from typing import Any, TypeVar

Target = TypeVar("Target")
_PARTS = re.split(r"^(\{.+\})\n", __doc__ or "", flags=re.MULTILINE)  # python -OO leaves no text
_PASSAGES = dict(zip(_PARTS[1::2], _PARTS[2::2], strict=True))


def _passage(line: re.Match[str]) -> str:
    margin, name = line.groups()
    return textwrap.indent(_PASSAGES.get(name, name).rstrip(), margin)


def fill_docstring(target: Target) -> Target:
    """Put the shared passages into the docstring of a class or function, and return it."""
    if target.__doc__:
        target.__doc__ = re.sub(r"(?m)^( *)(\{.+\})$", _passage, target.__doc__)
    return target


class Documented:
    """The docstrings of a subclass, and of its methods, may name shared passages."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        members = (getattr(member, "__func__", member) for member in vars(cls).values())
        for target in (cls, *filter(inspect.isfunction, members)):
            fill_docstring(target)

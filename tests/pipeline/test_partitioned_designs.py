"""Panels, cutoffs and further analyses of a partitioned table, against the whole table."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from scipy.special import expit, ndtri

from grf_pipeline import (
    CausalForest,
    DiscontinuityForest,
    EstimationWarning,
    InputError,
    LinearModelForest,
    PanelForest,
    load,
)
from grf_pipeline.runtime.context import Context
from grf_pipeline.studies.designs import quasi_experiments
from grf_pipeline.tables.shuffle import TO, shuffle

SMALL = {"max_growing_rows": 500, "n_estimators": 60}  # a core of 2,000 rows


def as_table(design, rows, seed=0):
    draw = design(rows, np.random.default_rng(seed))
    columns = {key: own for key, own in draw.items() if key not in ("X", "curve")}
    table = pd.DataFrame(draw["X"], columns=list("abcd")).assign(**columns)
    return table.sample(frac=1, random_state=seed, ignore_index=True)


def fit_panel(table, covariates=None, forest=None, **more):
    roles = {key: table[key] for key in ("treatment", "unit", "time")}
    forest = forest or PanelForest(**SMALL)
    return forest.fit(covariates and table[covariates], table.y, **roles, **more)


def assert_alike(ours, theirs, estimates, errors):
    """Estimates may differ by so many standard errors, and those by such a share."""
    ours, theirs = ours.to_frame(), theirs.to_frame()
    assert ours.term.tolist() == theirs.term.tolist()
    assert (abs(ours.estimate - theirs.estimate) <= estimates * theirs.std_error).all()
    np.testing.assert_allclose(ours.std_error, theirs.std_error, rtol=errors)


def near(result, truth, widest):
    table = result.to_frame()
    return (abs(table.estimate - truth) < 3.5 * table.std_error).all() and (
        table.std_error < widest
    ).all()


@settings(max_examples=15)
@given(st.integers(1, 80), st.integers(0, 100))
def test_a_shuffle_delivers_every_row_in_order(count, seed):
    to = np.random.default_rng(seed).integers(0, count, 3 * count)
    parts = [{TO: to[rows], "row": rows} for rows in np.split(np.arange(3 * count), count)]
    delivered = [part["row"].tolist() for part in shuffle(parts, Context())]
    assert delivered == [np.flatnonzero(to == number).tolist() for number in range(count)]


@pytest.mark.parametrize("comparison", ["not_yet", "never"])
def test_a_panel_without_covariates_gives_the_whole_tables_averages(comparison):
    table = as_table(quasi_experiments.diverging_trends, 9000)
    table.loc[table.unit == 7, "treatment"] = table.time >= 1  # a cohort of one unit
    more = {"sample_weight": 1 + table.unit % 3}
    more |= {"cluster": table.unit % 40} if comparison == "never" else {}
    table["time"] = (2010 + table.time).astype(str) + "-07-01"
    ours = fit_panel(table, None, PanelForest(comparison=comparison, **SMALL), **more)
    whole = fit_panel(table, None, PanelForest(comparison=comparison), **more)
    assert ours._model.table_rows == 9000
    for use in (
        lambda own: own.average_effect(),
        lambda own: own.average_effect(by="cohort"),
        lambda own: own.average_effect(by=table.b > 0, subset=table.time < "2014"),
        lambda own: own.unadjusted_effect(),
        lambda own: own.event_study(),
    ):
        assert_alike(use(ours), use(whole), estimates=1e-8, errors=0.01)
    np.testing.assert_allclose(ours.predict(), whole.predict())
    assert_frame_equal(ours.diagnose().table[2:4], whole.diagnose().table[2:4])


def test_a_panels_covariates_remove_its_trends_and_show_its_effects(tmp_path, client):
    table = as_table(quasi_experiments.diverging_trends, 12000)
    table["d"] = table.d + 5 * table.treatment
    with pytest.warns(EstimationWarning, match=r"\['d'\] change within units"):
        model = fit_panel(table, list("abcd"))
    truth = table.truth[table.treatment].mean()
    assert near(model.average_effect(), truth, 0.06)
    assert model.unadjusted_effect().ci_low > truth + 0.3
    assert np.corrcoef(model.predict(), table.truth)[0, 1] > 0.85
    assert model.effect_groups(2).estimate.diff().iloc[1] > 0.6
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_frame_equal(loaded.estimate(table[:20]), model.estimate(table[:20]))
    assert "p-value of earlier trends" not in set(loaded.diagnose().table.check)
    on_cluster = PanelForest(client=client, **SMALL)
    fit_panel(dd.from_pandas(table, npartitions=3), list("abcd"), on_cluster)
    for use in (lambda own: own.event_study(), lambda own: own.effect_groups(2)):
        assert_frame_equal(use(on_cluster).table, use(model).table, check_exact=True)


@pytest.mark.parametrize("unit", [3, 4, 5])
def test_faults_outside_a_panels_core_name_their_rows(unit):
    table = as_table(quasi_experiments.parallel_trends, 9000)
    first, last = (table.index[(table.unit == unit) & (table.time == at)][0] for at in (0, 4))
    table.loc[table.unit == unit, "treatment"] = table.time == 3
    with pytest.raises(InputError, match=f"switches off .* in data row {last + 1}"):
        fit_panel(table)
    table.loc[table.unit == unit, "treatment"] = True
    with pytest.warns(EstimationWarning, match=f"^1 unit.* data row {first + 1}\\."):
        fit_panel(table)
    with pytest.raises(InputError, match=f"in data row {first + 1} and data row 9001"):
        fit_panel(pd.concat([table, table.loc[[first]]], ignore_index=True))


@pytest.mark.parametrize(
    ("design", "rounded", "clusters"),
    [("curved_cutoff", 9, None), ("fuzzy_cutoff", 9, 60), ("curved_cutoff", 2, None)],
)
def test_a_cutoff_gives_the_whole_tables_jump(design, rounded, clusters):
    table = as_table(getattr(quasi_experiments, design), 30000)
    table["running"] = np.floor(table.running * 10**rounded) / 10**rounded
    given = {"running": table.running, "treatment": table.treatment}
    given |= {"cluster": clusters and table.index % clusters, "sample_weight": 1 + (table.a > 0)}
    whole = DiscontinuityForest().fit(None, table.y, **given)
    chosen = DiscontinuityForest(**SMALL).fit(None, table.y, **given)
    assert chosen._model.table_rows and chosen.bandwidth_ == pytest.approx(whole.bandwidth_, 0.15)
    whole, ours = (
        DiscontinuityForest(bandwidth=0.2, **own).fit(None, table.y, **given) for own in ({}, SMALL)
    )
    for options in ({}, {"by": table.b > 0}):
        assert_alike(ours.average_effect(**options), whole.average_effect(**options), 0.1, 0.08)
    assert ours.predict(table[[]][:1]) == pytest.approx(whole.predict(table[[]][:1]), abs=0.005)
    bins = (own.binned_outcome().table.rows.sum() for own in (ours, whole))
    assert next(bins) == pytest.approx(next(bins), rel=0.02)


def test_a_cutoffs_effects_vary_as_planted():
    table = as_table(quasi_experiments.curved_cutoff, 20000)
    model = DiscontinuityForest(**SMALL).fit(table[list("abcd")], table.y, running=table.running)
    assert near(model.average_effect(), 1.5, 0.08)
    assert np.corrcoef(model.predict(), table.truth)[0, 1] > 0.9
    assert model.best_linear_projection(table.b > 0).estimate.iloc[1] == pytest.approx(1, abs=0.2)


def test_quantile_effects_and_budgets_take_every_row():
    random, levels = np.random.default_rng(0), [0.1, 0.5, 0.8]
    X = random.normal(size=(20000, 3))
    treated = random.random(20000) < expit(X[:, 0])
    y = X[:, 0] + treated + np.where(treated, 3, 1) * random.normal(size=20000)
    model = CausalForest(**SMALL).fit(X, y, treatment=treated)
    assert near(model.quantile_effects(levels), 1 + (10**0.5 - 2**0.5) * ndtri(levels), 0.1)
    actions = model.allocate(cost=1 + (X[:, 1] > 0), budget=500)
    assert len(actions) == 20000 and actions.cost.sum() == 500


def test_a_dose_curve_takes_every_row_and_keeps_a_heap_apart():
    table = as_table(quasi_experiments.confounded_dose, 20000)
    none = np.random.default_rng(1).random(20000) < 0.2
    y = np.where(none, table.a - 1 + np.random.default_rng(2).normal(size=20000), table.y)
    model = CausalForest(**SMALL).fit(table[list("abcd")], y, treatment=table.treatment * ~none)
    doses = np.array([0, 0.75, 1.5, 2.25, 3])
    assert near(model.dose_response(doses), 2 * np.tanh(doses) - (doses == 0), 0.05)


def test_a_linear_models_average_takes_every_row():
    random = np.random.default_rng(0)
    X = random.random((20000, 3))
    prices = X[:, [1]] + random.normal(size=(20000, 2)) * (0.5 + X[:, [0]])
    y = 2 + X[:, 1] + 4 * X[:, 0] * prices[:, 0] - prices[:, 1] + random.normal(size=20000)
    model = LinearModelForest(**SMALL).fit(X, y, regressors=prices)
    assert near(model.average_effect(), [2.5, 2, -1], 0.02)

"""Difference-in-differences, against its closed forms and planted effects."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from grf_pipeline import CausalForest, EstimationWarning, InputError, PanelForest, load
from grf_pipeline.studies.designs.quasi_experiments import diverging_trends


def long_table(seed=0, units=120):
    random = np.random.default_rng(seed)
    unit, year = np.divmod(np.arange(5 * units), 5)
    table = pd.DataFrame({"unit": unit, "year": year, "start": np.array([2, 3, 9])[unit % 3]})
    table["treated"] = table.year >= table.start
    table["y"] = table.start + year**2 + table.treated * year + random.normal(size=len(table))
    return table


def fit(table, X=None, cluster=None, sample_weight=None, **options):
    roles = {"treatment": table.treated, "unit": table.unit, "time": table.year}
    forest = PanelForest(n_estimators=50, **options)
    return forest.fit(X, table.y, **roles, cluster=cluster, sample_weight=sample_weight)


def by_hand(table, never):
    """Each cohort's effect in each period, and the units that it rests on."""
    wide = table.pivot_table("y", "unit", "year")
    start = table.year.where(table.treated, 9).groupby(table.unit).min()
    for cohort in (2, 3, 4):
        for year in range(cohort, 5):
            change = (wide[year] - wide[cohort - 1]).dropna()
            own, others = change[start == cohort], change[start > (4 if never else year)]
            if len(own):
                yield year - cohort, own.mean() - others.mean(), len(own)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.booleans(), st.sampled_from([1.0, 0.8]))
def test_averages_are_the_weighted_differences_of_each_cohort_and_period(seed, never, kept):
    table = long_table(seed).sample(frac=kept, random_state=seed)
    model = fit(table, comparison="never" if never else "not_yet")
    since, effects, sizes = np.array(list(by_hand(table, never))).T
    assert model.average_effect().estimate == pytest.approx(np.average(effects, weights=sizes))
    curve = model.event_study().to_frame().set_index("value")
    for time in set(since):
        expected = np.average(effects, weights=sizes * (since == time))
        assert curve.estimate[time] == pytest.approx(expected)
    assert (curve.band_low <= curve.ci_low).all()


def test_with_two_periods_the_error_is_that_of_a_difference_in_means():
    table = long_table().query("year in (1, 2)")
    change = table.pivot_table("y", "unit", "year").diff(axis=1)[2]
    groups = change.groupby(change.index % 3 == 0)
    expected = np.sqrt((groups.var(ddof=0) / groups.size()).sum() * 120 / 119)
    assert fit(table).average_effect().std_error == pytest.approx(expected)


def test_a_weight_of_two_counts_a_unit_twice():
    table = long_table()
    twins = table[table.unit < 30].assign(unit=lambda own: own.unit + 1000)
    twice = fit(pd.concat([table, twins], ignore_index=True)).average_effect()
    weighted = fit(table, sample_weight=1 + (table.unit < 30)).average_effect()
    assert weighted.estimate == pytest.approx(twice.estimate)


def test_covariates_remove_trends_that_fool_the_plain_comparison(tmp_path):
    draw = diverging_trends(6000, np.random.default_rng(0))
    roles = {key: draw[key] for key in ("treatment", "unit", "time")}
    model = PanelForest(n_estimators=200).fit(draw["X"], draw["y"], **roles)
    truth, found = draw["truth"][draw["treatment"]].mean(), model.average_effect()
    assert abs(found.estimate - truth) < 3 * found.std_error
    assert model.unadjusted_effect().ci_low > truth + 0.2
    assert np.corrcoef(model.predict(), draw["truth"])[0, 1] > 0.85
    model.save(tmp_path / "model")
    assert_frame_equal(load(tmp_path / "model").event_study().table, model.event_study().table)
    with pytest.warns(EstimationWarning, match="trends differ before"):
        PanelForest(n_estimators=50).fit(None, draw["y"], **roles).average_effect()


def test_dates_and_labels_in_any_order_give_the_same_average():
    table = long_table()
    spelt = table.assign(unit="u" + table.unit.astype(str), year=(2010 + table.year).astype(str))
    spelt = spelt.assign(year=spelt.year + "-07-01").sample(frac=1, random_state=0)
    assert_frame_equal(fit(spelt).average_effect().table, fit(table).average_effect().table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: pd.concat([t, t[7:8]], ignore_index=True),
            "unit '1' is repeated in the period 2",
        ),
        (lambda t: t.assign(treated=t.treated & (t.index != 4)), "switches off for the unit '0'"),
        (lambda t: t.assign(treated=t.start < 5), "No unit is seen both before and after"),
        (lambda t: t.assign(treated=t.year > 2), "start the treatment together"),
    ],
)
def test_what_is_no_staggered_panel_is_named(change, message):
    with pytest.raises(InputError, match=message):
        fit(change(long_table()))


def test_units_treated_from_the_start_are_left_out():
    table = long_table()
    with pytest.warns(EstimationWarning, match="10 unit.s. are treated from their first"):
        found = fit(table.assign(treated=table.treated | (table.unit < 10))).average_effect()
    assert found.estimate == pytest.approx(fit(table[table.unit >= 10]).average_effect().estimate)


def test_a_covariate_that_the_treatment_changes_keeps_its_first_value():
    table = long_table()
    before = pd.DataFrame({"size": table.unit % 7})
    with pytest.warns(EstimationWarning, match=r"\['size'\] change within units"):
        found = fit(table, before.add(3 * table.treated, axis=0)).average_effect()
    assert found.estimate == pytest.approx(fit(table, before).average_effect().estimate, abs=0.02)


def test_a_causal_forest_points_to_the_panel_forest():
    table = long_table()
    with pytest.warns(EstimationWarning, match="'unit' marking units and 'year' periods"):
        CausalForest(n_estimators=50).fit(
            table[["year"]], table.y, treatment=table.treated, controls=table.unit
        )


def test_periods_with_uneven_steps_are_counted():
    table = long_table()
    months = table.assign(year=np.array([202010, 202011, 202012, 202101, 202102])[table.year])
    assert_frame_equal(fit(months).event_study().table, fit(table).event_study().table)


def test_a_unit_in_two_spellings_is_named():
    table = long_table()
    labels = ("county " + table.unit.astype(str)).mask(table.index == 3, "County 0.")
    with pytest.warns(EstimationWarning, match="'county 0' and 'County 0.' count as two"):
        fit(table.assign(unit=labels))


def test_without_covariates_every_row_gets_the_average(tmp_path):
    table = long_table()
    forest = PanelForest().fit(
        None, table.y, treatment=table.treated, unit=table.unit, time=table.year
    )
    forest.save(tmp_path / "model")
    average, rows = forest.average_effect(), load(tmp_path / "model").estimate()
    np.testing.assert_allclose(rows.estimate, average.estimate)
    np.testing.assert_allclose(rows.std_error, average.std_error)
    assert set(rows.status) == {"ok"}

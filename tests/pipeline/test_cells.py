"""Dates, blanks, durations and worded arms, in files and in Python alike."""

import datetime

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from grf_pipeline import CausalForest, EstimationWarning, InputError, RegressionForest, load
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.columns import as_frame, finite_columns, to_codes
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.dates import DateReader, show_date
from grf_pipeline.tables.identifiers import ID, SERIAL, UNIQUE_TEXT, why_identifier
from grf_pipeline.tables.kinds import read_covariate, to_level_codes

random = np.random.default_rng(0)
X = pd.DataFrame(random.normal(size=(200, 2)), columns=["age", "income"])
W = pd.Series(random.integers(0, 2, 200), name="arm")
Y = X.age + 5 * W
QUICK = {"n_estimators": 20, "adaptive": False}


def dates(cells):
    return [show_date(day) for day in read_covariate(pd.Series(cells, name="day")).values]


def encode(**columns):
    return Covariates.encode(as_frame(pd.DataFrame(columns), "x"), Context())


@pytest.mark.parametrize("form", ["%d.%m.%y", "%m/%d/%y %H:%M", "%d-%b-%y", "%d%b%y", "%b %d, %y"])
def test_two_digit_years_are_in_the_past(form):
    born = pd.to_datetime(["1945-01-13", "1960-02-29", "1979-12-31", "2000-02-29", "2021-03-04"])
    assert dates(born.strftime(form)) == born.strftime("%Y-%m-%d").tolist()


def test_tomorrow_s_two_digit_year_is_a_century_ago_and_is_named():
    days = pd.Timestamp.now() + pd.to_timedelta(range(-40, 40), "D")
    with pytest.warns(EstimationWarning, match="'due' has two-digit years, which are read as past"):
        due = encode(due=days.strftime("%d/%m/%y"))
    assert due.show(0, due.column(0)[-1]).startswith(str(days[-1].year - 100))


def test_two_digit_years_reach_as_far_as_training_did():
    due = pd.Timestamp.now().normalize() + pd.Timedelta(days=2000)
    trained = encode(due=["2020-01-01", f"{due:%Y-%m-%d}", "9999-12-31"])
    found = trained.read(0, pd.Series([f"{due:%d %b %y}", "01 Jan 99"]), pytest.fail)
    assert list(map(show_date, found)) == [f"{due:%Y-%m-%d}", "1999-01-01"]


def test_an_iso_date_is_never_swapped():
    cells = ["31/01/2024", "2024-02-03", "2024/2/3", "2024-02-03T01:00:00+01:00", "03.02.2024"]
    assert dates(cells) == ["2024-01-31", *["2024-02-03"] * 4]
    assert dates(["0001-01-01", "9999-12-31"]) == ["0001-01-01", "9999-12-31"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2024-01-02", "2024-13-01"], "'2024-13-01' in data row 2"),
        (["13/01/2024", "30/02/2024"], "'30/02/2024' in data row 2"),
        (["13/01/2024", "01/13/2024"], "day first in some dates and the month first in others"),
        (pd.date_range("2024-01-01", periods=60).strftime("%y-%m-%d"), "year may come first"),
    ],
)
def test_doubtful_dates_are_named(cells, message):
    with pytest.raises(InputError, match=message):
        dates(cells)


@pytest.mark.parametrize(
    ("form", "meant"), [("%d/%m/%Y", "2024-04-03"), ("%m/%d/%Y", "2024-03-04")]
)
def test_the_day_order_is_stored(tmp_path, form, meant):
    days = pd.date_range("2024-01-01", periods=200)
    forest = RegressionForest(**QUICK).fit(pd.DataFrame({"day": days.strftime(form)}), range(200))
    forest.save(tmp_path / "model")
    found = load(tmp_path / "model").predict(pd.DataFrame({"day": ["03/04/2024"]}))
    assert found == forest.predict(pd.DataFrame({"day": [meant]}))


def test_a_file_keeps_one_day_order_through_its_batches():
    reader = DateReader(day_first=True)
    reader.read(pd.Series(["01/31/2024"]))
    assert reader.read(pd.Series(["03/04/2024"]))[0].month == 3
    with pytest.raises(InputError, match="'31/01/2024'"):
        reader.read(pd.Series(["31/01/2024"]))


@pytest.mark.parametrize("blank", [".a", ".Z", "#NULL!", "\\N", None])
def test_other_programs_blanks(blank):
    for cells, kind in (
        (["1", "2"], "number"),
        (["a", "b"], "category"),
        (["1970-01-02", "1970-01-03"], "date"),
    ):
        read = read_covariate(pd.Series([cells[0], blank, cells[1]]))
        assert read.kind == kind
        np.testing.assert_array_equal(read.values, [1, np.nan, 2])
    with pytest.raises(InputError, match="cluster 'town' is blank in data row 2"):
        to_codes(pd.DataFrame({"town": ["Nan", blank]}), "cluster")


def test_levels_that_a_model_knows_keep_their_codes():
    assert to_level_codes(pd.Series([".a", "007"]), ["7", ".a"]).tolist() == [2, 1]
    assert to_level_codes(pd.Series(["007", "07"]), ["7", "007"]).tolist() == [2, 0]


def test_masked_cells_are_blanks():
    values = random.integers(0, 50, (200, 2))
    masked = np.ma.masked_less(values, 5)
    blank = np.where(values < 5, np.nan, values)
    found, expected = (
        RegressionForest(**QUICK).fit(own, Y).predict(own) for own in (masked, blank)
    )
    np.testing.assert_array_equal(found, expected)
    with pytest.raises(InputError, match="blank in data row 2"):
        finite_columns(as_frame(np.ma.masked_equal([1, -9], -9), "outcome"), "outcome")


@pytest.mark.parametrize(
    "cells",
    [
        pd.to_timedelta([6, 36, None], "h"),
        pd.Series([datetime.timedelta(hours=6), datetime.timedelta(hours=36), None], dtype=object),
        pd.array([6 * 3600, 36 * 3600, None], pd.ArrowDtype(pa.duration("s"))),
        ["0 days 06:00:00", "1 days 12:00:00", ""],
        ["6:00", "36:00:00", "NA"],
        ["PT6H", "P1DT12H", ""],
    ],
)
def test_durations_are_days(cells):
    read = read_covariate(pd.Series(cells))
    assert read.kind == "number"
    np.testing.assert_array_equal(read.values, [0.25, 1.5, np.nan])


def test_a_stray_word_among_durations_is_named_and_bands_are_categories():
    with pytest.raises(InputError, match="data row 3: 'closed'"):
        read_covariate(pd.Series(["9:00", "17:30", "closed"]))
    assert read_covariate(pd.Series(["(18, 25]", "(25, 40]"])).kind == "category"


def test_an_arrow_dictionary_of_integers_is_a_category():
    codes = pd.arrays.ArrowExtensionArray(pa.array([30, 10, 30]).dictionary_encode())
    assert read_covariate(pd.Series(codes)).labels == ["30", "10"]


@pytest.mark.parametrize(
    "words", [("control", "treated"), ("N", "Y"), (" Placebo", "Aspirin"), ("C", "T"), ("f", "t")]
)
def test_worded_arms_are_0_and_1(words):
    worded = W.map(dict(enumerate(words)))
    expected, *found = (
        CausalForest(**QUICK).fit(X, Y, treatment=own).predict()
        for own in (W, worded, worded.astype("category"))
    )
    np.testing.assert_array_equal(found, [expected] * 2)


@pytest.mark.parametrize(
    "words", [["A", "B"], ["control", "email", "coupon"], ["control", "placebo"]]
)
def test_arms_that_name_no_treated_one_are_refused(words):
    with pytest.raises(InputError, match="treated and control, or use the multi_arm moment"):
        finite_columns(pd.DataFrame({"arm": words}), "treatment")


def test_dask_frames_are_matched_by_name():
    table = X.assign(y=Y).set_axis(X.index * 3)
    lazy = dd.from_pandas(table, npartitions=3)
    pd.testing.assert_frame_equal(as_frame(lazy.y, "outcome"), table[["y"]])
    forest = RegressionForest(**QUICK).fit(lazy[["age", "income"]], lazy.y)
    expected = RegressionForest(**QUICK).fit(X, Y).predict(X)
    np.testing.assert_array_equal(forest.predict(lazy[["income", "age"]]), expected)


COUNT, GAPS = np.arange(120), np.sort(random.choice(10**6, 120, replace=False))


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", COUNT, SERIAL),
        ("entry", random.permutation(120) + 5000, SERIAL),
        ("entry", COUNT[::-1] + 1.0, SERIAL),
        ("record_no", GAPS, SERIAL),
        ("index", np.tile(COUNT, 3), SERIAL),
        ("CustomerID", random.permutation(GAPS), ID),
        ("userid", np.repeat(GAPS, 2), ID),
        ("email", [f"{k}@example.org" for k in COUNT], UNIQUE_TEXT),
        ("year", COUNT + 1900, None),
        ("founded", COUNT + 1900, None),
        ("age", COUNT, None),
        ("earnings", GAPS, None),
        ("amount_paid", GAPS, None),
        ("price_index", GAPS, None),
        ("number_of_visitors", GAPS, None),
        ("store_id", COUNT % 12, None),
        ("visit", COUNT % 40, None),
        ("joined", pd.date_range("2020-01-01", periods=120), None),
        ("wait", pd.to_timedelta(COUNT, "D"), None),
        ("weight", COUNT + 0.5, None),
        ("share", [f"{k}%" for k in COUNT], None),
        ("balance", ["lots", *GAPS], None),
        ("empty_id", [None] * 120, None),
    ],
)
def test_ids_are_told_from_covariates(name, cells, expected, as_text):
    column = pd.Series(cells, name=name)
    assert why_identifier(column.astype("string") if as_text else column) == expected

"""Workbooks, the files of statistical packages, and what spreadsheets put around a table."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from grf_pipeline import EstimationWarning, InputError
from grf_pipeline.tables.columns import to_numbers
from grf_pipeline.tables.kinds import read_covariate
from grf_pipeline.tables.reading.files import Source

random = np.random.default_rng(0)
TRIAL = pd.DataFrame(
    {"age": random.integers(20, 60, 300), "spend": random.normal(50, 9, 300).round(2)}
)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_sheet_reads_like_its_csv(tmp_path):
    rows = [
        ["Trial of 2024"],
        [],
        [None, "id", "spend", "day", "member", "wait"],
        [None, "007", 1.234, datetime.date(2024, 2, 1), True, datetime.timedelta(hours=36)],
        [],
        [None, 8, "2,5", datetime.datetime(2024, 2, 13, 12), False, datetime.time(6)],
    ]
    path = workbook(tmp_path / "a.XLSX", notes=[["Exported on Monday"]], data=rows)
    for names in (["spend"], []):
        table = Source(path, names).read()
        assert table.id.tolist() == ["007", "8"]
        assert [read_covariate(table[name]).values.tolist() for name in table.columns[1:]] == [
            [1.234, 2.5],
            [19754, 19766.5],
            [1, 0],
            [1.5, 0.25],
        ]


def test_sheets_that_fit_alike_need_the_key(tmp_path):
    path = workbook(tmp_path / "a.xlsx", May=[["x"], [1]], June=[["x"], [2], ["#DIV/0!"]])
    with pytest.raises(InputError, match=r"\['May', 'June'\].*data\.sheet"):
        Source(path, ["x"]).read()
    with pytest.raises(InputError, match=r"no sheet 'Jun'\. Did you mean 'June'"):
        Source(path, ["x"], sheet="Jun").read()
    assert Source(path, ["x"], sheet="june").read().x.tolist() == ["2", "#DIV/0!"]


@pytest.mark.parametrize("name", ["a.xlsx", "a.sav", "a.sas7bdat", "a.dta", "a.zip", "a.parquet"])
@pytest.mark.parametrize("content", [b"", b"age,spend\n1,2\n" * 50])
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*cannot be read"):
        Source(tmp_path / name, []).read()


def test_spss_keeps_its_blanks_dates_and_nominal_codes(tmp_path):
    codes, labels = [1.0, 2.0, 3.0], {1: "low", 2: "middle", 3: "high"}
    days = [datetime.date(1970, 1, day) for day in (2, 3, 4)]
    pyreadstat.write_sav(
        pd.DataFrame({"age": [31, -99, 45], "region": codes, "grade": codes, "day": days}),
        tmp_path / "a.sav",
        missing_ranges={"age": [-99]},
        variable_value_labels={"region": labels, "grade": labels},
        variable_measure={"region": "nominal", "grade": "ordinal"},
    )
    read = [read_covariate(column) for _, column in Source(tmp_path / "a.sav", []).read().items()]
    assert [own.kind for own in read] == ["number", "category", "number", "date"]
    np.testing.assert_array_equal([own.values for own in read], [[31, np.nan, 45], *[codes] * 3])


@pytest.mark.parametrize(("name", "write"), [("a.xpt", "write_xport"), ("a.por", "write_por")])
def test_transport_files(tmp_path, name, write):
    getattr(pyreadstat, write)(TRIAL, tmp_path / name)
    np.testing.assert_allclose(Source(tmp_path / name, []).read(), TRIAL)


def test_stata_s_lettered_blanks(tmp_path):
    frame = pd.DataFrame({"age": [31, "a", 45]})
    pyreadstat.write_dta(frame, tmp_path / "a.dta", missing_user_values={"age": ["a"]})
    ages = to_numbers(Source(tmp_path / "a.dta", []).read().age)
    np.testing.assert_array_equal(ages, [31, np.nan, 45])


@pytest.mark.parametrize("names", [["spend"], []])
@pytest.mark.parametrize(
    "text",
    [
        ",age,spend\n0,31,9.5\n1,45,7\n",
        "Trial of 2024\n\n# Source: shop\nage,spend\n31,9.5\n45,7\n",
        "Who,,What\nid,age,spend\na,31,9.5\nb,45,7\n",
        '"";"age";"spend"\n"1";31;9,5\n"2";45;7,0\n',
        '"id\r\n(as given, by us)",age,spend\r\na,31,9.5\r\nb,45,7\r\n',
        "note;age;spend\nred, green, blue, old, new;31;9,5\nnone;45;7\n",
    ],
)
def test_the_header_is_found_with_or_without_names(tmp_path, text, names):
    (tmp_path / "a.csv").write_bytes(text.encode())
    table = Source(tmp_path / "a.csv", names).read()
    assert [to_numbers(table[name]).tolist() for name in ("age", "spend")] == [[31, 45], [9.5, 7]]


@pytest.mark.parametrize("chunk", [500, 1 << 20])
@pytest.mark.parametrize(
    "last",
    [
        "Total,{age},{spend:.2f}",
        "Grand total:,,{spend:.0f}",
        ",{age},{spend:.2f}",
        "All stores,{age},{spend:.2f}",
        "Total,{age},{spend:.2f}\nAverage,{mean_age:.2f},{mean_spend:.2f}",
    ],
)
def test_totals_are_no_observations(tmp_path, monkeypatch, last, chunk):
    monkeypatch.setattr("grf_pipeline.tables.reading.delimited.CHUNK", chunk)
    summaries = {**TRIAL.sum(), **TRIAL.mean().add_prefix("mean_")}
    (tmp_path / "a.csv").write_text(TRIAL.to_csv(index_label="id") + last.format(**summaries))
    with pytest.warns(EstimationWarning, match="a.csv: left out the last . row.*totals"):
        table = Source(tmp_path / "a.csv", ["spend"]).read()
    np.testing.assert_array_equal(to_numbers(table.spend), TRIAL.spend)


@pytest.mark.parametrize("last", ["Total,41,52.5", "whale,95,9000"])
def test_a_last_row_that_only_resembles_totals_stays(tmp_path, last):
    (tmp_path / "a.csv").write_text(TRIAL.to_csv(index_label="firm") + last)
    assert len(Source(tmp_path / "a.csv", ["spend"]).read()) == 301


def test_totals_that_do_not_add_up_are_named(tmp_path):
    (tmp_path / "a.csv").write_text(TRIAL.to_csv(index_label="id") + "Total,5000,7000")
    with pytest.raises(InputError, match="last row is named like a row of totals"):
        Source(tmp_path / "a.csv", ["spend"]).read()

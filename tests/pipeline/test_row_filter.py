"""Filters select the rows that SQLite does."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grf_pipeline import InputError
from grf_pipeline.tables.reading.files import Source
from grf_pipeline.tables.reading.row_filter import RowFilter

random = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "id": range(200),
        "age": random.choice([9, 18, 30.5, np.nan], 200),
        "home town": random.choice(np.array(["Oslo", "O'Fallon", "a/b", None]), 200),
        "day": random.choice(["2024-01-31", "2024-02-01", "2023-12-25"], 200),
    }
)
TESTS = ["age >= 18", "age <> 9", "AGE in (9, 30.5)", "age is null", "age not between 10 and 20"]
TESTS += ["\"home town\" = 'O''Fallon'", "`home town` not in ('Oslo', 'x')", "day < '2024-02-01'"]
TESTS += ['"home town" is not null', "day == '2024-01-31'", "`home town` > 'P'"]
CONDITIONS = st.recursive(
    st.sampled_from(TESTS),
    lambda inner: st.builds(
        str.format, st.sampled_from(["{} and {}", "{} OR {}", "not ({} or {})"]), inner, inner
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filtered")
    typed = TABLE.assign(day=pd.to_datetime(TABLE.day))
    typed.to_parquet(folder / "parts", partition_cols=["home town"])
    typed.to_csv(folder / "table.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    return folder / "parts", folder / "table.csv"


def selected(path, text):
    return sorted(map(int, Source(path, ["id"], only_named=True, filter=RowFilter(text)).read().id))


@settings(max_examples=80, derandomize=True, deadline=None)
@given(CONDITIONS)
def test_the_rows_are_those_of_sql(files, text):
    with closing(sqlite3.connect(":memory:")) as database:
        TABLE.to_sql("t", database)
        expected = [row for (row,) in database.execute(f"SELECT id FROM t WHERE {text}")]
    for path in files:
        if expected:
            assert selected(path, text) == expected
        else:
            with pytest.raises(InputError, match="selects no rows"):
                selected(path, text)


def test_a_partition_that_is_ruled_out_is_never_opened(tmp_path):
    TABLE.to_parquet(tmp_path, partition_cols=["day"])
    next(tmp_path.glob("day=2023*/*")).write_bytes(b"damaged")
    expected = TABLE.query("day > '2024' and age > 10").id.tolist()
    assert selected(tmp_path, "day >= 2024-01-01 and age > 10") == expected
    with pytest.raises(InputError, match="cannot be read"):
        selected(tmp_path, "day >= 2024-01-01 or age > 10")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "expected a comparison"),
        ("age > 1; drop table t", "expected a number"),
        ("age = old", "text in quotes"),
        ("age > 'unclosed", "text in quotes"),
        ("(age > 1", "closing bracket"),
        ("", "a column's name"),
        ("(" * 10_000, "nested more than"),
        ("aeg > 1", "no column 'aeg'. Did you mean 'age'"),
        ("`home town` > 1", "must hold numbers"),
    ],
)
def test_a_bad_filter_is_refused(files, text, message):
    with pytest.raises(InputError, match=message):
        selected(files[1], text)

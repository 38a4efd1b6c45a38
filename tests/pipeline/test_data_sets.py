"""Folders, zips and tables as a warehouse leaves them."""

import datetime
import decimal
import gzip
import io
import re
import sys
import zipfile

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from grf_pipeline import InputError
from grf_pipeline.tables.columns import to_numbers
from grf_pipeline.tables.dates import show_date
from grf_pipeline.tables.kinds import read_covariate
from grf_pipeline.tables.reading.files import Source, fingerprint


def write(root, files):
    """Text is written as it is, and a dict of columns as Parquet."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_text(content)
    return root


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def xs(path):
    return to_numbers(Source(path, ["x"]).read().x).tolist()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_partitions_are_columns_and_count_in_the_fingerprint(tmp_path, suffix):
    part = "x\n1\n" if suffix == "csv" else {"x": [1]}
    folders = ["store=007/city=S%C3%A3o%20Paulo", "store=12/city=__HIVE_DEFAULT_PARTITION__"]
    write(tmp_path, {f"{folder}/part.{suffix}": part for folder in folders})
    for path in (tmp_path, tmp_path / f"store=*/*/*.{suffix}"):
        table = Source(path, ["x", "store"]).read()
        assert table.store.tolist() == ["007", "12"]
        assert table.city.fillna("blank").tolist() == ["São Paulo", "blank"]
    before = fingerprint(tmp_path)
    (tmp_path / "store=12").rename(tmp_path / "store=13")
    assert fingerprint(tmp_path) != before


def test_a_delta_table_has_only_its_live_rows(tmp_path):
    write_deltalake(tmp_path, pa.table({"x": [0], "store": ["old"]}), partition_by="store")
    first = fingerprint(tmp_path)
    live = pa.table({"x": [1, 2, 3], "store": ["007", "007", "12"]})
    write_deltalake(tmp_path, live, mode="overwrite", partition_by="store")
    added = pa.table({"x": [4], "store": ["12"], "new": [9.5]})
    write_deltalake(tmp_path, added, mode="append", schema_mode="merge")
    DeltaTable(tmp_path).delete("x = 2")
    table = Source(tmp_path, ["x"]).read()
    assert table.sort_values("x").fillna({"new": 0}).to_dict("list") == {
        "x": [1, 3, 4],
        "store": ["007", "12", "12"],
        "new": [0, 0, 9.5],
    }
    assert all(xs(tmp_path) == table.x.tolist() for _ in range(5))
    assert fingerprint(tmp_path) != first
    for inside in (tmp_path / "*/*.parquet", tmp_path / "store=12"):
        with pytest.raises(InputError, match=r"by Delta.*the table's own folder"):
            xs(inside)


def test_a_delta_table_may_map_its_columns(tmp_path):
    mapped = {"delta.columnMapping.mode": "name"}
    write_deltalake(tmp_path, pa.table({"x": [1, 2]}), configuration=mapped)
    assert xs(tmp_path) == [1, 2]


@pytest.mark.parametrize(
    "path", ["", "table", "table/data", "table/data/*.parquet", "**/*.parquet"]
)
@pytest.mark.parametrize(
    ("keeper", "mark"),
    [("Iceberg", "metadata/00001-a.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_iceberg_and_hudi_are_refused_by_name(tmp_path, keeper, mark, path):
    write(tmp_path, {"table/data/a.parquet": {"x": [1]}, f"table/{mark}": "{}"})
    with pytest.raises(InputError, match=f"table is kept as a table by {keeper}"):
        xs(tmp_path / path)


@pytest.mark.parametrize(
    ("module", "name", "extra"),
    [
        ("deltalake", "a/_delta_log/0.json", "delta"),
        ("python_calamine", "a/b.xlsx", "excel"),
        ("pyreadstat", "a/b.sav", "stats"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'grf-pipeline\[{extra}\]'"):
        xs(write(tmp_path, {name: "unread"}) / "a")


def test_every_data_member_of_a_zip_is_read(tmp_path):
    pq.write_table(pa.table({"x": [3]}), parquet := io.BytesIO())
    members = {
        "export/": "",
        "export/day=10/a.parquet": parquet.getvalue(),
        "export/day=9/a.csv.gz": gzip.compress(b"x\n2\n"),
        "export/day=1/a.csv": "x\n1\n",
        "export/README.txt": "Exported on Monday",
        "__MACOSX/export/._a.csv": "\0\5",
    }
    table = Source(zipped(tmp_path / "a.ZIP", members), ["x"]).read()
    assert table.to_dict("list") == {"x": ["1", "2", "3"], "day": ["1", "9", "10"]}


def test_a_signed_url_s_zip_is_read_whole(tmp_path):
    archive = zipped(tmp_path / "a.zip", {"1.csv": "x\n1\n", "2.csv": "x\n2\n"})
    name = f"/{tmp_path.name}/a.zip?signature=s3cret"
    fsspec.filesystem("memory").pipe_file(name, archive.read_bytes())
    assert xs(f"memory://{name}") == [1, 2]


def test_faults_in_a_zip_name_the_member(tmp_path):
    with pytest.raises(InputError, match=r"a.zip/b.csv: It lacks the column 'y'"):
        xs(zipped(tmp_path / "a.zip", {"a.csv": "x,y\n1,2\n", "b.csv": "x\n1\n"}))
    with pytest.raises(InputError, match=r"a\.zip: The zip holds no data file"):
        xs(zipped(tmp_path / "a.zip", {"README": "none"}))


@pytest.mark.parametrize("name", ["a.zip", "a.xlsx", "a.csv.gz"])
def test_a_bomb_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr("grf_pipeline.tables.reading.parts.ANY_EXPANSION_BELOW", 1000)
    content = b"x\n" + b"0" * 3_000_000
    if name.endswith("gz"):
        (tmp_path / name).write_bytes(gzip.compress(content))
    else:
        zipped(tmp_path / name, {"a.csv": content})
    with pytest.raises(InputError, match="unpacks to over 500 times its size"):
        xs(tmp_path / name)


def test_links_are_followed_and_no_row_counts_twice(tmp_path):
    write(tmp_path, {"data/a/1.csv": "x\n1\n", "elsewhere/2.csv": "x\n2\n"})
    links = {"data/b": "elsewhere", "data/latest": "data/a", "data/a/up": "data", "link": "data"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert xs(tmp_path / "data") == xs(tmp_path / "link") == xs(tmp_path / "link/*/*.csv") == [1, 2]
    (tmp_path / "data/gone.csv").symlink_to(tmp_path / "nowhere.csv")
    with pytest.raises(InputError, match=r"gone\.csv"):
        xs(tmp_path / "data")


def test_folder_markers_are_no_data(tmp_path):
    store, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    objects = {"a=1/part-1.csv": b"x\n1\n", "a=1/part-0.csv": b"", "a=1_$folder$": b"", "b": b""}
    store.pipe({f"{root}/{name}": content for name, content in objects.items()})
    assert xs(f"memory://{root}") == [1]
    store.pipe_file(f"{root}/a=1/march.csv", b"")
    with pytest.raises(InputError, match=r"march\.csv: The file is empty"):
        xs(f"memory://{root}")


def test_compatible_parts_are_unified(tmp_path):
    noon = datetime.datetime(2024, 1, 2, 12)
    first = {
        "x": pa.array([1], pa.int8()),
        "flag": [True],
        "price": [decimal.Decimal("1.25")],
        "day": [datetime.date(2024, 1, 1)],
        "city": pa.array(["Oslo"]).dictionary_encode(),
        "note": pa.array([None], pa.float64()),
    }
    second = {
        "Note": ["late"],
        "city": ["Rome"],
        "day": pa.array([noon], pa.timestamp("ns")),
        "price": [2.5],
        "flag": [0],
        "X": [2.5],
    }
    table = Source(write(tmp_path, {"1.parquet": first, "2.parquet": second}), []).read()
    assert table.fillna({"note": ""}).to_dict("list") == {
        "x": [1, 2.5],
        "flag": [1, 0],
        "price": [1.25, 2.5],
        "day": [datetime.datetime(2024, 1, 1), noon],
        "city": ["Oslo", "Rome"],
        "note": ["", "late"],
    }


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": [2], "y": ["high"]}, "2.parquet: Column 'y' holds string here, but int64"),
        ({"x": [2]}, "2.parquet: It lacks the column 'y', which .*1.parquet has"),
        ({"x": [2], "y": [2], "z": [2]}, "2.parquet: It has the column 'z'"),
    ],
)
def test_a_real_mismatch_names_the_part_and_the_column(tmp_path, second, message):
    write(tmp_path, {"1.parquet": {"x": [1], "y": [1]}, "2.parquet": second})
    with pytest.raises(InputError, match=message):
        xs(tmp_path)
    assert Source(tmp_path, ["x"], only_named=True).read().x.tolist() == [1, 2]


def test_structs_lists_and_bytes_are_skipped_unless_named(tmp_path):
    columns = {"x": [1], "tags": [["a"]], "address": [{"zip": 1}], "hash": [b"\xff"]}
    write(tmp_path, {"a.parquet": {name: own * 4 for name, own in columns.items()}})
    table = Source(tmp_path, []).read()
    assert (list(table), table.attrs["composite"]) == (["x"], ["tags", "address", "hash"])
    for name in table.attrs["composite"]:
        with pytest.raises(InputError, match=f"'{name}' holds (lists or structs|raw bytes)"):
            read_covariate(Source(tmp_path, [name]).read()[name])


def test_spark_timestamps_keep_their_century(tmp_path):
    days = ["0001-01-01", "2024-01-31 12:00:00", "9999-12-31"]
    table = pa.table({"until": np.array(days, "datetime64[us]")})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    write_deltalake(tmp_path / "delta", table)
    for file in (tmp_path / "a.parquet", *tmp_path.glob("delta/*.parquet")):
        pq.write_table(table, file, **options)
    log, size = next(tmp_path.glob("delta/_delta_log/*.json")), file.stat().st_size
    log.write_text(re.sub(r'"size":\d+', f'"size":{size}', log.read_text()))
    for path in ("a.parquet", "delta"):
        read = read_covariate(Source(tmp_path / path, []).read().until)
        assert list(map(show_date, read.values)) == days


def test_integer_categories_and_durations_keep_their_kind(tmp_path):
    for part, stores in enumerate([[30, 10, None], [20, 30, 30]]):
        waits = pd.to_timedelta([6, 12, None], "h")
        frame = pd.DataFrame({"store": pd.Categorical(stores), "wait": waits})
        frame.to_parquet(tmp_path / f"{part}.parquet")
    table = Source(tmp_path, []).read()
    store, wait = read_covariate(table.store), read_covariate(table.wait)
    assert (store.kind, store.labels, wait.kind) == ("category", ["30", "10", "20"], "number")
    np.testing.assert_array_equal(store.values, [1, 2, np.nan, 3, 1, 1])
    np.testing.assert_array_equal(wait.values, [0.25, 0.5, np.nan] * 2)

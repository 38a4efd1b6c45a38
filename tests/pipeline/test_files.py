"""A file as people save it gives the clean file's numbers, or a message that names the cause."""

import gzip
import lzma

import numpy as np
import pandas as pd
import pytest

from grf_pipeline import InputError
from grf_pipeline.tables.columns import as_numbers, select
from grf_pipeline.tables.reading.files import Source

NAMES = ["score", "treated", "income"]
CLEAN = "score,treated,income\n1.5,1,1234.25\n-2,0,\n0.125,1,7\n"
EXPECTED = [[1.5, 1, 1234.25], [-2, 0, np.nan], [0.125, 1, 7]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(path, names=NAMES, **options):
    return as_numbers(select(Source(path, names, **options).read(), names)).to_numpy()


VARIANTS = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.replace(",", "\t").encode("utf-16"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "european.csv": EUROPEAN,
    "thousands.csv": "sep=;\n" + EUROPEAN.replace("1234", "1.234"),
    "quoted.csv": CLEAN.replace("1234.25", '"1,234.25"'),
    "spaced.csv": CLEAN.replace("1234", "1 234"),
    "french.csv": EUROPEAN.replace("1234", "1\u202f234"),
    "wide.csv": CLEAN.replace("1.5", "１．５").replace("score", "ＳＣＯＲＥ"),
    "title.csv": "Résultats: score,,\n\n" + CLEAN,
    "cp1252.csv": ("Résultats d’été\n" + CLEAN).encode("cp1252"),
    "empty_rows.csv": CLEAN.replace("-2", "\n,,\n  \n-2") + ",,\n\n",
    "spaces.csv": CLEAN.replace(",", " , ").title(),
    "trailing.csv": CLEAN.replace("\n", ",\n"),
    "words.csv": CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",false,NA"),
    "stata.csv": CLEAN.replace(",1,", ",yes,").replace(",0,", ",No,."),
    "padded.csv": CLEAN.replace("7", "7\0\0"),
    "minus.csv": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "zipped.csv.gz": gzip.compress(CLEAN.encode()),
    "zipped.csv.xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_read_as_the_clean_file(tmp_path, name):
    content = VARIANTS[name]
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    np.testing.assert_array_equal(read(tmp_path / name), EXPECTED)


def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path):
    (tmp_path / "a.csv").write_bytes(("région,x\n" + "Tuë Lélî-Raçvôlä,1\n" * 50).encode())
    assert Source(tmp_path / "a.csv", []).read().région[0] == "Tuë Lélî-Raçvôlä"


def test_japanese_names_in_cp932(tmp_path):
    names = ["得点", "処置", "世帯所得"]
    (tmp_path / "a.csv").write_text(
        CLEAN.replace(",".join(NAMES), ",".join(names)), encoding="cp932"
    )
    np.testing.assert_array_equal(read(tmp_path / "a.csv", names), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("score,treated,income\n", "no rows of data"),
        (CLEAN + "1,0\n", "Data row 4 has 2 cell"),
        (CLEAN + "1,0,2,3\n", "Data row 4 has 4 cell"),
        (CLEAN + "1,0,lots\n", "'income' must hold numbers.*row 4: 'lots'"),
        (CLEAN.replace("treated", "score"), "'score' appears more than once"),
        ("score;treated;income\n1;0;1.234\n", "could be a decimal or thousands"),
        (EUROPEAN + "0.5;1;1\n", "decimal mark varies"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv")


def test_the_decimal_key_settles_a_doubt(tmp_path):
    (tmp_path / "a.csv").write_text("score;treated;income\n1;0;1.234\n")
    assert [read(tmp_path / "a.csv", decimal=mark)[0, 2] for mark in ".,"] == [1.234, 1234]


def test_partitions_keep_their_order_and_their_keys(tmp_path):
    for part in range(12):
        (tmp_path / f"treated={part}").mkdir()
        frame = pd.DataFrame({"score": [part / 2 if part else 0], "income": [part or None]})
        frame.to_parquet(tmp_path / f"treated={part}/part.parquet")
    (tmp_path / "_SUCCESS").touch()
    expected = [[part / 2, part, part or np.nan] for part in range(12)]
    np.testing.assert_array_equal(read(tmp_path), expected)
    np.testing.assert_array_equal(read(tmp_path / "*/*.parquet"), expected)


def test_stata(tmp_path):
    pd.DataFrame(EXPECTED, columns=NAMES).to_stata(tmp_path / "a.dta", write_index=False)
    np.testing.assert_array_equal(read(tmp_path / "a.dta"), EXPECTED)


def test_text_beside_decimal_commas_stays_as_typed(tmp_path):
    (tmp_path / "a.csv").write_text("score;place\n1.234,5;St. Ives, Cornwall\n2;Le Mans\n")
    table = Source(tmp_path / "a.csv", ["score"]).read()
    assert table.to_dict("list") == {
        "score": ["1234.5", "2"],
        "place": ["St. Ives, Cornwall", "Le Mans"],
    }

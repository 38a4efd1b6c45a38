"""Stored models: those of every format version open, and damaged ones are refused."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cases import people
from grf_pipeline import (
    InputError,
    InstrumentalForest,
    LocalGMM,
    MomentForest,
    RegressionForest,
    load,
)
from grf_pipeline.model.readers import upgrade
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime import storage
from grf_pipeline.runtime.mapping import allocate, to_disk
from grf_pipeline.solvers.mean import MeanEquations
from stored.make_release import list_models, make_table, psi

STORED = sorted(Path(__file__).parents[1].glob("stored/format_*"))


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_model_gives_the_estimates_that_it_gave_when_saved(folder):
    expected, model = pd.read_csv(folder / "expected.csv"), load(folder / "model")
    for kind, found in (
        ("new", model.estimate(expected)),
        ("oob", model.estimate()[: len(expected)]),
    ):
        for column in ("estimate", "std_error"):
            np.testing.assert_allclose(found[column], expected[f"{kind}_{column}"], rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("arrays.bin", lambda data: data[:-1], "damaged .arrays.bin has"),
        ("arrays.bin", lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:], "checksum"),
        ("part0.bin", lambda data: data[:-1], "damaged .part0.bin has"),
        ("part0.bin", lambda data: bytes([data[0] ^ 1]) + data[1:], "part0.bin does not match"),
        ("model.json", lambda data: data[:500], "damaged"),
        ("model.json", lambda data: data.replace(b'"bag_size": 2', b'"bag_size": 1'), "checksum"),
        ("model.json", lambda data: data.replace(b'version": 2', b'version": 99'), "newer"),
    ],
    ids=[
        "truncated",
        "flipped bit",
        "cut part",
        "altered part",
        "cut description",
        "edited",
        "newer",
    ],
)
def test_a_damaged_or_newer_model_is_refused(tmp_path, name, change, message):
    model = shutil.copytree(STORED[1] / "model", tmp_path / "model")
    (model / name).write_bytes(change((model / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        load(model)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(InputError, match="not a saved model"):
        load(tmp_path)


def test_spilling_copies_only_what_is_not_on_disk_yet():
    mapped, private = allocate((9,), float, large=True), np.arange(5)
    mapped[:] = range(9)
    first, second = to_disk([mapped, private])
    assert np.shares_memory(first, mapped)
    assert not np.shares_memory(second, private)
    assert (first.tolist(), second.tolist()) == (list(range(9)), list(range(5)))


RELEASES = sorted(Path(__file__).parents[1].glob("stored/release_*"))
RELEASED = [
    pytest.param(folder, name, answers, id=f"{folder.name}-{name}")
    for folder in RELEASES
    for name, answers in pd.read_csv(folder / "answers.csv").groupby("model")
]


@pytest.mark.parametrize(("folder", "name", "answers"), RELEASED)
def test_every_released_estimator_keeps_its_row_estimates(folder, name, answers):
    model = load(folder / name, moment=psi if name == "custom" else None)
    for rows, X in (("new", pd.read_csv(folder / "table.csv")), ("training", None)):
        expected = answers[answers.rows == rows]
        found = model.estimate(X)[: len(expected)]
        assert found.parameter.tolist() == expected.parameter.tolist()
        np.testing.assert_allclose(found.estimate, expected.estimate, rtol=1e-8, atol=1e-12)
        stated = expected.std_error.to_numpy() != 0  # a count's quantile no longer claims certainty
        np.testing.assert_allclose(found.std_error[stated], expected.std_error[stated], rtol=1e-8)


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_a_released_run_folder_opens(folder):
    published = pd.read_parquet(folder / "run/estimates.parquet")
    np.testing.assert_allclose(load(folder / "run").predict(), published.estimate, rtol=1e-8)


SCHEMA = json.loads((Path(__file__).parents[2] / "docs/model-format.schema.json").read_text())
TABLE = make_table()


def check_schema(folder):
    jsonschema.validate(json.loads((folder / "model.json").read_text()), SCHEMA)


@pytest.mark.parametrize("name", list_models(TABLE))
def test_every_estimator_is_saved_as_the_schema_says(name, tmp_path):
    estimator, y, keywords = list_models(TABLE)[name]
    if not isinstance(estimator, LocalGMM):
        estimator.set_params(n_estimators=50)
    estimator.fit(TABLE[["x", "u"]], y, **keywords).save(tmp_path / "model")
    check_schema(tmp_path / "model")


def test_a_partitioned_model_is_saved_as_the_schema_says(tmp_path):
    random, X = people(3000)
    forest = RegressionForest(n_estimators=60, max_growing_rows=200)
    forest.fit(X, X.a + random.normal(size=3000)).save(tmp_path / "model")
    check_schema(tmp_path / "model")
    state = storage.read_state(tmp_path / "model")
    assert state["leaf_means"] and state["refinement"]["learnt"]["trends"]["boosted"]


def test_regions_first_stages_and_indexes_are_saved_as_the_schema_says(tmp_path):
    random, X = people(3000)
    X.index = X.index.astype(str)
    offer = random.random(3000) < np.where(X.b > 1, 1, 0.5)
    treated = offer & (random.random(3000) < expit(3 * X.a))
    y = (treated + random.normal(size=3000)) * (X.c > -0.5)
    InstrumentalForest(n_estimators=60).fit(X, y, treatment=treated, instrument=offer).save(
        tmp_path / "model"
    )
    check_schema(tmp_path / "model")
    state = storage.read_state(tmp_path / "model")
    assert state["guards"]["outside"] and state["guards"]["flat"][0]
    assert state["refinement"]["learnt"]["first_stage"]


@pytest.mark.parametrize(
    "folder",
    [path.parent for path in sorted(STORED[0].parent.rglob("model.json"))],
    ids=lambda folder: "-".join(folder.parts[-2:]),
)
def test_the_readers_bring_every_stored_model_to_the_schema(folder, tmp_path):
    state = upgrade(storage.read_state(folder))
    header = ("format_version", "checksum", "array_bytes", "array_checksum", "parts")
    storage.write_state(tmp_path, {key: state[key] for key in state if key not in header})
    check_schema(tmp_path)


@dataclass(kw_only=True, eq=False)
class Exceedance(Moment):
    name = "exceedance"
    threshold: float = 0.0

    def equations(self, sample):
        above = sample.roles["outcome"].values > self.threshold
        return MeanEquations(above.astype(float), sample.weights, ["probability"])


@pytest.mark.parametrize("make", [MomentForest, LocalGMM], ids=["forest", "uniform"])
def test_a_model_of_the_users_subclass_opens_with_its_stored_options(make, tmp_path):
    fitted = make(Exceedance(threshold=1.5)).fit(TABLE[["x"]], TABLE.y)
    fitted.save(path := tmp_path / "model")
    for given in (Exceedance, Exceedance()):
        pd.testing.assert_frame_equal(load(path, moment=given).estimate(), fitted.estimate())
    with pytest.raises(InputError, match=r"load\(path, moment=MyMoment\)"):
        load(path)
    with pytest.raises(InputError, match="not the exceedance moment"):
        load(path, moment=psi)

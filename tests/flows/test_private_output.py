"""An output stays as private as its owner made it, wherever it is and however a run ends."""

import json
import os
import stat
import struct
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

from grf_flows.run import prepare
from grf_pipeline import InputError
from grf_pipeline.runtime.folders.publishing import publishing

CONFIG, OUT = "conf/quickstart.toml", Path("runs/quickstart")
QUICK = {"forest__n_estimators": 60, "analysis": "{}", "forest__adaptive": "false"}
STUDY = """
designs = ["mine.py:design"]
replications = 2
grid = {n = [50]}
methods.mean.model = {moment = "mean", weighting = "uniform"}
output.path = "private"
"""
DESIGN = """
def design(n, random):
    return {"X": random.random((n, 1)), "y": random.random(n), "truth": 0.5}
"""
PUBLISH_TWICE = """
from grf_pipeline.runtime.folders.publishing import publishing
for names in (["a", "b"], ["b", "c"]):
    with publishing({target!r}, "run") as (folder, _):
        for name in names:
            (folder / name).write_text("".join(names))
"""


def access(path):
    status = Path(path).stat()
    return stat.S_IMODE(status.st_mode), status.st_gid


def publish(target, files, dated=False):
    with publishing(target, "run", dated) as (folder, _):
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)


@pytest.fixture
def private(project):
    """A folder for one group, which is not our usual one if we have another."""
    others = [4321] if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    (folder := project / "private").mkdir()
    os.chown(folder, -1, min(others, default=os.getegid()))
    folder.chmod(0o2750)
    return folder


@pytest.mark.parametrize("job", ["run", "predict", "study", "save"])
def test_an_output_and_its_work_files_keep_the_mode_and_group(
    grf, private, client, monkeypatch, job
):
    from grf_pipeline import load
    from grf_pipeline.runtime.folders import publishing as publish

    given, seen, move_in = access(private), {}, publish._move_in
    Path("study.toml").write_text(STUDY)
    Path("mine.py").write_text(DESIGN)
    grf("run", CONFIG, **QUICK)

    def look_around(*arguments):
        seen.update({path.name: access(path) for path in Path().glob(".private*")})
        move_in(*arguments)

    monkeypatch.setattr(publish, "_move_in", look_around)
    jobs = {
        "run": lambda: grf("run", CONFIG, output__path=private, **QUICK),
        "predict": lambda: grf("predict", str(OUT), "data/tutoring.csv", "--out", "private"),
        "study": lambda: grf("study", "study.toml", dask__address=client.scheduler.address),
        "save": lambda: load(OUT).save(private),
    }
    jobs[job]()
    assert access(private) == given
    assert seen == {".private.work": given}
    assert {path.stat().st_gid for path in private.rglob("*")} == {given[1]}


def test_a_closed_model_folder_stays_closed(tmp_path):
    publish(tmp_path / "out", {"model/arrays.bin": "old", "report.html": "old"})
    (tmp_path / "out/model").chmod(0o700)
    publish(tmp_path / "out", {"model/arrays.bin": "new", "report.html": "new"})
    assert access(tmp_path / "out/model")[0] == 0o700
    assert (tmp_path / "out/model/arrays.bin").read_text() == "new"


def test_an_access_list_is_kept(tmp_path):
    """Without it, the list's mask would become rights of the whole group."""
    nobody = 2**32 - 1
    entries = [(1, 7, nobody), (2, 5, 4321), (4, 0, nobody), (16, 5, nobody), (32, 0, nobody)]
    one_reader = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *own) for own in entries)
    (out := tmp_path / "out").mkdir()
    try:
        os.setxattr(out, "system.posix_acl_access", one_reader)
    except (OSError, AttributeError):
        pytest.skip("needs POSIX access lists")
    publish(out, {"a": "1"})
    assert os.getxattr(out, "system.posix_acl_access") == one_reader


def test_an_output_may_be_a_mount_point(tmp_path):
    """A bind mount within one disk, as of a container's volume, is the hardest to notice."""
    for name in ("volume", "out"):
        (tmp_path / name).mkdir()
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mounted += ['mount --bind volume out && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.call([*mounted, "true"], cwd=tmp_path):
        pytest.skip("needs a mount namespace of its own")
    program = PUBLISH_TWICE.format(target=str(tmp_path / "out"))
    subprocess.check_call([*mounted, sys.executable, "-c", program], cwd=tmp_path)
    found = {path.name: path.read_text() for path in (tmp_path / "volume").iterdir()}
    assert json.loads(found.pop(".grf-pipeline.json"))["files"] == ["b", "c"]
    assert found == {"b": "bc", "c": "bc"}


def test_a_run_on_a_mount_point_works_inside_it_and_resumes(grf, private, monkeypatch):
    def interrupt(label, done, total):
        if label == "Estimating":
            raise KeyboardInterrupt

    monkeypatch.setattr("os.path.ismount", lambda path: path == private)
    folder = private.stat().st_ino
    assert grf("run", CONFIG, output__path=private, output__weights="true", seed=1, **QUICK)[0] == 0
    before = (private / "estimates.parquet").read_bytes()
    overrides = [f"{key.replace('__', '.')}={value}" for key, value in QUICK.items()]
    with pytest.raises(KeyboardInterrupt):
        prepare(CONFIG, [*overrides, f"output.path={private}"]).execute(interrupt)
    assert (private / "estimates.parquet").read_bytes() == before
    assert not list(Path().glob(".private*"))
    assert grf("run", CONFIG, output__path=private, **QUICK)[0] == 0
    assert json.loads((private / "manifest.json").read_text())["checkpoints"]["reused"] > 0
    assert private.stat().st_ino == folder
    assert not {"weights.parquet", ".grf-pipeline.work"} & {path.name for path in private.iterdir()}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An object store in memory, and a cache folder for what is built to be sent there."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    system = fsspec.filesystem("memory")
    monkeypatch.setattr(type(system), "store", {})
    monkeypatch.setattr(type(system), "pseudo_dirs", [""])
    return system


RUN = {"estimates.parquet": "1", "summary.parquet": "2", "manifest.json": "3", "model/a.bin": "4"}


def fail_at(monkeypatch, system, method, call):
    original, calls = getattr(type(system), method), []

    def failing(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == call:
            raise ConnectionError(f"lost during {method}")
        return original(*arguments, **keywords)

    monkeypatch.setattr(type(system), method, failing)


@pytest.mark.parametrize(("method", "call"), [("put_file", 4), ("cp_file", 1), ("cp_file", 4)])
def test_an_interrupted_upload_leaves_nothing_of_a_dated_run(store, monkeypatch, method, call):
    publish("memory://bucket/run=1", RUN, dated=True)
    whole = store.find("bucket")
    fail_at(monkeypatch, store, method, call)
    with pytest.raises(ConnectionError):
        publish("memory://bucket/run=2", RUN, dated=True)
    assert store.find("bucket") == whole
    assert len(whole) == len(RUN) + 2  # with the inventory and latest.json


def test_what_cannot_be_cleared_up_matches_no_glob_and_goes_with_the_next_run(store, monkeypatch):
    fail_at(monkeypatch, store, "put_file", 4)
    fail_at(monkeypatch, store, "rm", 1)
    with pytest.raises(ConnectionError, match="put_file"):
        publish("memory://bucket/run=1", RUN, dated=True)
    assert len(store.find("bucket")) == 3
    assert store.glob("bucket/**/*.parquet") == []
    publish("memory://bucket/run=2", RUN, dated=True)
    assert {name.split("/")[2] for name in store.find("bucket")} == {"run=2", "latest.json"}


def test_an_upload_is_built_in_private_and_its_errors_hold_no_password(store):
    with publishing("memory://me:hunter2@bucket/out", "run") as (folder, _):
        assert access(folder.parent)[0] == 0o700
        (folder / "report.html").touch()
    store.pipe_file("me:hunter2@bucket/out/mine.txt", b"1")
    with pytest.raises(InputError, match=r"memory://\*\*\*@bucket/out holds mine.txt"):
        publish("memory://me:hunter2@bucket/out", RUN)

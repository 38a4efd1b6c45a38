"""The compile cache, and the same bits on a processor without wide vectors."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import grf_kernels
from grf_kernels import jit

DRAW = """
import numpy as np
from grf_kernels import jit, sampling
roles, plan = np.zeros((1, 40), np.uint8), sampling.Plan(1, 40, 20, 0.5, True, False)
sampling.draw_units(np.ones((1, 1), np.uint64), plan, np.zeros(40, np.uint32), roles)
print(roles.tobytes().hex(), len(sampling.draw_units.stats.cache_hits))
"""
FIT = """
import numpy as np
from grf_pipeline import RegressionForest
random = np.random.default_rng(0)
X, y, weights = random.random((400, 3)).round(2), random.random((400, 2)), random.random(400)
X = np.hstack([X, random.random((400, 5)).round()])
forest = RegressionForest(n_estimators=8).fit(X, y, sample_weight=weights)
print(forest.apply(X).tobytes().hex())
"""


def run(program, folder, **variables):
    command, environment = [sys.executable, "-c", program], os.environ | variables
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).split()


def test_the_cache_is_reused_until_any_kernel_file_changes(tmp_path):
    copy = shutil.copytree(Path(grf_kernels.__file__).parent, tmp_path / "grf_kernels")
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    cold, warm = run(DRAW, tmp_path, **cache), run(DRAW, tmp_path, **cache)
    callee = copy / "streams.py"
    callee.write_text(callee.read_text().replace("0x9E3779B97F4A7C15", "0x9E3779B97F4A7C17"))
    edited = run(DRAW, tmp_path, **cache)
    assert (cold[1], warm[1], edited[1]) == ("0", "1", "0")
    assert cold[0] == warm[0] != edited[0]
    assert not list(copy.rglob("*.nbi"))


def triple(number):
    return 3 * number


def flip_a_bit_of_machine_code(data):
    at = data.index(b"\x7fELF") + 200 if b"\x7fELF" in data else len(data) // 2
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("files", "damage"),
    [
        ("*.nbi", lambda data: b""),
        ("*.nbc", lambda data: data[: len(data) // 2]),
        ("*.nbc", flip_a_bit_of_machine_code),
    ],
    ids=["empty index", "truncated code", "altered code"],
)
def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, files, damage):
    monkeypatch.setattr("grf_kernels.jit.cache_folder", lambda: str(tmp_path))

    def answer_and_hits():
        compiled = jit.kernel(triple)
        return compiled(14), len(compiled.stats.cache_hits)

    assert answer_and_hits() == (42, 0)
    (file,) = tmp_path.rglob(files)
    file.write_bytes(damage(file.read_bytes()))
    assert [answer_and_hits(), answer_and_hits()] == [(42, 0), (42, 1)]


def test_kernels_work_with_nowhere_to_cache(tmp_path):
    (tmp_path / "file").touch()
    assert (
        run(DRAW, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "file/cache"))[0]
        == run(DRAW, tmp_path)[0]
    )


def test_a_generic_processor_grows_the_same_trees(tmp_path):
    assert run(FIT, tmp_path, NUMBA_CPU_NAME="generic") == run(FIT, tmp_path)

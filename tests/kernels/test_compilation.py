"""The compile cache, and what we rely on in Numba."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FunctionType

import numba
import numpy as np
import pytest
from llvmlite import binding
from numba.core import event

import grf_kernels
from grf_kernels.compiler import cache, jit, lanes

DRAW = """
import numpy as np
from numba.core import event
from grf_kernels.grow import sampling
roles, plan = np.zeros((1, 40), np.uint8), sampling.Plan(1, 40, 20, 0.5, True, False)
with event.install_recorder("numba:compile") as compiled:
    sampling.draw_units(np.ones((1, 1), np.uint64), plan, np.zeros(40, np.uint32), roles)
print(roles.tobytes().hex(), "compiled" if compiled.buffer else "loaded")
"""
SCORE = """
import numpy as np
from grf_kernels.moments.regression import score_poisson
rows, psi = np.zeros(1, np.uint32), np.zeros((1, 1))
score_poisson(np.zeros(1), np.array([[3.0, 1.0]]), rows, np.ones(1), psi, np.zeros((0, 0)))
print(psi.item())
"""


def run(program, folder, **variables):
    command, environment = [sys.executable, "-c", program], os.environ | variables
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).split()


def test_the_cache_is_reused_until_any_kernel_file_changes(tmp_path):
    copy = shutil.copytree(Path(grf_kernels.__file__).parent, tmp_path / "grf_kernels")
    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    cold, warm = run(DRAW, tmp_path, **variables), run(DRAW, tmp_path, **variables)
    callee = copy / "grow/streams.py"
    callee.write_text(callee.read_text().replace("0x9E3779B97F4A7C15", "0x9E3779B97F4A7C17"))
    edited = run(DRAW, tmp_path, **variables)
    assert (cold[1], warm[1], edited[1]) == ("compiled", "loaded", "compiled")
    assert cold[0] == warm[0] != edited[0]
    assert not list(copy.rglob("*.nbi"))


def triple(number):
    return 3 * number


def double(number):
    return 2 * number


@jit.kernel
def apply(function, number):
    return function(number)


def as_callback(function):
    return jit.callback(numba.int64(numba.int64))(function)


@pytest.fixture
def as_if_in_a_new_process(tmp_path, monkeypatch):
    """Calls a copy of `triple`; returns its answer, and whether it had to be compiled."""
    as_callback(triple)(0)  # the kernel through which Python calls a callback is not under test
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)

    def call(decorate):
        copy = FunctionType(triple.__code__, globals())
        with event.install_recorder("numba:run_pass") as passes:
            return decorate(copy)(14), bool(passes.buffer)

    return call


def flip_a_bit_of_machine_code(data):
    at = data.index(b"\x7fELF") + 200 if b"\x7fELF" in data else len(data) // 2
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("files", "damage"),
    [
        ("*.nbi", lambda data: b""),
        ("*.nbc", lambda data: data[: len(data) // 2]),
        ("*.nbc", flip_a_bit_of_machine_code),
        ("checksum", lambda data: b"\xff"),
    ],
    ids=["empty index", "truncated code", "altered code", "altered checksum"],
)
@pytest.mark.parametrize("decorate", [jit.kernel, as_callback], ids=["kernel", "callback"])
def test_a_damaged_cache_is_rebuilt(tmp_path, as_if_in_a_new_process, decorate, files, damage):
    assert as_if_in_a_new_process(decorate) == (42, True)
    (file,) = tmp_path.rglob(files)
    file.write_bytes(damage(file.read_bytes()))
    assert as_if_in_a_new_process(decorate) == (42, True)
    assert as_if_in_a_new_process(decorate) == (42, False)


def test_a_callback_may_be_the_first_thing_that_a_process_calls(tmp_path):
    assert run(SCORE, tmp_path) == ["2.0"]


def test_the_users_cache_setting_is_left_as_it_was(as_if_in_a_new_process):
    before = numba.config.CACHE_DIR
    as_if_in_a_new_process(jit.kernel), as_if_in_a_new_process(as_callback)
    assert before == numba.config.CACHE_DIR


def test_one_compiled_kernel_serves_every_callback():
    assert apply(as_callback(triple), 2) == 6
    with event.install_recorder("numba:compile") as compiled:
        assert apply(as_callback(double), 2) == 4
    assert not compiled.buffer


def test_steps_count_no_references_and_have_no_wrappers():
    """Numba does not document the options behind this. Without them all works, but slowly."""

    def same(values):
        return values

    def code(decorate):
        function = decorate(same)
        function.compile((numba.float64[::1],))
        return function.inspect_llvm(function.signatures[0])

    plain, ours = code(numba.njit), code(jit.step)
    for name in ("@NRT_incref", "cpython", "@cfunc"):
        assert name in plain
        assert name not in ours


def test_short_tables_stay_in_registers_where_the_processor_allows():
    """The choice reads the target's features from an undocumented method of Numba's."""

    @numba.njit
    def look_up(table, positions):
        lanes.write(positions, 0, lanes.look_up(table, lanes.read(positions, 0)))

    table, positions = np.arange(128, dtype=np.uint32) * 7, np.arange(16, dtype=np.uint32) * 5
    expected = table[positions]
    look_up(table[:80], positions)
    assert positions.tolist() == expected.tolist()
    if numba.config.CPU_NAME is None and binding.get_host_cpu_features().get("avx512f"):
        assert "vpermi2var" in look_up.inspect_llvm(look_up.signatures[0])


def test_kernels_work_with_nowhere_to_cache(tmp_path):
    (tmp_path / "file").touch()
    assert (
        run(DRAW, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "file/cache"))[0]
        == run(DRAW, tmp_path)[0]
    )


def test_processes_that_start_together_compile_a_kernel_once(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(run, DRAW, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(3)]
    assert sorted(own.result()[1] for own in runs) == ["compiled", "loaded", "loaded"]


def test_a_warmed_cache_that_cannot_be_written_is_still_used(tmp_path, monkeypatch):
    def refuse(**options):
        raise PermissionError

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    warmed = cache.cache_folder.__wrapped__()
    (warmed / "kernel").mkdir()
    (warmed / "kernel/code.nbc").write_bytes(b"code")
    monkeypatch.setattr(cache.tempfile, "TemporaryFile", refuse)
    assert (copy := cache.cache_folder.__wrapped__()) != warmed
    assert (copy / "kernel/code.nbc").read_bytes() == b"code"

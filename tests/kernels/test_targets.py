"""The kernels give the same bits on every processor, and compile for 64-bit ARM."""

import os
import subprocess
import sys

import pytest
from llvmlite import binding

FIT = """
import hashlib, pathlib, sys
import numpy as np
from grf_kernels.compiler import jit
from grf_pipeline import LocalGMM, RegressionForest
used, find = set(), jit._dispatcher
jit._dispatcher = lambda function: (used.add(find(function)), find(function))[1]
random = np.random.default_rng(0)
X, y, weights = random.random((400, 3)).round(2), random.random((400, 2)), random.random(400)
X = np.hstack([X, random.random((400, 5)).round()])
for estimator in (
    RegressionForest(n_estimators=50, max_growing_rows=60),
    LocalGMM("mean", weighting="knn", n_neighbors=30),
):
    table = estimator.fit(X, y + X[:, :1], sample_weight=weights).estimate()
    print(hashlib.sha256(table[["estimate", "std_error"]].to_numpy().tobytes()).hexdigest())
for number, kernel in enumerate(used if sys.argv[1:] else ()):
    pathlib.Path(sys.argv[1], f"{number}.ll").write_text(kernel.inspect_llvm(kernel.signatures[0]))
"""


def fit(*arguments, **variables):
    command = [sys.executable, "-W", "ignore", "-c", FIT, *arguments]
    return subprocess.check_output(command, env=os.environ | variables, text=True)


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="it needs no second run")
def test_portable_code_gives_the_same_bits_and_compiles_for_arm(tmp_path):
    portable = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert fit(tmp_path, **portable, NUMBA_BOUNDSCHECK="0") == fit()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    arm = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=0)
    files = list(tmp_path.glob("*.ll"))
    assert len(files) > 15
    for file in files:
        assert "llvm.x86" not in file.read_text()
        module = binding.parse_assembly(file.read_text())
        module.triple, module.data_layout = arm.triple, str(arm.target_data)
        assert arm.emit_object(module)[18] == 183  # the ELF header's code for AArch64

"""Checkpoints and workers are matched by the version of the code."""

from pathlib import Path

import grf_pipeline
from grf_kernels.compiler.cache import source_hash
from grf_pipeline.runtime.version import code_version


def test_the_code_version_covers_the_whole_library():
    assert source_hash(Path(grf_pipeline.__file__).parent)[:8] in code_version()
